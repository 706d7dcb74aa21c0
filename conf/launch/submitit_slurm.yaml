# @package _global_
defaults:
  - base

hydra:
  launcher:
    timeout_min: 240
    cpus_per_task: 4
    max_num_timeout: 10 # a job that runs out of time is requeued, and resumes
