# @package _global_
defaults:
  - base

backbone:
  standardize: true
