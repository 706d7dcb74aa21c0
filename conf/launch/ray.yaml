# @package _global_
defaults:
  - base

hydra:
  launcher:
    ray:
      init:
        # Left unset, the launcher picks a size, and Ray then refuses to join a running cluster.
        object_store_memory: null
        include_dashboard: false
      remote:
        num_cpus: 1
        num_gpus: 0
        max_retries: 3 # a job whose worker or node dies resumes on another
