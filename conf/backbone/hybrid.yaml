# ResNet-50 and DenseNet-121 side by side, their features joined.
defaults:
  - _base

name: hybrid
networks: [resnet50, densenet121]
