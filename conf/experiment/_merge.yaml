# @package _global_
# The model and training of Casella et al., whatever settings the data source brings.
backbone:
  weights: none
  freeze: none
  pool: [stage4]
  both_polarities: false
  standardize: false
  dropout: 0.0
  table:
    pieces: 1
    hidden: [50, 50]
    batch_norm: false
    dropout: 0.0
    clip: null
  fusion: concat
  embedding: 10

preprocess:
  intensity: minmax
oversample: false
split: none

local_epochs: 1
batch_size: 8
optimizer: adam
lr: 1e-4
table_lr: null
schedule: onecycle
weight_decay: 0.0
clip: null
patience: null
