"""Intervals and p-values from a Bayesian bootstrap over people.

Each resample gives every person a random weight, which all their scans share. It also holds one
unseen person, scored once as wrong and once as right. Without that person a perfect score, or a
class of one, would seem certain. With them, the interval of a proportion is the exact mid-p one.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

# A metric's value in each resample: (2, resamples), with the unseen person wrong and then right,
# or (1, resamples) for a metric that ignores that person. NaN is undefined.
Draws = dict[str, np.ndarray]

RESAMPLES = 2000
FEWEST_PEOPLE = 5
WRONG_OR_RIGHT = np.array([[0.0], [1.0]])
_FEWEST_RESAMPLES = 500
_MOST_WEIGHTS = 20_000_000


class Resamples(NamedTuple):
    """The weights that a metric is computed with."""

    weights: np.ndarray  # (scans, resamples)
    extra: np.ndarray  # (resamples,): the unseen person's weight, for one scan
    scans: np.ndarray  # (scans,): how many scans each scan's person has

    @classmethod
    def observed(cls, scans: int) -> "Resamples":
        """The test set as it is, which gives the scores themselves."""
        return cls(np.ones((scans, 1)), np.zeros(1), np.ones(scans))

    @property
    def unseen(self) -> np.ndarray:
        """`extra`, for an unseen person who has as many scans as the others."""
        return self.extra * self.scans.mean()


def resamples(people: int) -> int:
    """How many resamples are drawn: fewer above 10,000 people, whose intervals are narrow."""
    return min(RESAMPLES, max(_FEWEST_RESAMPLES, _MOST_WEIGHTS // people))


@lru_cache(maxsize=8)
def weights(people: int, inflation: float = 1.0) -> np.ndarray:
    """Each person's weight in each resample, (people, resamples), the same at every call.

    `inflation` multiplies the variance of every score, as if there were that much fewer people.
    """
    random = np.random.default_rng(0)
    drawn = random.standard_gamma(1 / inflation, (people, resamples(people)), dtype=np.float32)
    return np.maximum(drawn, 1e-12, out=drawn)


def extra_weight(count: int) -> np.ndarray:
    """The unseen person's weight in each of `count` resamples."""
    return np.random.default_rng(1).standard_exponential(count)


@np.errstate(invalid="ignore", divide="ignore")
def share(part: np.ndarray, total: np.ndarray, extra: np.ndarray) -> np.ndarray:
    """`part / total` with the unseen person counted both ways. Undefined if `total` is 0."""
    return np.where(total > 0, (part + extra * WRONG_OR_RIGHT) / (total + extra), np.nan)


def interval(draws: np.ndarray, people: int) -> list[float] | None:
    """The central 95 % of the draws, or None if they are undefined or of a handful of people."""
    if people < FEWEST_PEOPLE or not np.isfinite(draws).all():
        return None
    ordered, tail = np.sort(draws, axis=None), draws.size // 40
    return [float(ordered[tail - 1]), float(ordered[-tail])]


def p_value(draws: np.ndarray, null: float, people: int) -> float:
    """The two-sided p-value of the hypothesis that the true value is `null`, or NaN."""
    if people < FEWEST_PEOPLE or not np.isfinite(draws).all():
        return math.nan
    # Counting draws suits a small sample. The normal tail reaches below 1 / resamples.
    counted = 2 * min(np.mean(draws <= null), np.mean(draws >= null))
    z = abs(draws.mean() - null) / max(draws.std(), 1e-12)
    return min(1.0, max(float(counted), math.erfc(z / math.sqrt(2))))
