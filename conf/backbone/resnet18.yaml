defaults:
  - _base

name: resnet18
networks: [resnet18]
