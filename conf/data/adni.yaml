defaults:
  - _base

name: adni
features: [age, sex, apoe4]
missing: [-1, -4]
visits: all # or baseline: each person's earliest scan
description: ^(?!.*mask).*(MPR|MP.RAGE|SPGR|T1) # the T1-weighted sequences, in any case
groups: # the label for each finer enrolment group; null leaves it out
  EMCI: MCI
  LMCI: MCI
  SMC: CN
within_days: null # leave out a scan whose nearest diagnosis is further away than this
site_by: site # or phase: the study phase of each person's earliest scan
