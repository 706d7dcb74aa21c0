# @package _global_
defaults:
  - _base

data:
  name: demo
  features: [age, sex, apoe4]
image_size: 96
