# @package _global_
# The 36 configurations of Mantegazine et al. Run it with -m; a value on the command line
# replaces an axis.
defaults:
  - override /partition: dirichlet

# The paper's clients are non-IID and balanced: skewed labels, about equal sizes.
partition:
  equal_sizes: true

hydra:
  sweeper:
    params:
      backbone: resnet50,densenet169
      agg: fedavg,fedavgm,fedprox
      clients: 3,5,7
      batch_size: 32,64
