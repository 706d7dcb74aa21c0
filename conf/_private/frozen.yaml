# @package _global_
defaults:
  - base

backbone:
  freeze: stage4
  standardize: true
batch_size: 256
