# @package _global_
# A small network on the table alone.
defaults:
  - _base

backbone:
  name: mlp
  reads_table: true
split: none
_table_recipe: true # bring _table/sgd.yaml
# For Adam. At the rate for fine-tuning, a small network from scratch is still learning after 80 rounds.
lr: ${_lr.${optimizer}.table_only}
table_lr: null # the table branch is the whole model, so lr must reach it
