"""Named tensors that can be added up: the only form in which a site answers."""

from collections.abc import Mapping

import numpy as np
import torch

from fedad.models.tensors import Tensors

Sums = Tensors


class RunningSum:
    """Adds in float64 and rounds once, so the order and place of the additions do not matter.

    Adam would magnify a difference in the last bit between a simulation and a masked sum.
    """

    def __init__(self) -> None:
        self._totals: Sums = {}
        self._dtypes: dict[str, torch.dtype] = {}

    def add(self, part: Tensors, weight: float = 1.0) -> None:
        """Add `weight` * `part`, rounded as a site would send it. Integers become float64."""
        for name, tensor in part.items():
            term = (tensor if tensor.is_floating_point() else tensor.double()) * weight
            if name in self._totals:
                self._totals[name] = self._totals[name].double().add_(term)
            else:
                self._totals[name], self._dtypes[name] = term, term.dtype

    def result(self) -> Sums:
        return {name: total.to(self._dtypes[name]) for name, total in self._totals.items()}


def from_numbers(values: Mapping[str, object]) -> Sums:
    """Numbers and numpy arrays as float64 tensors."""
    return {name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()}


def to_arrays(total: Sums) -> dict[str, np.ndarray]:
    """The tensors as numpy arrays, on the CPU."""
    return {name: tensor.cpu().numpy() for name, tensor in total.items()}
