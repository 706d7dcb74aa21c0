# @package _global_
# A synthetic cohort, which needs no files.
defaults:
  - _base

data:
  name: demo
  features: [age, sex, apoe4]
  people: 260 # who have 548 scans
image_size: 96
