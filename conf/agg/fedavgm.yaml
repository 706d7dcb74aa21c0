# FedAvg with server momentum, damped by 1 - beta (Hsu et al. 2019).
name: fedavgm
beta: 0.9 # the momentum
server_lr: 1.0 # the server's learning rate; 1 / (1 - beta) gives undamped momentum
