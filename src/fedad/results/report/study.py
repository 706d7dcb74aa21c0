"""Sorting a folder of runs into studies, one per data set, and those that cannot be shown."""

import os
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from fedad.errors import DataError
from fedad.results.report import factors
from fedad.results.report.group import Group
from fedad.results.report.table import Row, Table
from fedad.results.report.trial import Trial, about_data, settings
from fedad.results.run import Run

_FEATURED = 6
_DISTINCT_COLOURS = 9


class Omitted(NamedTuple):
    run: Run
    status: str
    reason: str


class Study:
    """The configurations that ran on one data set."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self.factors, self.followers = factors.find([group.settings for group in groups])
        self.groups = sorted(
            groups, key=lambda g: [factors.order(g.settings.get(key)) for key in self.factors]
        )
        self.trials = [trial for group in self.groups for trial in group.trials]
        self.facts = self.trials[0].facts
        self.marks = [mark for mark in groups[0].marks if all(mark in g.marks for g in groups)]
        # With two classes the field reports the positive one's F1.
        self.f1 = "f1_positive" if len(self.facts.classes) == 2 else "f1"

    @property
    def source(self) -> str:
        return str(self.groups[0].settings.get("data.name"))

    @property
    def name(self) -> str:
        data = self.trials[0].run.config.get("data", {})
        place = data.get("table") or data.get("root")
        return f"{self.source} ({Path(place).name})" if place else self.source

    @property
    def pooling(self) -> str:
        """The sentences, each after a space, that say how repeats were combined."""
        folds = any(len(group.trials) > len(group.seeds) for group in self.groups)
        seeds = any(len(group.seeds) > 1 for group in self.groups)
        return " Folds' predictions are pooled." * folds + " Seeds' scores are averaged." * seeds

    @cached_property
    def featured(self) -> list[Group]:
        """As many configurations as a figure can tell apart."""
        return self.best(_FEATURED) if len(self.groups) > _DISTINCT_COLOURS else self.groups

    def best(self, most: int) -> list[Group]:
        """The best on validation data, in the tables' order."""
        kept = set(sorted(self.groups, key=lambda group: group.merit, reverse=True)[:most])
        return [group for group in self.groups if group in kept]

    def cells(self, group: Group) -> Row:
        """The leading cells of a configuration's row."""
        return {factors.title(k): factors.shown(k, value) for k, value in self._levels(group)}

    def label(self, group: Group) -> str:
        present = ((key, value) for key, value in self._levels(group) if value != factors.ABSENT)
        return ", ".join(factors.phrase(key, value) for key, value in present)

    def notes(self, *groups: Group) -> str:
        """The caveats of these configurations that do not hold for the whole study."""
        found = (mark for group in groups for mark in group.marks if mark not in self.marks)
        gaps = groups[0].gaps if len(groups) == 1 else []
        return ", ".join([*dict.fromkeys(found), *gaps])

    def table(self, name: str, caption: str, rows: Sequence[Row], *constants: str) -> Table:
        """Each column in `constants` moves to the caption if all its cells are the same."""
        values = {title: {str(row[title]) for row in rows} for title in constants}
        same = {t: found.pop() for t, found in values.items() if len(found) == 1 and len(rows) > 1}
        if stated := [f"{title.lower()} {text}" for title, text in same.items() if text != "None"]:
            caption += f" In every row: {', '.join(stated)}."
        return Table(name, caption, rows, self.marks, list(same))

    def _levels(self, group: Group) -> list[tuple[str, Hashable]]:
        keys = self.factors or ["backbone.name", "setting"]
        return [(key, group.settings.get(key, factors.ABSENT)) for key in keys]


def collect(runs: Iterable[Run]) -> tuple[list[Study], list[Omitted]]:
    """The studies, largest first, and every run that is in none."""
    omitted: list[Omitted] = []
    absent: dict[Hashable, list[str]] = {}
    found: dict[tuple, dict[tuple, Trial]] = {}
    for run in sorted(runs, key=_written, reverse=True):
        try:
            if left_out := _not_a_result(run):
                if left_out.status != "audit" and run.status != "missing":
                    absent.setdefault(_configuration(run), []).append(left_out.status)
                omitted.append(left_out)
                continue
            trial = Trial.read(run)
            repeats = found.setdefault(_configuration(run), {})
        except DataError as error:
            reason = str(error).replace(f"{run.path}{os.sep}", "")
            omitted.append(Omitted(run, "unreadable", reason))
            continue
        kept = repeats.setdefault((trial.seed, trial.fold), trial)
        if kept is not trial:
            reason = f"the same data, settings, seed and fold as the newer {kept.run.path.name}"
            omitted.append(Omitted(run, "duplicate", reason))

    by_data: dict[Hashable, list[Group]] = {}
    for key, repeats in found.items():
        by_data.setdefault(key[0], []).append(Group(list(repeats.values()), absent.get(key, ())))
    studies = sorted(map(Study, by_data.values()), key=lambda s: (-len(s.trials), s.name))
    return studies, sorted(omitted, key=lambda left_out: left_out.run.path)


def _not_a_result(run: Run) -> Omitted | None:
    if run.status == "missing":
        return Omitted(run, "unfinished", "it has no result.json")
    if run.result.get("audit"):
        return Omitted(run, "audit", f"a control run of the {run.result['audit']} audit")
    match run.status:
        case "finished":
            return None
        case "failed":
            return Omitted(run, "failed", str(run.result.get("error", "")))
        case _:
            return Omitted(run, "unfinished", "still running or stopped; its command resumes it")


def _configuration(run: Run) -> tuple[Hashable, Hashable]:
    # A run that does not know its data's hash is never taken to share data with another.
    data = about_data(run).id or str(run.path)
    return (data, str(run.result.get("classes"))), frozenset(settings(run).items())


def _written(run: Run) -> float:
    path = run.path / "result.json"
    return path.stat().st_mtime if path.exists() else 0.0
