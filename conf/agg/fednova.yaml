# @package _global_
agg:
  name: fednova
# The method's normalisation counts plain SGD steps.
optimizer: sgd
