"""An aggregator says what each client sends, and what the server makes of the mean."""

from dataclasses import dataclass

import torch

import fedad


@dataclass
class ClippedUpdates(fedad.Aggregator):
    """FedAvg in which no client moves the model further than `radius` in a round."""

    radius: float = 1.0

    def client_update(self, weights, context):
        change = {name: weights[name] - context.start[name] for name in context.rates}
        norm = torch.nn.utils.get_total_norm(change.values())
        scale = (self.radius / norm).clamp(max=1)
        return {name: scale * step for name, step in change.items()}, {}  # no client state

    def server_update(self, mean, context):
        return {name: weight + mean[name] for name, weight in context.weights.items()}, {}
