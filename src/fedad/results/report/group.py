"""The repeats of one configuration, and what they show together."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
import pandas as pd

from fedad.results import metrics
from fedad.results.report.table import Estimate, Spread
from fedad.results.report.trial import Scored, Trial
from fedad.results.wording import count, marks, natural

_resample = lru_cache(maxsize=16)(metrics.resample)


@dataclass(frozen=True)
class Evidence:
    """Scores, and how they move over resamples of people. NaN is undefined.

    Two of these on the same people share their resamples, so they subtract pair by pair.
    """

    scores: dict[str, float]
    draws: metrics.Draws
    credit: np.ndarray  # each person's part of the balanced accuracy

    @staticmethod
    def mean(parts: Sequence["Evidence"], weights: Sequence[int] | None = None) -> "Evidence":
        def average(values: list) -> np.ndarray:
            return np.average(values, axis=0, weights=weights)

        return Evidence(
            {name: float(average([p.scores[name] for p in parts])) for name in parts[0].scores},
            {name: average([part.draws[name] for part in parts]) for name in parts[0].draws},
            average([part.credit for part in parts]),
        )

    def __sub__(self, other: "Evidence") -> "Evidence":
        return Evidence(
            {name: value - other.scores[name] for name, value in self.scores.items()},
            {name: values - other.draws[name] for name, values in self.draws.items()},
            self.credit - other.credit,
        )

    def estimate(self, name: str, form: str = ".3f") -> Estimate:
        interval = metrics.interval(self.draws[name], len(self.credit)) if self.draws else None
        return Estimate(self.scores[name], interval, form)


class Group:
    """Runs on the same data that differ only in seed or fold."""

    def __init__(self, trials: Sequence[Trial], absent: Sequence[str] = ()) -> None:
        """`absent` has the status of each further repeat that did not finish."""
        self.trials = sorted(trials, key=lambda trial: (trial.seed, trial.fold or 0))
        self.absent = absent
        self.settings = trials[0].settings
        self.seeds = {trial.seed for trial in trials}
        self.marks = marks(trials[0].run.result)
        self.tests = frozenset(t.facts.data.test_id for t in trials if t.scored) - {None}
        self._subsets: dict[frozenset, Group] = {self.tests: self}

    def on(self, tests: Set[str | None]) -> "Group":
        """Only the runs with one of these test sets."""
        kept = self.tests & tests
        if kept not in self._subsets:
            self._subsets[kept] = Group([t for t in self.trials if t.facts.data.test_id in kept])
        return self._subsets[kept]

    @cached_property
    def sites(self) -> dict[str, "Group"]:
        """The same runs, scored on each site's test scans alone."""
        found: dict[str, list[Trial]] = {}
        for trial in self.trials:
            if scored := trial.scored:
                for site in set(scored.sites.tolist()) - {""}:
                    own = scored.take(scored.sites == site)
                    found.setdefault(site, []).append(replace(trial, scored=own))
        return {site: Group(found[site]) for site in sorted(found, key=natural)}

    @cached_property
    def repeats(self) -> list[tuple[Scored, int]]:
        """For each seed, the pooled predictions of its folds, and how many folds there are."""
        seeds: dict[int, list[Scored]] = {}
        for trial in self.trials:
            if trial.scored:
                seeds.setdefault(trial.seed, []).append(trial.scored)
        return [(Scored.join(folds), len(folds)) for folds in seeds.values()]

    @cached_property
    def evidence(self) -> Evidence:
        if not self.repeats:
            means = {name: self.spread(name).mean for name in self._each_run}
            return Evidence(means, {}, np.zeros(0))
        # One list of people for all seeds: whoever is tested twice is still resampled as one.
        people = np.unique(np.concatenate([scored.subjects for scored, _ in self.repeats]))
        parts = [_evidence(scored, people) for scored, _ in self.repeats]
        return Evidence.mean(parts, [folds for _, folds in self.repeats])

    @property
    def people(self) -> int | None:
        return len(self.evidence.credit) or None

    def spread(self, name: str) -> Spread:
        """The mean and sample standard deviation of the runs' own scores."""
        values = self._each_run[name]
        return Spread(float(values.mean()), float(values.std(ddof=1)) if len(values) > 1 else None)

    def validation(self, name: str = "balanced_accuracy") -> float:
        return float(np.mean([trial.validation(name) for trial in self.trials]))

    @property
    def merit(self) -> tuple[float, ...]:
        """What configurations are ranked by: validation data, never test data."""
        # An isolated run validates each client apart, which is not the same measure.
        pooled = self.settings.get("setting") != "isolated"
        ranks = np.nan_to_num([pooled, self.validation(), -self.validation("loss")], nan=-np.inf)
        return tuple(ranks.tolist())

    @property
    def clients(self) -> int:
        first = self.trials[0]
        return len(first.facts.clients if first.shares is None else first.shares)

    @property
    def gaps(self) -> list[str]:
        """Which repeats are missing."""
        found = [f"{self.absent.count(status)} {status}" for status in sorted(set(self.absent))]
        folds = 5 * len(self.seeds)
        if self.trials[0].fold is not None and len(self.trials) < folds:
            found.append(f"{len(self.trials)} of {count(folds, 'fold')}")
        return found

    @cached_property
    def cross_site(self) -> pd.DataFrame | None:
        """Each client's own model on each client's test scans, averaged over the runs."""
        tables = [trial.cross_site for trial in self.trials if trial.cross_site is not None]
        return pd.concat(tables).groupby(level=[0, 1]).mean() if tables else None

    @cached_property
    def _each_run(self) -> dict[str, np.ndarray]:
        runs = [metrics.scores(*t.scored[:2]) if t.scored else t.facts.test for t in self.trials]
        return {name: np.array([run[name] for run in runs], dtype=float) for name in runs[0]}


def _evidence(scored: Scored, people: np.ndarray) -> Evidence:
    labels, probabilities = scored.labels, scored.probabilities
    person = people.searchsorted(scored.subjects)
    scores = metrics.scores(labels, probabilities)
    right = probabilities.argmax(axis=1) == labels
    worth = 1 / (np.bincount(labels)[labels] * probabilities.shape[1])
    return Evidence(
        {name: np.nan if value is None else value for name, value in scores.items()},
        metrics.bootstrap(labels, probabilities, person, _resample(len(people))),
        np.bincount(person, weights=right * worth, minlength=len(people)),
    )
