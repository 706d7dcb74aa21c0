# @package _global_
# MERGE on ADNI's volumes, with the paper's hyperparameters. Add data.root=DIR, or data=demo.
defaults:
  - _merge
  - override /backbone: multi_input
  - override /data: adni
  - override /partition: site

data:
  classes: [CN, AD]
  features: [age, sex, apoe4]
  visits: ${if_equal:${data.name},adni,baseline,${if_equal:${data.name},bids,baseline,null}}
  site_by: ${if_equal:${data.name},adni,phase,null}
view: volume
preprocess:
  register: ${if_equal:${data.name},demo,false,true} # the demo is drawn in MNI space
augment:
  enabled: false
rounds: 200
