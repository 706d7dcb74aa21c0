name: dirichlet
alpha: 0.5 # smaller is more skewed
equal_sizes: false # skew the labels only, not the sizes
