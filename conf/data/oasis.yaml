defaults:
  - _base

name: oasis
features: [age, sex]
min_age: 60 # nobody younger has dementia, so with them a model would learn age
