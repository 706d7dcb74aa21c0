"""Paired comparisons of balanced accuracy, on the same test people."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedad.results.report.group import Evidence, Group
from fedad.results.report.table import Number, Row

LEVEL = 0.05
NOISE = "within noise"
METHOD = (
    "Differences are on the same test people, with 95 % intervals that are not corrected. The "
    "p-value tests balanced accuracy by swapping each person's results at random, and has Holm's "
    "correction"
)
_SWAPS = 20_000
_CELLS_AT_ONCE = 4_000_000


@dataclass(frozen=True)
class Comparison:
    difference: Evidence
    p: float  # corrected for the whole family

    @property
    def verdict(self) -> str:
        gain = self.difference.scores["balanced_accuracy"]
        if np.isnan(gain):
            return "undefined"
        return NOISE if self.p >= LEVEL else "better" if gain > 0 else "worse"

    @property
    def cells(self) -> Row:
        return {
            "Bal. accuracy difference": self.difference.estimate("balanced_accuracy", "+z.3f"),
            "p": Number(self.p, least=0.001),
            "Verdict": self.verdict,
            "AUC difference": self.difference.estimate("auc", "+z.3f"),
        }


def difference(first: Group, second: Group) -> Evidence | None:
    """First minus second, on the test sets that they share. None if they share none."""
    shared = first.tests & second.tests
    return first.on(shared).evidence - second.on(shared).evidence if shared else None


def judge(differences: Sequence[Evidence]) -> list[Comparison]:
    """Test one family of differences."""
    p = holm(swap_test([difference.credit for difference in differences]))
    undefined = [np.isnan(difference.scores["balanced_accuracy"]) for difference in differences]
    return list(map(Comparison, differences, np.where(undefined, np.nan, p).tolist()))


def choose(groups: Sequence[Group]) -> Group:
    """The best on validation data, among those that ran on the fullest common set of splits."""
    alike: dict[frozenset, list[Group]] = {}
    for group in groups:
        alike.setdefault(group.tests, []).append(group)
    fullest = max(alike, key=lambda tests: (len(tests) * len(alike[tests]), len(alike[tests])))
    return max(alike[fullest], key=lambda group: group.merit)


def against_best(groups: Sequence[Group]) -> list[tuple[Group, Group, Comparison]]:
    """Each configuration against one chosen on validation data: fewer tests than groups."""
    waiting = [group for group in groups if group.tests]
    pairs = []
    while waiting:
        best = choose(waiting)
        pairs += [(g, best, d) for g in waiting if g is not best and (d := difference(g, best))]
        waiting = [group for group in waiting if not group.tests & best.tests]
    judged = judge([found for _, _, found in pairs])
    return [(group, best, verdict) for (group, best, _), verdict in zip(pairs, judged, strict=True)]


def swap_test(differences: Sequence[np.ndarray]) -> np.ndarray:
    """For each vector of per-person differences, the two-sided chance of so large a sum."""
    people = max(map(len, differences), default=1)
    padded = np.zeros((people, len(differences)))
    for column, values in enumerate(differences):
        padded[: len(values), column] = values
    observed = np.abs(padded.sum(axis=0))
    random = np.random.default_rng(0)
    as_large = np.zeros(len(differences))
    step = max(1, _CELLS_AT_ONCE // max(people, len(differences)))
    for start in range(0, _SWAPS, step):
        signs = random.integers(2, size=(min(step, _SWAPS - start), people), dtype=bool) * 2.0 - 1
        as_large += (np.abs(signs @ padded) >= observed - 1e-12).sum(axis=0)
    # Hoeffding's bound also holds, and reaches below 1 / swaps, which a large family needs.
    bound = 2 * np.exp(-(observed**2) / np.maximum(2 * (padded**2).sum(axis=0), 1e-30))
    return np.minimum((as_large + 1) / (_SWAPS + 1), bound)


def holm(p: np.ndarray) -> np.ndarray:
    order = np.argsort(p)
    corrected = np.empty_like(p)
    corrected[order] = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1))
    return np.minimum(corrected, 1)
