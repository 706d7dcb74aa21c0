# ResNet-50.
defaults:
  - _base

name: resnet50
networks: [resnet50]
