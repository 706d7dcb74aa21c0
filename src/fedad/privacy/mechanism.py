"""The Gaussian mechanism over people, with randomness from OpenSSL's cryptographic generator.

No seed exists that a server, or a reader of the run's folder, could use to take the noise off.
"""

import math
import ssl

import numpy as np
import torch
from torch import Tensor

# People are clipped slightly short of the bound, which leaves room for rounding in their sum.
MARGIN = 0.999
_VALUES_AT_ONCE = 2**15  # few enough to stay in the processor's cache


def secret_uniform(count: int) -> Tensor:
    """float64 values strictly between -1 and 1."""
    odd = np.frombuffer(ssl.RAND_bytes(8 * count), np.int64) >> 10 | 1
    return torch.from_numpy(odd * 2.0**-53)


def poisson_sample(count: int, rate: float) -> np.ndarray:
    """The positions of those who take part, each drawn independently of all the others."""
    return np.flatnonzero(np.abs(secret_uniform(count).numpy()) < rate)


def add_noise(exact: Tensor, bound: float, noise_multiplier: float) -> Tensor:
    """Release a vector that no person moves further than `bound`.

    The noise is added in float64 and the result rounded to float32, which removes the low bits
    that give a floating-point sampler away (Mironov 2012).
    """
    values, scale = exact.cpu(), math.sqrt(2) * bound * noise_multiplier
    noisy = torch.empty(values.shape)
    for start in range(0, values.numel(), _VALUES_AT_ONCE):
        part = slice(start, start + _VALUES_AT_ONCE)
        noise = secret_uniform(noisy[part].numel()).erfinv_()
        torch.add(values[part], noise, alpha=scale, out=noisy[part])
    return noisy.to(exact.device)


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
