# @package _global_
defaults:
  - base

hydra:
  launcher:
    n_jobs: 2 # one job per core would seldom fit in memory
    batch_size: "1"
