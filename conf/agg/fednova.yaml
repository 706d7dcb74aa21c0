# @package _global_
agg:
  name: fednova
# The method's normalisation counts plain SGD steps.
optimizer: sgd
lr: 0.01
table_lr: 0.05
