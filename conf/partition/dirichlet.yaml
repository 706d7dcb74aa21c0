# Each label is shared among the clients by a Dirichlet draw.
name: dirichlet
alpha: 0.5 # the concentration; smaller is more skewed
equal_sizes: false # skew the labels only, not the sizes
