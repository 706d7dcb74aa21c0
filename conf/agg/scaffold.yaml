# @package _global_
# Control variates correct each client's drift (Karimireddy et al. 2020, option II).
agg:
  name: scaffold
  server_lr: 1.0 # the server's learning rate
# The control variates are read off unclipped SGD steps.
optimizer: sgd
clip: null
