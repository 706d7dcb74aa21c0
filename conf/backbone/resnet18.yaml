# ResNet-18.
defaults:
  - _base

name: resnet18
networks: [resnet18]
