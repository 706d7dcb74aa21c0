"""Telling a client's FLOPs and memory from its server's, while both run in one process."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from fedad.training.server_half import ServerHalf


class Memory(TorchDispatchMode):
    """Follows the storage of each tensor that an operation makes, until it is freed."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0
        self.paused = False
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()

    def hold(self, tensors: object) -> None:
        """Count these too, in any nesting of containers."""
        for leaf in tree_leaves(tensors):
            if isinstance(leaf, Tensor) and (storage := leaf.untyped_storage()) not in self._known:
                self._known.add(storage)
                self.live += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.live)

    def _free(self, size: int) -> None:
        self.live -= size

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = func(*args, **(kwargs or {}))
        if not self.paused:
            self.hold(made)
        return made


class MeteredLink:
    """Passes each call on to the server, and books the work done meanwhile to the server."""

    def __init__(self, server: ServerHalf, flops: FlopCounterMode, memory: Memory) -> None:
        self.server, self.flops, self.memory = server, flops, memory
        self.server_flops = self.round_trips = 0

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            before, self.memory.paused = self.flops.get_total_flops(), True
            answer = getattr(self.server, method)(*arguments)
            self.memory.paused = False
            self.memory.hold(answer)
            self.server_flops += self.flops.get_total_flops() - before
            self.round_trips += answer is not None
            return answer

        return call
