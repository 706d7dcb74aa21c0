"""Sorting a folder of runs into studies, one per cohort, and the runs that cannot be shown."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedad.errors import ConfigError
from fedad.results.report import factors
from fedad.results.report.configuration import Configuration
from fedad.results.report.runs import (
    HASHED,
    OWN_CODE,
    UNSEEN_SITE,
    ScoredRun,
    UnreadableError,
    people_id,
    reading,
    settings,
)
from fedad.results.report.table import ReportTable, Row
from fedad.results.run import Run
from fedad.results.scoring import PLACES
from fedad.results.wording import series

_FEATURED = 6
_DISTINCT_COLOURS = 9
_SAME_TEST_SET = 0.8  # the share of two test sets' people who are in both
# An error's own text can name people or files, so a report gives only these.
_FAILURES = {
    "not finite": "the loss or the predictions were not finite",
    "out of memory": "it ran out of memory",
    "No space left": "the disk was full",
}


class Omitted(NamedTuple):
    run: Run
    status: str
    reason: str


class Study:
    """The configurations that ran on the same people.

    Args:
        select: The validation measure that ranks them. By default, the one that chose their rounds.
        studies: How many studies the report has. They share its 5 % of false claims.
    """

    def __init__(
        self, configurations: Sequence[Configuration], select: str | None = None, studies: int = 1
    ) -> None:
        _name_hashes(configurations)
        self.factors, self.linked = factors.find([one.settings for one in configurations])
        self.configurations = sorted(
            configurations, key=lambda c: [factors.order(c.settings.get(k)) for k in self.factors]
        )
        self.runs = [run for one in self.configurations for run in one.runs]
        self.facts, self.scorer, self.studies = self.runs[0].facts, self.runs[0].scorer, studies
        first = configurations[0].caveats
        self.caveats = [c for c in first if all(c in one.caveats for one in configurations)]
        own = {str(one.settings["select"]) for one in configurations}
        self.select = select or (own.pop() if len(own) == 1 else "loss")
        if select and all(np.isnan(one.validation(select)) for one in configurations):
            stored = [
                self.facts.validation,
                *(o.validation for o in (self.facts.loops or {}).values()),
            ]
            known = dict.fromkeys(n for s in stored if s for n in s if s[n] is not None)
            raise ConfigError(
                f"These runs have no validation measure {select!r}. Use one of: {', '.join(known)}."
            )

    @property
    def source(self) -> str:
        return str(self.configurations[0].settings.get("data.name"))

    @property
    def name(self) -> str:
        files = dict.fromkeys(filter(None, (_typed(run, "inputs") for run in self.runs)))
        return f"{self.source} ({', '.join(files)})" if files else self.source

    @property
    def criterion(self) -> str:
        """What ranks the configurations, as in "lowest validation loss"."""
        end = "lowest" if self.select in self.scorer.lower_is_better else "highest"
        return f"{end} validation {self.scorer.noun(self.select)}"

    @property
    def pooling(self) -> str:
        """The sentences, each after a space, that say how repeats were combined."""
        sentences = {
            " Each seed's test predictions are pooled.": any(
                runs > 1 for one in self.configurations for _, runs in one.repeats
            ),
            " Seeds' scores are averaged.": any(
                len({run.seed for run in one.runs}) > 1 for one in self.configurations
            ),
        }
        return "".join(sentence for sentence, applies in sentences.items() if applies)

    @cached_property
    def strata_name(self) -> str:
        """What verdicts hold fixed in any configuration, such as "site". Empty if nothing."""
        names = [one.strata_name for one in self.configurations]
        return " and ".join(kind for kind in PLACES if any(kind in name for name in names))

    def rank(self, one: Configuration) -> tuple[float, ...]:
        """What configurations are ranked by: validation data, never test data."""
        sign = -1 if self.select in self.scorer.lower_is_better else 1
        # An isolated run validates each client apart, which is not the same measure.
        comparable = ["lost a site" not in one.caveats, one.settings["setting"] != "isolated"]
        measures = np.round([sign * one.validation(self.select), -one.validation("loss")], 6)
        return tuple(np.nan_to_num([*comparable, *measures], nan=-np.inf).tolist())

    def choose(self, candidates: Sequence[Configuration] = ()) -> Configuration:
        """The first by `rank`, among those that ran on the fullest common set of splits."""
        alike: dict[frozenset, list[Configuration]] = {}
        every = candidates or self.configurations
        # Tests at unseen sites have a finding of their own.
        for one in [one for one in every if one.settings["evaluation"] != UNSEEN_SITE] or every:
            alike.setdefault(one.tests, []).append(one)
        fullest = max(alike, key=lambda tests: (len(tests) * len(alike[tests]), len(alike[tests])))
        return max(alike[fullest], key=self.rank)

    @cached_property
    def featured(self) -> list[Configuration]:
        """As many configurations as a figure can tell apart."""
        many = len(self.configurations) > _DISTINCT_COLOURS
        return self.top(_FEATURED) if many else self.configurations

    def top(self, most: int) -> list[Configuration]:
        """The chosen configuration and the next by `rank`, in the tables' order."""
        ranked = [self.choose(), *sorted(self.configurations, key=self.rank, reverse=True)]
        kept = list(dict.fromkeys(ranked))[:most]
        return [one for one in self.configurations if one in kept]

    def label(self, one: Configuration) -> str:
        present = ((key, value) for key, value in self._levels(one) if value != factors.ABSENT)
        return ", ".join(factors.phrase(key, value) for key, value in present)

    def which(self, members: Sequence[Configuration]) -> str:
        """Name exactly these configurations, by as few factors as it takes."""
        others = [one for one in self.configurations if one not in members]
        options = (keys for size in (1, 2) for keys in combinations(self.factors, size))
        for keys in (*options, self.factors):
            names = dict.fromkeys(factors.clause(one.settings, keys) for one in members)
            if all(names) and not any(
                factors.clause(one.settings, keys) in names for one in others
            ):
                break
        return series(list(names))

    def cells(self, one: Configuration) -> Row:
        """The leading cells of a configuration's row."""
        return {factors.title(k): factors.shown(k, value) for k, value in self._levels(one)}

    def row(self, one: Configuration, cells: Row) -> Row:
        """A configuration's row: what it is, these cells, and its caveats."""
        return self.cells(one) | cells | {"Notes": self.notes(one)}

    def notes(self, *configurations: Configuration) -> str:
        """The caveats of these configurations that do not hold for the whole study."""
        found = (c for one in configurations for c in one.caveats if c not in self.caveats)
        gaps = configurations[0].gaps if len(configurations) == 1 else []
        return ", ".join([*dict.fromkeys(found), *gaps])

    def described(self, one: Configuration) -> str:
        return "; ".join(filter(None, [self.label(one), self.notes(one)]))

    def table(self, name: str, caption: str, rows: Sequence[Row], *constants: str) -> ReportTable:
        """Each column in `constants` moves to the caption if all its cells are the same."""
        values = {title: {str(row.get(title)) for row in rows} for title in constants}
        same = {t: found.pop() for t, found in values.items() if len(found) == 1 and len(rows) > 1}
        if stated := [f"{title.lower()} {text}" for title, text in same.items() if text != "None"]:
            caption += f" In every row: {', '.join(stated)}."
        return ReportTable(name, caption, rows, self.caveats, list(same))

    def _levels(self, one: Configuration) -> list[tuple[str, Hashable]]:
        keys = self.factors or ["backbone.name", "setting"]
        shown = dict(one.settings)
        if shown["setting"] != "federated" and shown["agg.name"] == "fedavg" and "setting" in keys:
            del shown["agg.name"]  # nothing is averaged
        return [(key, shown.get(key, factors.ABSENT)) for key in keys]


def collect(runs: Iterable[Run], select: str | None = None) -> tuple[list[Study], list[Omitted]]:
    """The studies, largest first, and every run that is in none."""
    omitted: list[Omitted] = []
    unfinished: dict[frozenset, list[str]] = {}
    test_sets: dict[Hashable, dict[str | None, set[str]]] = {}
    sites: dict[Hashable, dict[str, str]] = {}
    found: dict[tuple[Hashable, frozenset], dict[Hashable, ScoredRun]] = {}
    for run in sorted(runs, key=_written, reverse=True):
        try:
            if left_out := _not_a_result(run):
                if left_out.status != "audit" and run.status != "missing":
                    own = frozenset(settings(run).items())
                    unfinished.setdefault(own, []).append(left_out.status)
                omitted.append(left_out)
                continue
            scored = ScoredRun.read(run)
        except UnreadableError as error:
            omitted.append(Omitted(run, "unreadable", str(error)))
            continue
        cohort, rows = _cohort(scored), None if scored.facts.deployed else run.cohort
        if cohort not in sites and rows is not None and (rows["site"] != "").any():
            sites[cohort] = dict(zip(rows["subject"].tolist(), rows["site"].tolist(), strict=True))
        scored = _with_test_id(scored, test_sets.setdefault(cohort, {}))
        repeats = found.setdefault((cohort, frozenset(scored.settings.items())), {})
        kept = repeats.setdefault(
            (scored.seed, scored.fold, scored.test_site, scored.test_id), scored
        )
        if kept is not scored:
            reason = f"the same data, settings and test people as the newer {kept.run.path.name}"
            omitted.append(Omitted(run, "duplicate", reason))

    cohorts: dict[Hashable, list[Configuration]] = {}
    for (cohort, own), repeats in reversed(found.items()):
        members = [_with_sites(run, sites.get(cohort, {})) for run in repeats.values()]
        one = Configuration(members, unfinished.get(own, ()))
        cohorts.setdefault(cohort, []).append(one)
    studies = [Study(own, select, len(cohorts)) for own in cohorts.values()]
    studies.sort(key=lambda study: (-len(study.runs), study.name))
    return studies, sorted(omitted, key=lambda left_out: left_out.run.path)


def _not_a_result(run: Run) -> Omitted | None:
    with reading("result.json"):
        if run.status == "missing":
            return Omitted(run, "unfinished", "it has no result.json")
    if run.result.get("audit"):
        return Omitted(run, "audit", f"a control run of the {run.result['audit']} audit")
    if run.status == "failed":
        known = (text for sign, text in _FAILURES.items() if sign in str(run.result.get("error")))
        return Omitted(run, "failed", next(known, "its result.json has the error"))
    if run.status != "finished":
        return Omitted(run, "unfinished", "still running or stopped; its command resumes it")
    return None


def _with_test_id(run: ScoredRun, known: dict[str | None, set[str]]) -> ScoredRun:
    """Test sets that differ in a few people, as when two share an image, count as one."""
    people = set(run.test_people.tolist())
    if people and run.test_id not in known:
        for test_id, others in known.items():
            if len(people & others) >= _SAME_TEST_SET * len(people | others):
                return replace(run, test_id=test_id)
        known[run.test_id] = people
    return run


def _with_sites(run: ScoredRun, site_of: Mapping[str, str]) -> ScoredRun:
    """A run that was not told people's sites can still read them from its inputs."""
    if not run.predictions or not site_of or (run.predictions.sites != "").any():
        return run
    sites = np.array([site_of.get(person, "") for person in run.predictions.subjects.tolist()])
    return replace(run, predictions=run.predictions._replace(sites=sites))


def _cohort(scored: ScoredRun) -> Hashable:
    """The same for runs that predict the same thing for the same people."""
    rows = None if scored.facts.deployed else scored.run.cohort
    people = scored.facts.data.id or str(scored.run.path) if rows is None else people_id(rows)
    return (
        people,
        type(scored.scorer),
        scored.facts.classes,
        bool(scored.run.result.get("synthetic")),
    )


def _typed(run: ScoredRun, key: str) -> str:
    """The name under which the user gave the file that a setting holds a hash of."""
    config, typed = run.run.config, run.run.result.get("typed", {})
    if key == "data.where":  # a condition can name a person
        return "filter"
    if key == OWN_CODE:
        return "version"
    if key == "code":
        return f"fedad {run.facts.versions.get('fedad', '')}"
    if key == "backbone.weights":
        path = Path(typed.get(key) or config["backbone"]["weights"])
        return f"{path.parent.name}/{path.name}" if path.stem == "model" else path.name
    paths = (typed.get(f"data.{name}") or config["data"].get(name) for name in ("table", "root"))
    return Path(next(filter(None, paths), "")).name


def _name_hashes(configurations: Sequence[Configuration]) -> None:
    """Replace each hash among the settings with the typed name. Namesakes get a number."""
    for key in HASHED:
        names: dict[Hashable, str] = {}
        for one in configurations:
            if (content := one.settings.get(key)) and content not in names:
                typed = _typed(one.runs[0], key) or "data"
                options = (f"{typed} ({n})" for n in range(2, len(configurations) + 2))
                names[content] = next(n for n in (typed, *options) if n not in names.values())
        for run in (run for one in configurations for run in one.runs):
            if run.settings.get(key) in names:
                run.settings[key] = names[run.settings[key]]


def _written(run: Run) -> float:
    path = run.path / "result.json"
    return path.stat().st_mtime if path.exists() else 0.0
