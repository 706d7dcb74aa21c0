# A BIDS data set in data.root.
defaults:
  - _base

name: bids
columns:
  label: diagnosis # this default also finds diagnosis_sc, diagnosis_bl, dx, group or label
  subject: participant_id
features: [age, sex, apoe4]
# These three mean what they do in adni.yaml.
visits: all
groups:
  EMCI: MCI
  LMCI: MCI
  SMC: CN
within_days: 365
