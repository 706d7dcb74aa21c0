# @package _global_
# MERGE on its chest radiographs, with the paper's hyperparameters. Add data.root=DIR.
defaults:
  - _merge
  - override /backbone: multi_input
  - override /data: covid_cxr
  - override /partition: site

image_size: 256
rounds: 100
# The paper flips and crops. Shifts and zooms stand in for its crops.
augment:
  enabled: true
  flip: 0.5
  rotate: 0
  noise: 0.0
