defaults:
  - _base

name: bids
columns:
  label: diagnosis # this default also finds diagnosis_sc, diagnosis_bl, dx, group or label
  subject: participant_id
features: [age, sex, apoe4]
visits: all # or baseline: each person's earliest scan
groups: # the label for each of ADNI's finer enrolment groups; null leaves it out
  EMCI: MCI
  LMCI: MCI
  SMC: CN
within_days: 365 # how far from a scan its diagnosis and values may lie; null for no limit
