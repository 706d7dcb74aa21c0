# @package _global_
# What backbone=NAME chooses for a timm model that is no ResNet or DenseNet.
defaults:
  - _base

split: none # not every model can be cut
image_size: ${timm_image_size:${backbone.name}}
