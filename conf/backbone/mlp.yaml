# @package _global_
defaults:
  - _base

backbone:
  name: mlp
  reads_table: true
split: none
