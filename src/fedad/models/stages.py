"""A network as consecutive stages, any stretch of which can run alone.

After the five named stages comes `POOL`: whatever a network does to turn its last feature maps
into a vector. It is frozen with stage4, and runs after any cut.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fedad.config import STAGES

POOL = "pool"
PARTS: tuple[str, ...] = (*STAGES, POOL)


class Stages(Protocol):
    """How one network divides. It holds names only, so it fits any copy of the network."""

    # The width of the pooled vector, for each stage that the network has and after which it can
    # be cut. There is always a stage4.
    widths: dict[str, int]
    # The part of each module or tensor, by name. One that is not listed goes with its parent.
    part_of: dict[str, str]

    def run(self, network: nn.Module, signal: Tensor, parts: Sequence[str]) -> Tensor:
        """Take the output of the part before `parts` through these consecutive parts."""


class LayerStages:
    """timm's ResNets and DenseNets, whose layers simply follow one another."""

    def __init__(self, network: Any) -> None:
        prefix = "features." if hasattr(network, "features") else ""
        # A DenseNet's transition opens the next stage, so stage2 ends with denseblock2.
        openers, number = ("layer", "denseblock1", "transition"), 0
        self.part_of = {}
        for name, _ in getattr(network, "features", network).named_children():
            number += name.startswith(openers)
            self.part_of[prefix + name] = PARTS[number]
        widths = [info["num_chs"] for info in network.feature_info]
        self.widths: dict[str, int] = dict(zip(STAGES, widths, strict=True))

    def run(self, network: nn.Module, signal: Tensor, parts: Sequence[str]) -> Tensor:
        for path, part in self.part_of.items():
            if part in parts:
                signal = network.get_submodule(path)(signal)
        return signal


@dataclass(frozen=True)
class Placeholder:
    """The shape of a tensor for one sample."""

    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Boundary:
    """The end of a stage: a module whose output is all that the rest of the network reads."""

    path: str
    # The outermost modules that have finished by then, and what each of their calls returns.
    earlier: dict[str, list[Any]]


@dataclass
class TracedStages:
    """Any other network. Its own `forward` runs every stretch, so none of it is rewritten here.

    To stop after a stage, the call is abandoned at that stage's boundary. To start after one, the
    modules before the boundary are skipped: they return zeros, which reach nothing past it.
    """

    image: Placeholder
    widths: dict[str, int] = field(default_factory=dict)
    part_of: dict[str, str] = field(default_factory=dict)
    boundaries: dict[str, Boundary] = field(default_factory=dict)

    def run(self, network: nn.Module, signal: Tensor, parts: Sequence[str]) -> Tensor:
        start = self._boundary_after(PARTS[: PARTS.index(parts[0])])
        stop = self._boundary_after(PARTS[: PARTS.index(parts[-1]) + 1])
        if start == stop:
            return signal
        forwards: dict[nn.Module, Callable[..., Any]] = {}
        if start is not None:
            boundary = self.boundaries[start]
            for path, outputs in boundary.earlier.items():
                forwards[network.get_submodule(path)] = _skipping(outputs, signal)
            # A copy, since the next layer may work in place.
            resumed = signal.clone()
            forwards[network.get_submodule(boundary.path)] = lambda *_, **__: resumed
            signal = _zeros(self.image, signal)
        if stop in self.boundaries:
            last = network.get_submodule(self.boundaries[stop].path)
            forwards[last] = _stopping(last.forward)
        try:
            with _replaced(forwards):
                return network(signal)
        except _Reached as reached:
            return reached.args[0]

    def _boundary_after(self, parts: Sequence[str]) -> str | None:
        """The last of `parts` that runs anything. `POOL` stands for the network's own end."""
        if POOL in parts or ("stage4" in parts and "stage4" not in self.boundaries):
            return POOL
        return next((part for part in reversed(parts) if part in self.boundaries), None)


class _Reached(BaseException):
    """Carries a boundary's output out of the network, past any `except Exception` in it."""


def _stopping(forward: Callable[..., Any]) -> Callable[..., Any]:
    def stop(*args: Any, **kwargs: Any) -> Any:
        raise _Reached(forward(*args, **kwargs))

    return stop


def _skipping(outputs: list[Any], batch: Tensor) -> Callable[..., Any]:
    calls = iter(outputs)
    return lambda *_, **__: tree_map_only(Placeholder, lambda one: _zeros(one, batch), next(calls))


def _zeros(one: Placeholder, batch: Tensor) -> Tensor:
    first, *rest = one.shape
    return torch.zeros(first * len(batch), *rest, dtype=one.dtype, device=batch.device)


@contextmanager
def _replaced(forwards: dict[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    own = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, original in own.items():
            del vars(module)["forward"]
            if original is not None:
                vars(module)["forward"] = original
