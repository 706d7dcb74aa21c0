"""Replaying a training step as a CUDA graph, which spares the host a launch per kernel."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import torch

from fedad.models.tensors import Tensors

Result = TypeVar("Result")


class Replayed(Generic[Result]):
    """Calls `step` for the first batch with given entries, and replays a graph per shape after.

    `step` must change tensors only in place, and return the same for all batches of one shape.
    The first call is real work and also the warm-up that capturing needs, so nothing is undone.
    Warming up each shape as well would hold the activations' memory twice.
    """

    def __init__(
        self, step: Callable[[Tensors], Result], generators: Sequence[torch.Generator]
    ) -> None:
        self.step = step
        self.generators = generators
        # No graph's scratch memory outlives its step, so all of them can share one pool.
        self.pool = torch.cuda.graph_pool_handle()
        self.seen: set[tuple[str, ...]] = set()
        self.graphs: dict[tuple[object, ...], tuple[torch.cuda.CUDAGraph, Tensors, Result]] = {}

    def __call__(self, batch: Tensors) -> Result:
        shape = tuple((name, tensor.shape) for name, tensor in batch.items())
        if tuple(batch) not in self.seen:
            self.seen.add(tuple(batch))
            return self.step(batch)
        if shape not in self.graphs:
            self.graphs[shape] = self._capture(batch)
        graph, inputs, result = self.graphs[shape]
        for name, tensor in batch.items():
            inputs[name].copy_(tensor)
        graph.replay()
        return result

    def _capture(self, batch: Tensors) -> tuple[torch.cuda.CUDAGraph, Tensors, Result]:
        graph = torch.cuda.CUDAGraph()
        inputs = {name: tensor.clone() for name, tensor in batch.items()}
        for generator in self.generators:
            graph.register_generator_state(generator)
        # Checkpoints are written by another thread meanwhile.
        with torch.cuda.graph(graph, pool=self.pool, capture_error_mode="thread_local"):
            result = self.step(inputs)
        return graph, inputs, result
