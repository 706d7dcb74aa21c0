# @package _global_
agg:
  name: scaffold
  server_lr: 1.0
# The control variates are read off unclipped SGD steps.
optimizer: sgd
clip: null
