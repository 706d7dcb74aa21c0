# An ADNI download, with its tables, in data.root.
defaults:
  - _base

name: adni
features: [age, sex, apoe4]
visits: all # baseline keeps each person's earliest scan
description: null # a regular expression for the series to keep; null keeps the T1-weighted
groups:
  EMCI: MCI # the label for people enrolled as EMCI, until it changes; null leaves them out
  LMCI: MCI # the same for LMCI
  SMC: CN # the same for SMC
within_days: 365 # how far from a scan its diagnosis and values may lie; null for no limit
site_by: site # phase makes the study phase of each person's earliest scan their site
