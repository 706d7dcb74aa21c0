defaults:
  - _base

name: hybrid
networks: [resnet50, densenet121]
