"""Keeping BatchNorm's statistics as new as the weights that they are used with."""

import torch

from fedad.models.tensors import Tensors

_RETAINED = 0.9  # of its statistics, by a BatchNorm layer at each batch
_COUNTER = "num_batches_tracked"


def of_this_round(end: Tensors, start: Tensors) -> Tensors:
    """The statistics in `end` without what remains in them of those at the `start` of the round.

    A client that takes two steps a round would otherwise carry ImageNet's statistics for twenty
    rounds, and early stopping would judge those rather than the model.
    """
    layers = [name.removesuffix(_COUNTER) for name in end if name.endswith(_COUNTER)]
    if not layers:
        return {}
    before, after = (torch.stack([t[layer + _COUNTER] for layer in layers]) for t in (start, end))
    # A layer that saw no batch has not moved, so any factor leaves it as it was.
    factors = [1 / (1 - _RETAINED ** max(batches, 1)) for batches in (after - before).tolist()]
    fresh: Tensors = {}
    for kind in ("running_mean", "running_var"):
        names = [layer + kind for layer in layers]
        origins = [start[name] for name in names]
        values = torch._foreach_sub([end[name] for name in names], origins)
        torch._foreach_mul_(values, factors)
        torch._foreach_add_(values, origins)
        if kind == "running_var":
            torch._foreach_clamp_min_(values, 0.0)  # against rounding
        fresh |= zip(names, values, strict=True)
    return fresh
