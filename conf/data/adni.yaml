defaults:
  - _base

name: adni
features: [age, sex, apoe4]
missing: [-1, -4]
visits: all # or baseline: each person's earliest scan
description: null # a regular expression for the series to keep; null keeps the T1-weighted
groups: # the label for each finer enrolment group; null leaves it out
  EMCI: MCI
  LMCI: MCI
  SMC: CN
within_days: 365 # how far from a scan its diagnosis and values may lie; null for no limit
site_by: site # or phase: the study phase of each person's earliest scan
