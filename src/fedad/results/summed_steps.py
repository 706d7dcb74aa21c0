"""What the tasks share when they score a test from sums over sites: see `summed`."""

from collections.abc import Callable

import numpy as np

from fedad.errors import RunError
from fedad.results import bootstrap

Arrays = dict[str, np.ndarray]
Ask = Callable[[str, Arrays], Arrays]  # sends a step's name and arrays, and returns the sites' sum

BINS = 4096
NOBODY_REPORTS = "No site that remains can report on the test. Bring the others back."
_WIDEST = 40.0  # in log-odds, log-time or risk score
_PASSES = 3


def secret_weights(people: int) -> np.ndarray:
    """Each person's weights: 1 for the test set as it is, then an unseeded draw per resample."""
    drawn = np.random.default_rng().standard_exponential((people, bootstrap.RESAMPLES))
    return np.c_[np.ones(people), drawn]


def fit_bins(count: int, ask: Ask) -> tuple[np.ndarray, np.ndarray]:
    """The bin edges of `count` quantities, and the sites' counts, shaped (count, ..., bins).

    Each pass moves the edges to where the scans are, so that few of them share a bin.
    """
    edges = np.tile(np.linspace(-_WIDEST, _WIDEST, BINS + 1), (count, 1))
    counts = ask("histograms", {"edges": edges})["histograms"]
    if not counts.any():
        raise RunError(NOBODY_REPORTS)
    for _ in range(_PASSES):
        for own, found in zip(edges, counts.reshape(count, -1, BINS).sum(axis=1), strict=True):
            reached = np.r_[0, found.cumsum()]
            own[:] = np.interp(np.linspace(0, reached[-1], BINS + 1), reached, own)
        counts = ask("histograms", {"edges": edges})["histograms"]
    return edges, counts
