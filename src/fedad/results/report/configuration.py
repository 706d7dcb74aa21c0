"""The repeats of one configuration, and what they show together."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence, Set
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from fedad.results.estimates import Estimates, Predictions, StoredEstimates, estimate
from fedad.results.report.runs import FOLDS, UNSEEN_SITE, ScoredRun
from fedad.results.report.table import Spread
from fedad.results.wording import caveats, count, natural


class Configuration:
    """Runs on the same data that differ only in seed, fold or test site.

    Args:
        unfinished: The status of each further repeat that did not finish.
        people: The sorted IDs to resample. By default, everybody whom a run tested.
    """

    def __init__(
        self,
        runs: Sequence[ScoredRun],
        unfinished: Sequence[str] = (),
        people: np.ndarray | None = None,
    ) -> None:
        self.runs = sorted(runs, key=lambda r: (r.seed, r.fold or 0, natural(r.test_site or "")))
        self.unfinished = unfinished
        self.settings, self.scorer = runs[0].settings, runs[0].scorer
        self.caveats = caveats(runs[0].run.result)
        self.tests = frozenset(run.test_id for run in runs) - {None}
        tested = [run.test_people for run in runs]
        self._people = np.unique(np.concatenate(tested)) if people is None else people
        self._on_tests: dict[frozenset, Configuration] = {self.tests: self}

    def on(self, tests: Set[str | None]) -> "Configuration":
        """Only the runs with one of these test sets."""
        kept = self.tests & tests
        if kept not in self._on_tests:
            self._on_tests[kept] = Configuration([r for r in self.runs if r.test_id in kept])
        return self._on_tests[kept]

    def split(self, names: Callable[[ScoredRun], np.ndarray]) -> dict[str, "Configuration"]:
        """The same runs, scored apart for each name. `names` gives one per test scan of a run."""
        parts: dict[str, list[ScoredRun]] = {}
        for run in self.runs:
            if run.predictions:
                own = names(run)
                for name in set(own.tolist()) - {""}:
                    part = replace(run, predictions=run.predictions.take(own == name))
                    parts.setdefault(name, []).append(part)
        ordered = sorted(parts, key=natural)
        return {name: Configuration(parts[name], people=self._people) for name in ordered}

    @cached_property
    def sites(self) -> dict[str, "Configuration"]:
        return self.split(lambda run: run.predictions.sites if run.predictions else np.zeros(0))

    @cached_property
    def repeats(self) -> list[tuple[Predictions, int]]:
        """For each seed, the pooled predictions of its runs, and how many runs those are."""
        found: dict[Hashable, list[Predictions]] = {}
        for run in self.runs:
            if run.predictions:
                found.setdefault(run.repeat, []).append(run.predictions)
        return [(Predictions.join(parts), len(parts)) for parts in found.values()]

    @cached_property
    def main(self) -> Estimates:
        """The scores of all test scans."""
        if self.repeats:
            return self._estimates("main")
        return self._stored([self.scorer.stored(run.run.result) for run in self.runs])

    @cached_property
    def details(self) -> Estimates:
        return self._estimates("details")

    @cached_property
    def within(self) -> Estimates:
        """What the models tell apart among people of the same site and client."""
        if not self.repeats:
            found = [run.run.result.get("within", {}) for run in self.runs]
            blank = dict.fromkeys(self.scorer.tested)
            parts = [(blank | own.get("test", {}), own.get("intervals", {})) for own in found]
            return self._stored(parts, found[0].get("p", np.nan))
        if self.strata_name:
            return self._estimates("within")
        main, tested = self.main, self.scorer.tested
        scores = {name: main.scores[name] for name in tested}
        return Estimates(scores, main.people, lambda: {n: main.draws[n] for n in tested})

    @cached_property
    def per_person(self) -> Estimates:
        """The scores of each person's mean prediction."""
        return self._estimates("main", Predictions.by_person)

    @cached_property
    def strata_name(self) -> str:
        """What `within` holds fixed, such as "site". Empty if there is nothing."""
        stored = self.runs[0].run.result.get("within", {}).get("by", "")
        return max((own.strata_name for own, _ in self.repeats), key=len, default=stored)

    @cached_property
    def inflation(self) -> float:
        """How much the variance of a score grows because one run's test people train another.

        If A's label shapes B's prediction and B's shapes A's, a chance likeness of the two counts
        twice. This is 1 plus the share of pairs for which that holds: 2 in cross-validation.
        """
        tested = np.array([np.isin(self._people, run.test_people) for run in self.runs], float)
        everybody = max(self.runs[0].facts.data.people or 0, len(self._people))
        both, sizes = tested @ tested.T, tested.sum(axis=1, keepdims=True)
        mutual = ((sizes - both) * (sizes.T - both)).sum()
        return 1 + round(mutual / max((both * (everybody - sizes - sizes.T + both)).sum(), 1), 1)

    def baseline(self, kind: str, name: str) -> float:
        """A metric of the "constant", "site" or "client" baseline, averaged over the runs."""
        values = [run.baselines.get(kind, {}).get(name) for run in self.runs]
        defined = [value for value in values if value is not None]
        return float(np.mean(defined)) if defined else np.nan

    def spread(self, name: str) -> Spread:
        """The mean and sample standard deviation of the runs' own scores."""
        values = np.array([scores.get(name) for scores in self.each_run], dtype=float)
        return Spread(float(values.mean()), float(values.std(ddof=1)) if len(values) > 1 else None)

    def validation(self, name: str) -> float:
        return float(np.mean([run.run.validation_score(name) for run in self.runs]))

    @cached_property
    def clients(self) -> int:
        first = self.runs[0]
        if (cohort := first.run.cohort) is not None:
            return cohort.loc[cohort["role"] == "train", "client"].nunique()
        return first.run.config["clients"] if not first.facts.clients else len(first.facts.clients)

    @property
    def gaps(self) -> list[str]:
        """Which repeats are missing."""
        found = [f"{n} {status}" for status, n in sorted(Counter(self.unfinished).items())]
        if self.settings["evaluation"] == FOLDS:
            folds = int(str(self.settings["folds"])) * len({run.seed for run in self.runs})
            if len(self.runs) < folds:
                found.append(f"{len(self.runs)} of {count(folds, 'fold')}")
        if (
            self.settings["evaluation"] == UNSEEN_SITE
            and (rows := self.runs[0].run.cohort) is not None
        ):
            sites = len(set(rows["site"].tolist()) - {""}) * len({run.repeat for run in self.runs})
            if len(self.runs) < sites:
                found.append(f"{len(self.runs)} of {count(sites, 'site')}")
        return found

    @cached_property
    def cross_site(self) -> pd.DataFrame | None:
        """Each client's own model on each client's test scans, averaged over the runs."""
        tables = [run.cross_site for run in self.runs if run.cross_site is not None]
        return pd.concat(tables).groupby(level=[0, 1]).mean() if tables else None

    @cached_property
    def each_run(self) -> list[dict[str, float | None]]:
        """Each run's own scores."""
        return [
            estimate(self.scorer, run.predictions).overall if run.predictions else run.facts.test
            for run in self.runs
        ]

    def _stored(self, runs: Sequence[tuple[dict, dict]], p: float = np.nan) -> Estimates:
        """The mean of the runs' stored scores. Their intervals and p-values cannot be combined."""
        means = {
            name: float(np.array([scores.get(name) for scores, _ in runs], dtype=float).mean())
            for name in runs[0][0]
        }
        if len(runs) > 1:
            return StoredEstimates(means, 0)
        return StoredEstimates(means, self.runs[0].facts.people or 0, intervals=runs[0][1], p=p)

    def _estimates(
        self, kind: str, prepare: Callable[[Predictions], Predictions] = lambda own: own
    ) -> Estimates:
        # One list of people for all seeds: whoever is tested twice is still resampled as one.
        parts = [
            estimate(self.scorer, prepare(own), kind, self._people, self.inflation)
            for own, _ in self.repeats
        ]
        people = len(np.unique(np.concatenate([own.subjects for own, _ in self.repeats])))
        return Estimates.mean(parts, [runs for _, runs in self.repeats], people)


def paired(members: Sequence[Configuration], tests: Set[str | None]) -> list[Configuration]:
    """The configurations on these test sets, and on the people whom all of them tested there."""
    kept = [one.on(tests) for one in members]
    runs = [run for one in kept for run in one.runs]
    common: dict[str | None, np.ndarray] = {}
    for run in runs:
        known = common.setdefault(run.test_id, run.test_people)
        if not np.array_equal(known, run.test_people):
            common[run.test_id] = np.intersect1d(known, run.test_people)
    if all(len(run.test_people) == len(common[run.test_id]) for run in runs):
        return kept

    def narrowed(run: ScoredRun) -> ScoredRun:
        people, own = common[run.test_id], run.predictions
        assert own is not None  # a run without predictions has no test set to share
        return replace(run, test_people=people, predictions=own.take(np.isin(own.subjects, people)))

    return [Configuration([narrowed(run) for run in one.runs]) for one in kept]
