"""Each parameter's learning rate in a round."""

import math
from collections.abc import Iterable

from fedad.config import Config


def in_table_branch(name: str) -> bool:
    return name.startswith("table.")


def learning_rates(config: Config, names: Iterable[str], number: int) -> dict[str, float]:
    factor = _one_cycle((number - 0.5) / config.rounds) if config.schedule == "onecycle" else 1.0
    table_lr = config.table_lr or config.lr
    lr = config.lr if config.backbone.networks else table_lr
    return {name: factor * (table_lr if in_table_branch(name) else lr) for name in names}


def _one_cycle(progress: float) -> float:
    """The curve of PyTorch's `OneCycleLR` at its defaults, as a share of the peak."""
    peak_at, first, last = 0.3, 1 / 25, 1 / 25e4
    if progress < peak_at:
        floor, distance = first, 1 - progress / peak_at
    else:
        floor, distance = last, (progress - peak_at) / (1 - peak_at)
    return floor + (1 - floor) * (1 + math.cos(math.pi * distance)) / 2
