"""The tables that every task has."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fedad.results.estimates import Estimates
from fedad.results.report import factors
from fedad.results.report.compare import METHOD, Comparison
from fedad.results.report.configuration import Configuration
from fedad.results.report.effects import BACKBONE, Choice, Level
from fedad.results.report.runs import TRAFFIC
from fedad.results.report.study import Omitted, Study
from fedad.results.report.table import Estimate, Number, ReportTable, Row
from fedad.results.wording import natural

INTERVALS = "Brackets hold 95 % intervals."
MOST_SITES = 30


def scores(study: Study, estimates: Estimates, names: Sequence[str] = ()) -> Row:
    """Cells for these metrics, or for the main ones."""
    return {study.scorer.title(n): Estimate.of(estimates, n) for n in names or study.scorer.main}


def baseline_titles(study: Study) -> dict[str, str]:
    return {"constant": study.scorer.baseline_title, "site": "Site-only", "client": "Client-only"}


def extent(study: Study, one: Configuration) -> Row:
    """What a result has to beat, and what it rests on."""
    name, row = study.scorer.main[0], Row()
    for kind, title in baseline_titles(study).items():
        value = one.baseline(kind, name)
        row[f"{title} {study.scorer.noun(name)}"] = None if np.isnan(value) else Number(value)
    return row | {"Test people": one.main.people or None, "Runs": len(one.runs)}


def results(study: Study) -> ReportTable:
    scorer, rows = study.scorer, []
    within = f"{scorer.title(scorer.tested[0])} within {study.strata_name}"
    for one in study.configurations:
        cells = scores(study, one.main)
        cells[within] = Estimate.of(one.within, scorer.tested[0]) if one.strata_name else None
        row = study.row(one, cells | extent(study, one))
        notes = [study.notes(one), *scorer.warnings(one.main.scores)]
        rows.append(row | {"Notes": ", ".join(filter(None, notes))})
    caption = f"Test results.{study.pooling} {INTERVALS}"
    if any(row[within] for row in rows):
        caption += f" {within} compares only people of the same {study.strata_name}."
    return study.table("results", caption, rows, *extent(study, study.configurations[0]))


def baselines(study: Study) -> ReportTable:
    rows: list[Row] = []
    for kind, title in baseline_titles(study).items():
        alike: dict[str, tuple[Row, list[Configuration]]] = {}
        for one in (one for one in study.configurations if kind in one.runs[0].baselines):
            cells: Row = {
                study.scorer.title(n): Number(one.baseline(kind, n)) for n in study.scorer.main
            }
            alike.setdefault(repr(cells), (cells, []))[1].append(one)
        for cells, members in alike.values():
            which = study.which(members) if len(members) < len(study.configurations) else None
            rows.append(
                {"Baseline": title, "For": which} | cells | {"Notes": study.notes(*members)}
            )
    caption = (
        "What can be scored without looking at a scan or a value: one answer for everybody, or "
        "one for each site or client, learnt from the training people. Averaged over the runs."
    )
    return study.table("baselines", caption, rows)


def people(study: Study) -> ReportTable:
    repeated = any((r.facts.scans or 0) > len(r.test_people) > 0 for r in study.runs)
    rows = [
        study.row(one, scores(study, one.per_person))
        for one in study.featured
        if repeated and one.repeats
    ]
    caption = "Test results with each person counted once, by the mean of their scans' predictions."
    return study.table("people", f"{caption} {INTERVALS}", rows)


def spread(study: Study) -> ReportTable:
    stored = study.configurations[0].each_run[0]
    names = sorted(stored, key=lambda name: name not in study.scorer.main)
    rows = [
        study.row(
            one, {"Runs": len(one.runs)} | {study.scorer.title(n): one.spread(n) for n in names}
        )
        for one in study.configurations
    ]
    caption = "Test metrics as the mean ± standard deviation over the runs."
    return study.table("spread", caption, rows, "Runs")


def comparisons(
    study: Study, pairs: Sequence[tuple[Configuration, Configuration, Comparison]]
) -> ReportTable:
    references = list(dict.fromkeys(best for _, best, _ in pairs))
    alone = len(references) == 1
    rows = [
        study.row(
            one,
            {"Against": None if alone else study.label(best)}
            | {"Test people": comparison.difference().people}
            | comparison.cells(study),
        )
        for one, best, comparison in pairs
    ]
    named = f" ({study.described(references[0])})" if alone else ""
    caption = f"Each configuration minus the one with the {study.criterion}{named}. {METHOD}"
    return study.table("comparisons", caption, rows, "Test people")


def effect(study: Study, levels: Sequence[Level]) -> ReportTable:
    factor = levels[0].factor
    names = study.scorer.brief
    rows: list[Row] = []
    for level in levels:
        row: Row = {"Backbone": factors.shown(BACKBONE, level.backbone)} if level.backbone else {}
        row[factors.title(factor)] = factors.shown(factor, level.value)
        row["Runs"] = sum(len(one.runs) for one in level.side.members)
        row |= scores(study, level.side.estimates("main"), names)
        row |= (
            level.comparison.cells(study, overall=False)
            if level.comparison
            else {"Verdict": "reference"}
        )
        rows.append(row | {"Notes": study.notes(*level.side.members)})
    caption = (
        f"The effect of {factors.noun(factor)}, averaged over the other settings that every value "
        "was run with, and tested like the comparisons."
    )
    name = "".join(char if char.isalnum() else "-" for char in factor.removesuffix(".name"))
    return study.table(f"by-{name}", caption, rows, "Runs")


def best_choices(study: Study, choices: Sequence[Choice]) -> ReportTable:
    rows: list[Row] = [
        {"Scenario": choice.scenario, "Choice": study.label(choice.configuration)}
        | _validation(study, choice.configuration.validation(study.select))
        | scores(study, choice.configuration.main, study.scorer.tested[::-1])
        | {"Clearly beats": choice.beaten, "Notes": study.notes(choice.configuration)}
        for choice in choices
    ]
    caption = (
        f"For each scenario, the federated configuration with the {study.criterion}, its test "
        "scores, and how many of the scenario's others it beats on test data."
    )
    return study.table("best-choices", caption, rows)


def traffic(study: Study) -> ReportTable:
    titles = ("MB a round", "Of which weights", "Activations up", "Gradients down")
    rows = []
    for one in study.configurations:
        if histories := [history for run in one.runs for history in run.histories]:
            megabytes = pd.concat(histories)[TRAFFIC].fillna(0) / 1e6
            if one.settings["setting"] == "federated" and megabytes["bytes_sent"].any():
                cells: Row = {"Rounds": Number(len(megabytes) / len(one.runs), ".1f")}
                cells["MB in all"] = Number(megabytes["bytes_sent"].sum() / len(one.runs), ",.3f")
                for title, mean in zip(titles, megabytes.mean(), strict=True):
                    cells[title] = Number(mean, ",.3f") if mean else None
                rows.append(study.row(one, cells))
    caption = (
        "Megabytes between all clients and the server, in both directions, for an average run."
    )
    return study.table("traffic", caption, rows)


def sites(study: Study) -> ReportTable:
    rows = [
        study.row(one, Row(Site=name, People=site.main.people) | scores(study, site.main))
        for one in study.featured
        if 1 < len(one.sites) <= MOST_SITES
        for name, site in one.sites.items()
    ]
    return study.table("sites", f"Test results at each site. {INTERVALS}", rows)


def cross_site(study: Study, isolated: Sequence[Configuration]) -> ReportTable:
    rows = []
    for one in isolated:
        if one.cross_site is not None and one.clients <= MOST_SITES:
            found = one.cross_site.to_dict("index")
            for pair in sorted(found, key=lambda names: [natural(name) for name in names]):
                cells: Row = {"Trained on": pair[0], "Tested on": pair[1]}
                cells |= {study.scorer.title(n): Number(v) for n, v in found[pair].items()}
                rows.append(study.row(one, cells))
    caption = "Each client's own model on each client's test scans, averaged over the runs."
    return study.table("cross-site", caption, rows)


def linked_settings(study: Study) -> ReportTable:
    brought: dict[str, dict[str, None]] = {}
    for key, leader in study.linked.items():
        for settings in (one.settings for one in study.configurations):
            if key in settings and leader in settings:
                value = f"{key}={factors.shown(key, settings[key])}"
                brought.setdefault(factors.phrase(leader, settings[leader]), {})[value] = None
    rows: list[Row] = [{"With": key, "Settings": ", ".join(brought[key])} for key in brought]
    caption = "Settings that change together with a factor, and so are part of its effect."
    return study.table("linked-settings", caption, rows)


def runs(study: Study) -> ReportTable:
    rows = []
    for one in study.configurations:
        for run in one.runs:
            cells: Row = {"Seed": run.seed, "Fold": run.fold, "Test site": run.test_site}
            cells |= {"Best round": run.facts.best_round, "Rounds": run.facts.rounds}
            cells |= _validation(study, run.run.validation_score(study.select))
            for name in study.scorer.main:
                value = run.facts.test[name]
                cells[study.scorer.title(name)] = Number(np.nan if value is None else value)
            cells["Seconds"] = Number(run.facts.seconds.get("total", np.nan), ".0f")
            rows.append(study.row(one, cells | {"Folder": run.run.path.name}))
    return study.table("runs", "Every run, with its test scores.", rows)


def omitted(left_out: Sequence[Omitted]) -> ReportTable:
    rows: list[Row] = [
        {"Run": run.path.name, "Status": status, "Reason": why} for run, status, why in left_out
    ]
    return ReportTable("not-included", "Runs that are in no table or figure.", rows)


def _validation(study: Study, value: float) -> Row:
    return {f"Validation {study.scorer.noun(study.select)}": Number(value)}
