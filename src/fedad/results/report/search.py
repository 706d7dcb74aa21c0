"""Ranking the configurations of a search by validation scores. No test score is read here."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedad.errors import ConfigError
from fedad.results.report import factors
from fedad.results.report.runs import HASHED, Settings, people_id, reading, settings
from fedad.results.report.table import Number, ReportTable, Row
from fedad.results.run import Run
from fedad.results.scorers import scorer_for
from fedad.results.wording import caveats, number


@dataclass(frozen=True, eq=False)
class Candidate:
    """The runs of one configuration, by seed, fold and test site."""

    settings: Settings
    repeats: dict[Hashable, Run]

    @property
    def runs(self) -> list[Run]:
        return list(self.repeats.values())

    def validation(self, name: str) -> float:
        return float(np.mean([run.validation_score(name) for run in self.runs]))


class Search:
    """Configurations that ran on the same people, ranked by `select` or by their own measure."""

    def __init__(self, candidates: list[Candidate], select: str | None = None) -> None:
        first = candidates[0].runs[0]
        own = {str(one.settings["select"]) for one in candidates}
        self.select = select or (own.pop() if len(own) == 1 else "loss")
        self.scorer, self.caveats = scorer_for(first.result), caveats(first.result)
        self.source = str(candidates[0].settings["data.name"])
        if all(np.isnan(one.validation(self.select)) for one in candidates):
            raise ConfigError(f"These runs have no validation measure {self.select!r}.")
        splits = [frozenset(one.repeats) for one in candidates]
        # Scores on other validation people are not comparable, so they rank last.
        self._splits = max(splits, key=lambda own: (len(own), splits.count(own)))
        self.ranked = sorted(candidates, key=self._rank, reverse=True)

    @property
    def measure(self) -> str:
        return f"validation {self.scorer.noun(self.select)}"

    @property
    def finding(self) -> str:
        best = self.ranked[0]
        end = "lowest" if self.select in self.scorer.lower_is_better else "highest"
        if len(self.ranked) == 1:
            return f"The {self.measure} is {number(best.validation(self.select))}."
        label = ", ".join(f"{k.removesuffix('.name')}={v}" for k, v in self._levels(best).items())
        return (
            f"The {end} {self.measure} is {number(best.validation(self.select))}, with "
            f"{label}. As the best of those tried, it is optimistic."
        )

    @property
    def overlap(self) -> str:
        return chosen_by_test_people(self.ranked[0].runs) if len(self.ranked) > 1 else ""

    def table(self) -> ReportTable:
        rows: list[Row] = []
        for place, one in enumerate(self.ranked, start=1):
            notes = {
                "tested": all(run.tested for run in one.runs),
                "not on the same splits": frozenset(one.repeats) != self._splits,
            }
            rows.append(
                {
                    "Rank": place,
                    **{factors.title(k): factors.shown(k, v) for k, v in self._levels(one).items()},
                    f"Validation {self.scorer.noun(self.select)}": Number(
                        one.validation(self.select)
                    ),
                    "Runs": len(one.runs),
                    "First run": one.runs[0].path.name,
                    "Notes": ", ".join(note for note, applies in notes.items() if applies),
                }
            )
        caption = f"The search's configurations, by {self.measure}, averaged over their runs."
        return ReportTable("ranking", caption, rows, self.caveats)

    @cached_property
    def _varied(self) -> dict[str, list[Hashable]]:
        """Each setting that differs, with its values. Those of a backbone's preset are left out."""
        every = [one.settings for one in self.ranked]
        values = {key: [own.get(key) for own in every] for own in every for key in own}
        independent, linked = factors.find(every)
        # Among a few trials, one setting can seem to decide another by chance.
        drawn = [key for key, leader in linked.items() if not _is_preset_of(key, leader)]
        return {key: values[key] for key in dict.fromkeys([*independent, *drawn])}

    def _levels(self, one: Candidate) -> Settings:
        return {
            key: f"no. {values.index(one.settings[key]) + 1}"
            if key in HASHED
            else one.settings[key]
            for key, values in self._varied.items()
            if key in one.settings
        }

    def _rank(self, one: Candidate) -> tuple[float, ...]:
        sign = -1 if self.select in self.scorer.lower_is_better else 1
        comparable = [frozenset(one.repeats) == self._splits, one.settings["setting"] != "isolated"]
        comparable.append(one.settings["lost sites"] == "none")
        measures = [sign * one.validation(self.select), -one.validation("loss")]
        return tuple(np.nan_to_num([*comparable, *measures], nan=-np.inf).tolist())


def chosen_by_test_people(runs: Iterable[Run]) -> str:
    """A warning if people who chose a configuration in one of its `runs` are tested in another."""
    with reading("cohort.csv"):
        cohorts = [run.cohort for run in runs if run.cohort is not None]
        validated, tested = (
            {person for rows in cohorts for person in rows["subject"][rows["role"] == role]}
            for role in ("val", "test")
        )
    if not (both := validated & tested):
        return ""
    return (
        f"{len(both):,} of the {len(tested):,} test people helped to choose it in another "
        "seed, fold or test site, so its test score is optimistic. To avoid that, fix the "
        "test set with data.columns.role or roles_from, or evaluate on another cohort."
    )


def _is_preset_of(key: str, leader: str) -> bool:
    """Whether choosing `leader`, such as backbone.name, brings `key` with it."""
    return key in HASHED or (leader == "backbone.name" and key.startswith("backbone."))


def searches(runs: Iterable[Run], select: str | None = None) -> list[Search]:
    """One for each cohort among finished runs."""
    cohorts: dict[Hashable, dict[frozenset, Candidate]] = {}
    for run in runs:
        own = settings(run)
        with reading("cohort.csv"):
            people = own["inputs"] if own["deployed"] else people_id(run.cohort)
        found = cohorts.setdefault((people, own["task"]), {})
        repeat = tuple(run.config.get(key) for key in ("seed", "fold", "test_site"))
        found.setdefault(frozenset(own.items()), Candidate(own, {})).repeats[repeat] = run
    return [Search(list(found.values()), select) for found in cohorts.values()]
