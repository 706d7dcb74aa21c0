# An Adam step at the server, without bias correction (Reddi et al. 2021).
name: fedadam
server_lr: 0.01 # the server's learning rate
beta1: 0.9 # the decay of the first moment
beta2: 0.99 # the decay of the second moment
tau: 1e-3 # added to the root of the second moment
