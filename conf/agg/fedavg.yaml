# The clients' weighted mean (McMahan et al. 2017).
name: fedavg
