# @package _global_
# For a small cohort: a linear model on a frozen network's features. See docs/small-cohorts.md.
defaults:
  - override /backbone: _probe
  - override /agg: ridge

backbone:
  pool: ${_probe.pool}
  grid: 3
  mirror: ${_probe.mirror}
  table:
    hidden: []
  fusion: sum
# For fine-tuning from the fit, with another agg: noise, zooms and large steps would undo it.
augment:
  enabled: false
_lr:
  adam: {network: 1e-5}
