"""Randomness and identity, both derived from plain values so that neither needs saving."""

import hashlib
import json

import numpy as np


def digest(*parts: object) -> str:
    """A stable hexadecimal hash of JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def derive_seed(*key: int | str) -> int:
    """A 63-bit seed for a key such as (seed, round, client, purpose)."""
    return int(digest(*key)[:16], 16) >> 1


def generator(*key: int | str) -> np.random.Generator:
    return np.random.default_rng(derive_seed(*key))
