# @package _global_
# Your own network. Any backbone.KEY=VALUE that fedad does not know is passed to it.
defaults:
  - _base

backbone:
  name: custom
  _target_: ???
  networks: [custom]
  weights: none
split: none # not every network can be cut
