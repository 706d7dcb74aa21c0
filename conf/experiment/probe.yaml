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
