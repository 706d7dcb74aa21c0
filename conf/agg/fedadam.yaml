name: fedadam
server_lr: 0.01
beta1: 0.9
beta2: 0.99
tau: 1e-3
