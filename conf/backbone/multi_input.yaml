defaults:
  - _base

name: multi_input
networks: [resnet18]
reads_table: true
