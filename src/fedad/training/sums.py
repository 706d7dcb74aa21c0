"""Named tensors that can be added up: the only form in which a site answers."""

from collections.abc import Mapping

import torch

from fedad.models.tensors import Tensors

Sums = Tensors


def add(total: Sums, part: Tensors, weight: float = 1.0) -> None:
    """Add `weight` * `part` to `total`, which never aliases `part`.

    Integers are summed in float64. The product is rounded before it is added, so the total is
    the same to the bit whether one site or several did the multiplying.
    """
    values = [t if t.is_floating_point() else t.double() for t in part.values()]
    scaled = dict(zip(part, torch._foreach_mul(values, weight), strict=True)) if part else {}
    if known := [name for name in scaled if name in total]:
        torch._foreach_add_([total[name] for name in known], [scaled.pop(name) for name in known])
    total.update(scaled)


def from_numbers(values: Mapping[str, object]) -> Sums:
    """Numbers and numpy arrays as float64 tensors."""
    return {name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()}
