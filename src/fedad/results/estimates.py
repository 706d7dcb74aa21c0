"""Scores with their uncertainty, for any task."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fedad.results import bootstrap
from fedad.results.bootstrap import Draws, Resamples
from fedad.results.metrics import Scores
from fedad.results.scorers import Scorer

LEVEL = 0.05
_CELLS_AT_ONCE = 500_000  # so that a block of weights stays in the processor's cache


class Predictions(NamedTuple):
    """A model's answers, with a row per scan."""

    truth: np.ndarray
    output: np.ndarray
    subjects: np.ndarray
    sites: np.ndarray
    clients: np.ndarray  # empty text where the client says nothing about the label

    @classmethod
    def of(cls, scorer: Scorer, table: pd.DataFrame, by_client: bool = False) -> "Predictions":
        """From a table like predictions.csv. `by_client` makes each client a stratum."""
        subjects, sites, clients = (
            table[name].to_numpy(dtype=str) if name in table else np.full(len(table), "")
            for name in ("subject", "site", "client")
        )
        distinct = np.where((clients != sites) & by_client, clients, "")
        return cls(*scorer.arrays(table), subjects, sites, distinct)

    @classmethod
    def join(cls, folds: Sequence["Predictions"]) -> "Predictions":
        """Pool folds. A client of the same name has another model, and other people, in each."""
        renamed = (
            fold._replace(clients=np.where(fold.clients == "", "", fold.clients + f"/{number}"))
            for number, fold in enumerate(folds)
        )
        return cls(*map(np.concatenate, zip(*renamed, strict=True)))

    def take(self, rows: np.ndarray) -> "Predictions":
        return Predictions(*(column[rows] for column in self))

    def by_person(self) -> "Predictions":
        """Each person's mean output. One whose label changes has a row for each label."""
        keys = np.column_stack([_codes(self.subjects), self.truth])
        _, first, group = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        means = pd.DataFrame(self.output).groupby(group.ravel()).mean().to_numpy()
        return self.take(first)._replace(output=means.reshape(-1, *self.output.shape[1:]))

    @property
    def strata(self) -> np.ndarray:
        return _codes(self.sites) * len(self.sites) + _codes(self.clients)

    @property
    def strata_name(self) -> str:
        """What the strata are, such as "site". Empty if there is just one."""
        named = {"site": self.sites, "client": self.clients}
        return " and ".join(name for name, values in named.items() if len(set(values)) > 1)


@dataclass(frozen=True, eq=False)
class Estimates:
    """Scores, and how they move over resamples of people. NaN is undefined.

    Two of these on the same people share their resamples, so they subtract pair by pair.
    """

    scores: dict[str, float]
    people: int
    resample: Callable[[], Draws] = dict  # called once, when an interval is first needed

    @cached_property
    def draws(self) -> Draws:
        return self.resample()

    @property
    def overall(self) -> Scores:
        """The scores that are not of one class, with None where undefined."""
        return {n: None if math.isnan(v) else v for n, v in self.scores.items() if "/" not in n}

    @staticmethod
    def mean(parts: Sequence["Estimates"], weights: Sequence[int], people: int) -> "Estimates":
        """The weighted mean of each score, over the parts that define it."""

        def average(name: str, values: Sequence[Any]) -> Any:
            defined = [n for n, part in enumerate(parts) if not math.isnan(part.scores[name])]
            kept = defined or [0]
            return sum(weights[n] * values[n] for n in kept) / sum(weights[n] for n in kept)

        return Estimates(
            {name: average(name, [p.scores[name] for p in parts]) for name in parts[0].scores},
            people,
            lambda: {n: average(n, [p.draws[n] for p in parts]) for n in parts[0].draws},
        )

    def __sub__(self, other: "Estimates") -> "Estimates":
        # The unseen person is right on one side and wrong on the other.
        return Estimates(
            {name: value - other.scores[name] for name, value in self.scores.items()},
            min(self.people, other.people),
            lambda: {name: own - other.draws[name][::-1] for name, own in self.draws.items()},
        )

    def interval(self, name: str) -> list[float] | None:
        """The 95 % interval, if one can be given."""
        value = self.scores[name]
        if math.isnan(value) or name not in self.draws:
            return None
        ends = bootstrap.interval(self.draws[name], self.people)
        return ends and [min(ends[0], value), max(ends[1], value)]

    def p_value(self, name: str, null: float = 0.0) -> float:
        """The two-sided p-value of the hypothesis that the true score is `null`, or NaN."""
        if name not in self.draws:
            return math.nan
        return bootstrap.p_value(self.draws[name], null, self.people)

    def stored(self, suffix: str = "") -> dict[str, dict[str, Any]]:
        """As in result.json: the overall metrics, or those of one class with a suffix like "/0"."""
        names = {n.partition("/")[0]: n for n in self.scores if n.partition("/")[0] + suffix == n}
        values = {short: self.scores[name] for short, name in names.items()}
        return {
            "test": {name: None if math.isnan(value) else value for name, value in values.items()},
            "intervals": {short: self.interval(name) for short, name in names.items()},
        }


@dataclass(frozen=True, eq=False)
class StoredEstimates(Estimates):
    """What a run without predictions, such as a deployed one, has in its result.json."""

    intervals: Mapping[str, list[float] | None] = field(default_factory=dict)
    p: float = math.nan  # against chance

    def interval(self, name: str) -> list[float] | None:
        return self.intervals.get(name)

    def p_value(self, name: str, null: float = 0.0) -> float:
        return self.p


def estimate(
    scorer: Scorer,
    predictions: Predictions,
    kind: str = "main",
    people: np.ndarray | None = None,
    inflation: float = 1.0,
) -> Estimates:
    """Score predictions.

    Args:
        kind: "main", "details" or "within", after the scorer's methods.
        people: The sorted IDs that are resampled, for scores that are to be averaged or
            subtracted. By default, those in `predictions`.
        inflation: See `bootstrap.weights`.
    """
    truth, output = predictions.truth, predictions.output
    own = np.unique(predictions.subjects)
    everybody = own if people is None else people

    def measure(resamples: Resamples) -> Draws:
        if kind == "within":
            return scorer.within(truth, output, predictions.strata, resamples)
        return {"main": scorer.measure, "details": scorer.details}[kind](truth, output, resamples)

    def resample() -> Draws:
        person = everybody.searchsorted(predictions.subjects)
        weights = bootstrap.weights(len(everybody), inflation)
        extra, scans = bootstrap.extra_weight(weights.shape[1]), np.bincount(person)[person]
        step = max(100, _CELLS_AT_ONCE // max(len(person), output[0].size ** 2))
        blocks = (slice(start, start + step) for start in range(0, len(extra), step))
        parts = [measure(Resamples(weights[person, b], extra[b], scans)) for b in blocks]
        return {name: np.concatenate([part[name] for part in parts], axis=1) for name in parts[0]}

    observed = measure(Resamples.observed(len(truth)))
    return Estimates({name: float(v[0, 0]) for name, v in observed.items()}, len(own), resample)


def chance_p(scorer: Scorer, within: Estimates) -> float:
    """The two-sided p-value against chance. It is 1 for a score below chance, or none."""
    name = scorer.tested[0]
    p = within.p_value(name, scorer.chance[name])
    return p if within.scores[name] > scorer.chance[name] and not math.isnan(p) else 1.0


def _codes(names: np.ndarray) -> np.ndarray:
    return np.unique(names, return_inverse=True)[1]
