"""Replaying a training step as a CUDA graph, which spares the host a launch per kernel."""

import warnings
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import torch

from fedad.console import say
from fedad.models.tensors import Tensors

Result = TypeVar("Result")


class CudaGraphStep(Generic[Result]):
    """Calls `step` for the first batch with given entries, and replays a graph per shape after.

    `step` must change tensors only in place, and return the same for all batches of one shape.
    The first call is real work and also the warm-up that capturing needs, so nothing is undone.
    Warming up each shape as well would hold the activations' memory twice.

    A step that cannot be captured is called as it is, after `discard` has cleared what the
    attempt left behind.
    """

    def __init__(
        self,
        step: Callable[[Tensors], Result],
        generators: Sequence[torch.Generator],
        discard: Callable[[], None],
    ) -> None:
        self.step, self.discard = step, discard
        self.capturable = True
        self.generators = generators
        # No graph's scratch memory outlives its step, so all of them can share one pool.
        self.pool = torch.cuda.graph_pool_handle()
        self.seen: set[tuple[str, ...]] = set()
        self.graphs: dict[tuple[object, ...], tuple[torch.cuda.CUDAGraph, Tensors, Result]] = {}

    def __call__(self, batch: Tensors) -> Result:
        shape = tuple((name, tensor.shape) for name, tensor in batch.items())
        if not self.capturable:
            return self.step(batch)
        if tuple(batch) not in self.seen:
            self.seen.add(tuple(batch))
            return self._warm_up(batch)
        if shape not in self.graphs:
            try:
                self.graphs[shape] = self._capture(batch)
            except RuntimeError as error:
                self._give_up(str(error).partition("\n")[0])
                self.discard()
                return self.step(batch)
        graph, inputs, result = self.graphs[shape]
        for name, tensor in batch.items():
            inputs[name].copy_(tensor)
        graph.replay()
        return result

    def _warm_up(self, batch: Tensors) -> Result:
        """A step that waits for the device would break a capture midway, so look for that first."""
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = self.step(batch)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        if any("called a synchronizing CUDA operation" in str(w.message) for w in caught):
            self._give_up("it reads values back from the GPU")
        return result

    def _give_up(self, reason: str) -> None:
        say(f"The step cannot be replayed as a CUDA graph ({reason}), so training is slower.")
        self.capturable = False
        self.graphs.clear()

    def _capture(self, batch: Tensors) -> tuple[torch.cuda.CUDAGraph, Tensors, Result]:
        graph = torch.cuda.CUDAGraph()
        inputs = {name: tensor.clone() for name, tensor in batch.items()}
        for generator in self.generators:
            graph.register_generator_state(generator)
        # Checkpoints are written by another thread meanwhile.
        with torch.cuda.graph(graph, pool=self.pool, capture_error_mode="thread_local"):
            result = self.step(inputs)
        return graph, inputs, result
