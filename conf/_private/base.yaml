# @package _global_
# What privacy.epsilon brings with it, unless you or an experiment set otherwise. Each round is
# one noisy step on all of a client's people. See docs/privacy.md.
split: none
oversample: false
augment:
  enabled: false
precision: fp32
backbone:
  dropout: 0.0
  table:
    pieces: 1
    hidden: []
    dropout: 0.0
  fusion: sum

rounds: 30
optimizer: sgd
_lr:
  sgd: {network: 0.3, table_branch: null, table_only: 0.3}
  adam: {network: 0.01, table_branch: null, table_only: 0.01}
schedule: cosine
weight_decay: 0.0
clip: null # privacy.clip does the clipping
patience: null # validating every round would leave each score mostly noise
