# ResNet-18 on the image, joined with a small network on the table.
defaults:
  - _base

name: multi_input
networks: [resnet18]
reads_table: true
