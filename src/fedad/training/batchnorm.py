"""Keeping BatchNorm's statistics as new as the weights that they are used with."""

import torch

from fedad.models.split import Side
from fedad.models.tensors import Tensors

_COUNTER = ".num_batches_tracked"


def debias_bn_stats(side: Side, start: Tensors) -> Tensors:
    """The side's running statistics, without what remains in them of those at the round's `start`.

    A client that takes two steps a round would otherwise carry ImageNet's statistics for twenty
    rounds, and early stopping would judge those rather than the model.
    """
    end = side.state
    counted = (name.removesuffix(_COUNTER) for name in end if name.endswith(_COUNTER))
    # A layer without momentum keeps a cumulative mean on purpose.
    momenta = {layer: getattr(side.modules[layer], "momentum", None) for layer in counted}
    decays = {layer: 1 - momentum for layer, momentum in momenta.items() if momentum}
    if not decays:
        return {}
    before, after = (torch.stack([t[layer + _COUNTER] for layer in decays]) for t in (start, end))
    # A layer that saw no batch has not moved, so any factor leaves it as it was.
    batches = (after - before).view(len(decays), -1).amax(dim=1).clamp_min(1).tolist()
    factors = [1 / (1 - decay**n) for decay, n in zip(decays.values(), batches, strict=True)]
    fresh: Tensors = {}
    for kind in ("running_mean", "running_var"):
        names = [f"{layer}.{kind}" for layer in decays]
        origins = [start[name] for name in names]
        values = torch._foreach_sub([end[name] for name in names], origins)
        torch._foreach_mul_(values, factors)
        torch._foreach_add_(values, origins)
        if kind == "running_var":
            torch._foreach_clamp_min_(values, 0.0)  # against rounding
        fresh |= zip(names, values, strict=True)
    return fresh
