# DenseNet-169.
defaults:
  - _base

name: densenet169
networks: [densenet169]
