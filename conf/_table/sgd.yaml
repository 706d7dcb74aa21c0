# @package _global_
# What backbone=mlp brings with it, chosen on validation data: see docs/flamby.md. Few plain steps
# a round keep unlike sites from drifting apart. A run with another optimizer, or with an lr and
# no optimizer, leaves this file out and gets Adam's settings.
backbone:
  table:
    pieces: 3
    hidden: [64]
  fusion: sum
oversample: false

rounds: 200
batch_size: 256
optimizer: sgd
_lr:
  sgd: {table_only: 0.3}
weight_decay: 0.01
patience: 50
