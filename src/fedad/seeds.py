"""Randomness and identity, both derived from plain values so that neither needs saving."""

import hashlib
import json

import numpy as np
from numpy.typing import ArrayLike


def digest(*parts: object) -> str:
    """A stable hexadecimal hash of JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def derive_seed(*key: int | str) -> int:
    """A 63-bit seed for a key such as (seed, round, client, purpose)."""
    return int(digest(*key)[:16], 16) >> 1


def generator(*key: int | str) -> np.random.Generator:
    return np.random.default_rng(derive_seed(*key))


def random_bits(seeds: ArrayLike, counters: ArrayLike) -> np.ndarray:
    """63 random bits for each pair of a seed and a counter, broadcast together (SplitMix64).

    No draw depends on another, so many clients can draw at once what each would draw alone.
    """
    bits = np.array(seeds, np.uint64, ndmin=1)
    bits = bits + np.uint64(0x9E3779B97F4A7C15) * (np.array(counters, np.uint64, ndmin=1) + 1)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> shift
        bits *= np.uint64(factor)
    return ((bits ^ bits >> 31) >> 1).view(np.int64)
