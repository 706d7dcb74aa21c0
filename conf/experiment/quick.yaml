# @package _global_
# A first run that ends within a minute or so on a laptop.
defaults:
  - override /backbone: resnet18

image_size: 64
rounds: 8
batch_size: 16
