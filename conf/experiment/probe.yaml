# @package _global_
# For a small cohort: a linear model on a frozen network's features. See docs/small-cohorts.md.
defaults:
  - override /backbone: resnet18
  - override /agg: ridge

backbone:
  pool: [stem, stage1, stage2]
  grid: 3
  mirror: true
  table:
    hidden: []
  fusion: sum
