# @package _global_
defaults:
  - base

batch_size: 4096
