# @package _global_
# A small first run, for a laptop.
defaults:
  - override /backbone: resnet18

image_size: 64
rounds: 8
batch_size: 16
