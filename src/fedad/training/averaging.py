"""Folding a stream of updates into the next global model, one update at a time."""

from collections.abc import Iterable

import torch

from fedad.models.tensors import Tensors
from fedad.training.aggregators import Aggregator, Round
from fedad.training.messages import Update


class RunningMean:
    """A weighted mean of named tensors. Integer counters keep their type and take the maximum."""

    def __init__(self) -> None:
        self.sums: Tensors = {}
        self.counters: Tensors = {}
        self.weight = 0.0

    def add(self, tensors: Tensors, weight: float) -> None:
        if not self.weight:
            for name, tensor in tensors.items():
                group = self.sums if tensor.is_floating_point() else self.counters
                group[name] = torch.zeros_like(tensor)
        self.weight += weight
        if self.sums:
            terms = [tensors[name] for name in self.sums]
            torch._foreach_add_(list(self.sums.values()), terms, alpha=weight)
        if self.counters:
            counts = [tensors[name] for name in self.counters]
            torch._foreach_maximum_(list(self.counters.values()), counts)

    def finish(self) -> Tensors:
        if self.sums:
            torch._foreach_div_(list(self.sums.values()), self.weight)
        return self.sums | self.counters


def aggregate(
    method: Aggregator, now: Round, updates: Iterable[Update]
) -> tuple[Tensors, Tensors, dict[str, Tensors]]:
    """The next round's `weights`, `memory` and `kept`."""
    terms, statistics = RunningMean(), RunningMean()
    buffers = [name for name in now.weights if name not in now.rates]
    kept = dict(now.kept)
    for update in updates:
        share = now.shares[update.client]
        terms.add(method.terms(now, update), share)
        statistics.add({name: update.weights[name] for name in buffers}, share)
        if own := method.keep(now, update):
            kept[update.client] = own
    parameters, memory = method.step(now, terms.finish(), kept)
    return parameters | statistics.finish(), memory, kept
