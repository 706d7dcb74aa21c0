"""Each numeric column's centre and spread, from noisy sums and without public ranges.

A clipped mean would need to know where to clip. So the server asks, again and again, how many
people lie above and how many below a threshold. That is bounded whatever the values are. It keeps
a posterior over centres and spreads, and puts each threshold where the answer is least certain.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from fedad.privacy.accounting import SEARCH_STEPS

# Asks for a step of "kinds" or "search" on some columns, with a threshold for each. It gives the
# noisy mean row and its standard error.
Ask = Callable[[str, int, dict[int, float]], tuple[np.ndarray, float]]

_SMALLEST, _LARGEST = 1e-7, 1e10  # the size of a column's centre
_MISFIT = 0.1  # how far real columns' answers lie from a bell curve's
_SLOPE = 0.85  # tanh(0.85 z) is close to 2 * Phi(z) - 1
_FLAG_SPREAD = 0.5  # also for a rare flag, whose own would blow its few ones up


def kind_rows(values: np.ndarray) -> np.ndarray:
    """For each scan and column, whether it holds 0, 1 or another number."""
    other = ~np.isnan(values) & (values != 0) & (values != 1)
    return np.hstack([values == 0, values == 1, other]) / np.sqrt(values.shape[1])


def search_rows(values: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Each value's side of its column's threshold. A missing value and 0 have none."""
    return np.nan_to_num(np.sign(thresholds - values)) * (values != 0) / np.sqrt(len(thresholds))


def estimate(columns: int, ask: Ask) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each column's centre and spread, and whether it surely has missing values."""
    mean, error = ask("kinds", 0, dict.fromkeys(range(columns), 0.0))
    zero, one, other = mean.reshape(3, columns) * np.sqrt(columns)
    error *= np.sqrt(columns)
    has_gaps = 1 - (zero + one + other) > max(0.02, 5 * error)
    is_flag = other < np.minimum(zero + one, max(0.02, 3 * error))
    # Shrunk towards a half, as far as the noise demands.
    centres = 0.5 + ((one - zero) / 2 / (1 + (2 * error) ** 2)).clip(-0.5, 0.5)
    centres = np.where(has_gaps, (one / (zero + one).clip(0.02)).clip(0, 1), centres)
    spreads = np.full(columns, _FLAG_SPREAD)
    if is_flag.all():
        return centres, spreads, has_gaps

    zero, one = (np.where(share > 2.5 * error, share, 0.0) for share in (zero, one))
    trust = 1 / (1 + (error / 0.25) ** 2)
    nonzero = (trust * (one + other) + (1 - trust) * 0.85).clip(0.02, 1)
    searches = {n: _Posterior(nonzero[n]) for n in range(columns) if not is_flag[n]}
    for step in range(SEARCH_STEPS):
        thresholds = {column: search.threshold() for column, search in searches.items()}
        mean, error = ask("search", step, thresholds)
        root = np.sqrt(len(searches))
        for (column, search), answer in zip(searches.items(), mean, strict=True):
            search.update(thresholds[column], answer * root, error * root)
    for column, search in searches.items():
        centre, spread = search.result()
        share = nonzero[column] / (nonzero[column] + zero[column])  # the search left zeros out
        centres[column] = share * centre
        spreads[column] = np.sqrt(share * spread**2 + share * (1 - share) * centre**2)
    return centres, spreads, has_gaps


class _Posterior:
    """Over one column's bell curves. `answering` is the share of people with a value but 0."""

    def __init__(self, answering: float) -> None:
        self.answering = answering
        self.centres, self.spreads, self.weights = _prior()

    def threshold(self) -> float:
        centres, spreads = self._draw(128)
        candidates = (centres[4::8] + np.array([[-1], [0], [1]]) * spreads[4::8]).ravel()
        answers = np.tanh(_SLOPE * (candidates[:, None] - centres) / spreads)
        return float(candidates[answers.var(axis=1).argmax()])

    def update(self, threshold: float, answer: float, error: float) -> None:
        expected = self.answering * np.tanh(_SLOPE * (threshold - self.centres) / self.spreads)
        surprise = (answer - expected) ** 2 / (error**2 + (_MISFIT * self.answering) ** 2) / 2
        weights = self.weights * np.exp(surprise.min() - surprise)
        kept = weights > weights.max() * 1e-12
        self.centres, self.spreads = self.centres[kept], self.spreads[kept]
        self.weights = weights[kept] / weights.sum()

    def result(self) -> tuple[float, float]:
        """Doubt about the centre widens the spread, so a column that stayed unclear reads small."""
        centres, spreads = self._draw(256)
        centre = np.median(centres)
        distances = np.sort(np.hypot(spreads, centres - centre))
        return float(centre), float(np.exp(np.log(distances[64:-16]).mean()))

    def _draw(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Evenly spaced draws, in the order of their centres."""
        reached = self.weights.cumsum()
        drawn = np.searchsorted(reached, (np.arange(count) + 0.5) / count * reached[-1])
        return self.centres[drawn], self.spreads[drawn]


@cache
def _prior() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Measurements are mostly positive, near 1 to 1,000, and vary by about 30 %."""
    parts = []
    for ratio in 2.0 ** np.arange(-8, 4):
        step = 0.7 * min(ratio, 0.7)
        size = np.exp(np.arange(np.log(_SMALLEST), np.log(_LARGEST), step))
        weight = step * (1 + (np.log10(size / 20) / 2) ** 2) ** -2
        weight *= (1 + (np.log(ratio / 0.3) / 2.5) ** 2) ** -2
        negative = 1.0 if ratio > 1 else 0.05
        parts += [(size, ratio * size, weight), (-size, ratio * size, negative * weight)]
    centres, spreads, weights = np.hstack(parts)
    order = centres.argsort()
    return centres[order], spreads[order], weights[order] / weights.sum()
