"""Verdicts: whether a model tells people apart, and whether one does so better than another.

Both rest on scores within sites and clients, since a model can learn each one's mix of labels.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from fedad.results.estimates import LEVEL, Estimates, chance_p
from fedad.results.report.configuration import Configuration, paired
from fedad.results.report.study import Study
from fedad.results.report.table import Estimate, Number, Row

NOISE = "within noise"
METHOD = (
    "Differences are on the same test people, with uncorrected 95 % intervals. The p-values test "
    "them among people of the same site and client, and have Holm's correction."
)
SIGNED = "+z.3f"


@dataclass(frozen=True)
class Group:
    """One side of a comparison: a configuration, or the mean of several on the same test sets."""

    members: tuple[Configuration, ...]

    def estimates(self, kind: str) -> Estimates:
        parts: list[Estimates] = [getattr(one, kind) for one in self.members]
        return Estimates.mean(parts, [1] * len(parts), parts[0].people)


@dataclass
class Comparison:
    """`first` minus `second`. `judge` fills in the rest."""

    first: Group
    second: Group
    p: dict[str, float] | None = None  # for each tested metric, corrected
    verdict: str = "undefined"
    metric: str = ""  # the one that the verdict rests on

    @classmethod
    def of(cls, first: Configuration, second: Configuration) -> "Comparison | None":
        """On the test sets that the two share. None if they share none."""
        if shared := first.tests & second.tests:
            first, second = paired([first, second], shared)
            return cls(Group((first,)), Group((second,)))
        return None

    @property
    def strata_name(self) -> str:
        return max((one.strata_name for one in self.first.members + self.second.members), key=len)

    def difference(self, kind: str = "within") -> Estimates:
        return self.first.estimates(kind) - self.second.estimates(kind)

    def cells(self, study: Study, overall: bool = True) -> Row:
        """The differences, p-values and verdict. `overall` adds differences across sites."""
        scorer, row = study.scorer, Row()
        within, main = self.difference(), self.difference("main")
        for name in reversed(scorer.tested):
            title = scorer.title(name).replace("Balanced", "Bal.")
            if overall or not study.strata_name:
                row[f"{title} difference"] = Estimate.of(main, name, SIGNED)
            if study.strata_name:
                row[f"{title} difference within {study.strata_name}"] = Estimate.of(
                    within, name, SIGNED
                )
            p = Number((self.p or {})[name], least=0.001)
            row["p" if name == scorer.headline else f"{title} p"] = p
        return row | {"Verdict": self.verdict}


def above_chance(study: Study, within: Estimates) -> bool:
    """Any configuration could have been the one to look good, so each counts as a test."""
    return chance_p(study.scorer, within) * len(study.configurations) * study.studies < LEVEL


def against_best(
    study: Study, candidates: Sequence[Configuration] = ()
) -> list[tuple[Configuration, Configuration, Comparison]]:
    """Each configuration against the one that validation data chose, not yet judged."""
    waiting = [one for one in candidates or study.configurations if one.tests]
    pairs = []
    while waiting:
        best = study.choose(waiting)
        others = (one for one in waiting if one is not best)
        pairs += [(one, best, found) for one in others if (found := Comparison.of(one, best))]
        waiting = [one for one in waiting if not one.tests & best.tests]
    return pairs


def judge(study: Study, comparisons: Sequence[Comparison], chosen: bool = True) -> None:
    """Give a family of comparisons their p-values and verdicts.

    `chosen` says that validation data decided which pairs to compare.
    """
    tested, found = study.scorer.tested, {}
    keys = [frozenset((one.first, one.second)) for one in comparisons]
    for key, comparison in zip(keys, comparisons, strict=True):
        if key not in found:
            difference = comparison.difference()
            found[key] = [difference.p_value(name) for name in tested]
    pairs = len(found)
    if chosen and any(one.inflation > 1 for one in study.configurations):
        # Validation people are other runs' test people, so any pair could have been picked.
        possible = combinations(study.configurations, 2)
        sides = {frozenset((Group((a,)), Group((b,)))) for a, b in possible if a.tests & b.tests}
        pairs = len(sides | found.keys())
    p = holm(np.ravel(list(found.values())), pairs * len(tested)) * study.studies
    corrected = dict(zip(found, np.minimum(p, 1).reshape(-1, len(tested)).tolist(), strict=True))
    for key, comparison in zip(keys, comparisons, strict=True):
        comparison.p = dict(zip(tested, corrected[key], strict=True))
        comparison.verdict, comparison.metric = _verdict(study, comparison, comparison.p)


def holm(p: np.ndarray, tests: int = 0) -> np.ndarray:
    """Holm's correction, in a family of at least `tests`. NaN stays NaN."""
    order = np.argsort(p)
    corrected = np.empty_like(p)
    corrected[order] = np.maximum.accumulate(p[order] * (max(tests, len(p)) - np.arange(len(p))))
    return np.minimum(corrected, 1)


def _verdict(study: Study, comparison: Comparison, p: dict[str, float]) -> tuple[str, str]:
    if np.isnan(list(p.values())).all():
        return "undefined", ""
    gains, found = comparison.difference().scores, {}
    for name in (name for name in p if p[name] < LEVEL):
        wins = (gains[name] > 0) != (name in study.scorer.lower_is_better)
        winner = comparison.first if wins else comparison.second
        # Of two models that have learnt nothing, neither is the better.
        if above_chance(study, winner.estimates("within")):
            found["better" if wins else "worse"] = name
    return ("mixed", "") if len(found) > 1 else next(iter(found.items()), (NOISE, ""))
