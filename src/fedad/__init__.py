"""Federated and split learning on medical images."""
