# @package _global_
# The cohort is small, so the trunk is frozen. A run with another backbone.freeze, or with random
# weights, leaves this file out and gets the usual settings for fine-tuning.
backbone:
  freeze: stage4
  pool: [stage3]
  standardize: true
augment:
  enabled: false

# Few plain steps a round keep the largest hospital from drifting away from the others.
optimizer: sgd
batch_size: 256
_lr:
  adam: {network: 1e-3}
weight_decay: 3e-3
clip: null
