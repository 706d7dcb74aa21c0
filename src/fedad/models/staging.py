"""Choosing which of a network's possible cuts get the five stage names."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fedad.config import STAGES
from fedad.models.stages import PARTS, POOL, Boundary, Placeholder, TracedStages
from fedad.models.tracing import LayerCall, Trace


def divide(
    network: nn.Module, trace: Trace, shape: tuple[int, ...], pool: Callable[[Tensor], Tensor]
) -> TracedStages:
    """The stages of `network` for images of `shape`. `pool` averages a stage's output.

    They follow timm's `feature_info` where there is one, and else the network's own blocks. A
    network whose stages do not compute exactly what it does has only a stage4.
    """
    spatial = [call for call in trace.bottlenecks if call.is_spatial]
    found = _described(network, trace) or _by_blocks(network, trace, spatial)
    ends: dict[str, LayerCall] = dict(zip(STAGES, found[:-1], strict=False))
    if found:  # a final normalisation or convolution belongs to stage4
        ends["stage4"] = max([found[-1], *spatial], key=lambda call: call.end)
    stages = _staged(network, trace, shape, ends)
    if not _computes_the_same(network, stages, pool):
        stages = _staged(network, trace, shape, {})
    stages.widths["stage4"] = pool(trace.output).shape[1]
    return stages


def _described(network: nn.Module, trace: Trace) -> list[LayerCall]:
    """The ends of the five stages: by resolution, or in quarters of equal blocks."""
    described: Any = getattr(network, "feature_info", [])
    features = [info for info in getattr(described, "info", described) if info.get("module")]
    by_path = {call.path: call for call in trace.bottlenecks}
    levels = list({info.get("reduction"): info["module"] for info in features}.values())
    if len(levels) == 1 and len(features) >= 4:
        first = features[0]["module"]
        paths = [features[len(features) * quarter // 4 - 1]["module"] for quarter in (1, 2, 3, 4)]
    elif len(levels) >= 4:
        first, paths = levels[-4], levels[-5:]
    else:
        return []
    if not all(path in by_path for path in paths):
        return []
    if len(paths) == len(STAGES):
        return [by_path[path] for path in paths]
    stem = [call for call in trace.bottlenecks if call.end < trace.calls[first][0].start]
    return [stem[-1], *(by_path[path] for path in paths)] if stem else []


def _by_blocks(network: nn.Module, trace: Trace, cuts: list[LayerCall]) -> list[LayerCall]:
    """The first block is the stem, and the others are dealt evenly to the four stages.

    A block starts with a filter or a matrix, and takes the normalisation and pooling after it.
    Blocks are taken from the outermost level of modules that has five. With fewer, the middle
    stages are missing.
    """
    weights = [trace.uses[n][0] for n, p in network.named_parameters() if _is_weight(n, p, trace)]
    ends: dict[int, LayerCall] = {}
    for depth in sorted({call.depth for call in cuts}):
        ends = {
            done: call
            for call in cuts
            if (call.depth <= depth or call is cuts[-1])
            and (done := sum(use <= trace.position[call.nodes[0]] for use in weights))
        }
        if len(ends) >= len(STAGES):
            blocks = list(ends.values())
            return [blocks[(len(blocks) - 1) * quarter // 4] for quarter in range(5)]
    return list(ends.values())


def _is_weight(name: str, parameter: Tensor, trace: Trace) -> bool:
    return name in trace.uses and name.endswith("weight") and parameter.ndim > 1


def _staged(
    network: nn.Module, trace: Trace, shape: tuple[int, ...], ends: dict[str, LayerCall]
) -> TracedStages:
    stages = TracedStages(Placeholder((1, *shape), torch.float32))
    stages.boundaries = {s: Boundary(end.path, trace.finished_by(end)) for s, end in ends.items()}

    def part(value: int, limits: Sequence[int]) -> str:
        reached = (stage for stage, limit in zip(ends, limits, strict=True) if value <= limit)
        return next(reached, POOL if "stage4" in ends else "stage4")

    times = [end.end for end in ends.values()]
    positions = [trace.position[end.nodes[0]] for end in ends.values()]
    stages.part_of = {path: part(calls[-1].end, times) for path, calls in trace.calls.items()}
    stages.part_of |= {name: part(uses[0], positions) for name, uses in trace.uses.items()}
    for name, _ in network.named_buffers():
        if calls := trace.calls.get(name.rpartition(".")[0]):
            stages.part_of[name] = part(calls[0].start, times)
    return stages


@torch.no_grad()
def _computes_the_same(
    network: nn.Module, stages: TracedStages, pool: Callable[[Tensor], Tensor]
) -> bool:
    """Run stage by stage, noting the widths. This finds any path that autograd does not see."""
    if not stages.boundaries:
        return False
    signal = torch.rand(stages.image.shape)
    whole = network.eval()(signal.clone())
    try:
        for part in PARTS:
            signal = stages.run(network, signal, [part])
            if part in stages.boundaries:
                stages.widths[part] = pool(signal).shape[1]
    except Exception:  # the network's own code, which may reject the zeros in any way
        return False
    return torch.allclose(signal, whole, rtol=1e-4, atol=1e-4 * whole.abs().max().item())
