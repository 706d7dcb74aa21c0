"""The Gaussian mechanism over people, with randomness from the operating system alone.

No seed exists that a server, or a reader of the run's folder, could use to take the noise off.
"""

import os

import numpy as np
import torch
from torch import Tensor

# People are clipped slightly short of the bound, which leaves room for rounding in their sum.
MARGIN = 0.999


def secret_uniform(count: int) -> Tensor:
    """float64 values strictly between 0 and 1."""
    bits = np.frombuffer(os.urandom(8 * count), np.uint64) >> np.uint64(12)
    return torch.from_numpy((bits + 0.5) / 2.0**52)


def poisson_sample(count: int, rate: float) -> np.ndarray:
    """The positions of those who take part, each drawn independently of all the others."""
    return np.arange(count) if rate == 1 else np.flatnonzero(secret_uniform(count).numpy() < rate)


def add_noise(exact: Tensor, bound: float, noise_multiplier: float) -> Tensor:
    """Release a sum that no person moves further than `bound`.

    The noise is added in float64 and the result rounded to float32, which removes the low bits
    that give a floating-point sampler away (Mironov 2012).
    """
    noise = torch.special.ndtri(secret_uniform(exact.numel())).view(exact.shape).to(exact.device)
    return noise.mul_(bound * noise_multiplier).add_(exact).float()


def clip_factors(norms: Tensor, bound: float) -> Tensor:
    """What shortens each vector to the bound. One that is not finite gets 0."""
    return (MARGIN * bound / norms).clamp_(max=1).nan_to_num_(0.0)


def clip_rows(rows: Tensor, bound: float = 1.0) -> Tensor:
    """Each row no longer than `bound`, and zeros for one that is not finite."""
    factors = clip_factors(rows.norm(dim=1, keepdim=True), bound)
    return torch.where(factors > 0, rows * factors, 0.0)


def sum_over_people(rows: Tensor, shares: np.ndarray) -> Tensor:
    """The sum of each person's mean clipped row, which a person moves by at most 1.

    `shares` is 1 over the number of rows that each row's person has.
    """
    return torch.from_numpy(shares) @ clip_rows(rows.double())


def row_shares(person: np.ndarray) -> np.ndarray:
    return 1 / np.bincount(person)[person]
