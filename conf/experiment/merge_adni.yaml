# @package _global_
# MERGE on ADNI's volumes, with the paper's hyperparameters. Add data.root=DIR, or data=demo.
defaults:
  - _merge
  - override /backbone: multi_input
  - override /data: adni
  - override /partition: site

_source: # what only some sources need
  adni: {visits: baseline, site_by: phase}
  bids: {visits: baseline}
  demo: {register: false} # it is drawn in MNI space

data:
  classes: [CN, AD]
  features: [age, sex, apoe4]
  visits: ${oc.select:_source.${data.name}.visits,null}
  site_by: ${oc.select:_source.${data.name}.site_by,null}
view: volume
preprocess:
  register: ${oc.select:_source.${data.name}.register,true}
augment:
  enabled: false
rounds: 200
