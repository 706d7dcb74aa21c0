"""Dropout whose masks don't depend on who runs it, nor on what else runs beside it."""

import numpy as np
import torch
from torch import Tensor, nn

from fedad.seeds import random_bits

# Odd constants from SplitMix64, as signed integers.
_SPREAD, _MIX = 0x9E3779B97F4A7C15 - 2**64, 0xBF58476D1CE4E5B9 - 2**64


class Dropout(nn.Module):
    """For inputs shaped (samples, `width`). A mask is a hash of `counter`, the sample and the unit.

    So it is the same on either side of a cut, on any device, and when clients are stacked with
    `torch.func.vmap`. The engine seeds `counter`, and each call moves it on.
    """

    counter: Tensor
    units: Tensor

    def __init__(self, rate: float, width: int) -> None:
        super().__init__()
        self.rate = rate
        units = torch.tensor(random_bits(0, np.arange(width))) * 2 + 1
        self.register_buffer("units", units, persistent=False)
        self.register_buffer("counter", torch.zeros((), dtype=torch.int64), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        if not self.training or self.rate == 0:
            return values
        samples = (self.counter + torch.arange(len(values), device=values.device)) * _SPREAD
        samples = (samples ^ samples >> 30) * _MIX
        self.counter.add_(2**32)
        # The products wrap around, which spreads them evenly over all 64-bit integers.
        kept = samples[:, None] * self.units >= round((self.rate - 0.5) * 2**64)
        return values * kept / (1 - self.rate)
