# FedAvg with a pull towards the global weights in the local loss (Li et al. 2020).
name: fedprox
mu: 0.1 # the strength of the pull towards the global weights
