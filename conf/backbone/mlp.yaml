# @package _global_
defaults:
  - _base

backbone:
  name: mlp
  reads_table: true
split: none
# At the rate for fine-tuning, a small network from scratch is still learning after 80 rounds.
lr: ${if_equal:${optimizer},sgd,0.01,1e-3}
