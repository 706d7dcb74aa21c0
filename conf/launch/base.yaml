# @package _global_
# Hydra's own settings. They matter only to a sweep that goes through a launcher.
hydra:
  job:
    name: fedad
    chdir: false
  output_subdir: null
  sweep:
    dir: "" # for the launcher's own files; empty means output_dir/.sweeps
    subdir: .
  # fedad reports each job itself, and keeps its log in the run's folder.
  hydra_logging:
    root: null
  job_logging:
    root: null
