# @package _global_
# A linear model on frozen features, a table or both, solved in one round: see docs/small-cohorts.md.
agg:
  name: ridge
  penalty: null # scikit-learn's alpha; null chooses it by cross-validation on the training people
  dimensions: 1024 # a wider input is first reduced to at most this many directions
  within_site: false # learn only from differences between people of the same site

backbone:
  freeze: stage4
  standardize: true
  table:
    hidden: []
  fusion: sum
augment:
  enabled: false
_table_recipe: false
split: none
rounds: 1
