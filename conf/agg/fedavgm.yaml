name: fedavgm
beta: 0.9
server_lr: 1.0 # 1 / (1 - beta) gives undamped momentum
