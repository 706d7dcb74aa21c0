# @package _global_
# Each client's change is normalised by its number of steps (Wang et al. 2020).
agg:
  name: fednova
# The method's normalisation counts plain SGD steps.
optimizer: sgd
