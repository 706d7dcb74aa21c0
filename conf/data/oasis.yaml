# OASIS-1 in data.root, or downloaded if that is null.
defaults:
  - _base

name: oasis
features: [age, sex]
min_age: 60 # leave out younger people: none has dementia, so a model would learn age
