"""The report's tables."""

import textwrap
from collections.abc import Sequence

import numpy as np

from fedad.results.metrics import NAMES
from fedad.results.report import factors
from fedad.results.report.compare import METHOD, Comparison
from fedad.results.report.effects import BACKBONE, Choice, Level
from fedad.results.report.group import Evidence, Group
from fedad.results.report.study import Omitted, Study
from fedad.results.report.table import Number, Row, Table
from fedad.results.wording import count, marks, natural

INTERVALS = "Brackets hold 95 % intervals by bootstrap over people."
EXTENT = ("Majority accuracy", "Test people", "Runs")
_MOST_SITES = 30


def metric_title(study: Study, name: str) -> str:
    return f"F1 ({study.facts.classes[1]})" if name == "f1_positive" else NAMES[name]


def estimates(study: Study, evidence: Evidence) -> Row:
    shown = ("accuracy", "balanced_accuracy", study.f1, "auc")
    return {metric_title(study, name): evidence.estimate(name) for name in shown}


def chance(group: Group, name: str) -> float:
    """What always answering the commonest training class scores."""
    return float(np.array([t.facts.baseline[name] for t in group.trials], dtype=float).mean())


def extent(group: Group) -> Row:
    """What a result rests on, and what it has to beat."""
    majority = Number(chance(group, "accuracy"))
    return dict(zip(EXTENT, (majority, group.people, len(group.trials)), strict=True))


def results(study: Study) -> Table:
    rows = [
        study.cells(group)
        | estimates(study, group.evidence)
        | extent(group)
        | {"Notes": study.notes(group)}
        for group in study.groups
    ]
    caption = (
        f"Test results.{study.pooling} {INTERVALS} The "
        "majority baseline always answers the commonest training class, and has a balanced "
        f"accuracy of {1 / len(study.facts.classes):.3f}."
    )
    return study.table("results", caption, rows, *EXTENT)


def spread(study: Study) -> Table:
    names = [name for name in NAMES if name in study.facts.test]
    rows = [
        study.cells(group)
        | {"Runs": len(group.trials)}
        | {metric_title(study, name): group.spread(name) for name in names}
        | {"Notes": study.notes(group)}
        for group in study.groups
    ]
    caption = "Every test metric, as the mean ± standard deviation over seeds and folds."
    return study.table("spread", caption, rows, "Runs")


def comparisons(study: Study, pairs: Sequence[tuple[Group, Group, Comparison]]) -> Table:
    references = list(dict.fromkeys(best for _, best, _ in pairs))
    alone = len(references) == 1
    rows = [
        study.cells(group)
        | {"Against": None if alone else study.label(best)}
        | {"Test people": len(comparison.difference.credit)}
        | comparison.cells
        | {"Notes": study.notes(group)}
        for group, best, comparison in pairs
    ]
    named = f" ({described(study, references[0])})" if alone else ""
    caption = (
        f"Each configuration minus the one that was best on validation data{named}. "
        f"{METHOD} for {count(len(pairs), 'comparison')}."
    )
    return study.table("comparisons", caption, rows, "Test people")


def described(study: Study, group: Group) -> str:
    return "; ".join(filter(None, [study.label(group), study.notes(group)]))


def effect(study: Study, levels: Sequence[Level], tests: int) -> Table:
    factor = levels[0].factor
    rows: list[Row] = []
    for level in levels:
        row: Row = {"Backbone": factors.shown(BACKBONE, level.backbone)} if level.backbone else {}
        row[factors.title(factor)] = factors.shown(factor, level.value)
        row["Runs"] = sum(len(group.trials) for group in level.groups)
        row |= {NAMES[n]: level.evidence.estimate(n) for n in ("accuracy", "balanced_accuracy")}
        row["AUC"] = Number(level.evidence.scores["auc"])
        judged = level.comparison.cells if level.comparison else {"Verdict": "reference"}
        row |= {key: judged.get(key) for key in ("Bal. accuracy difference", "p", "Verdict")}
        rows.append(row | {"Notes": study.notes(*level.groups)})
    caption = (
        f"The effect of {factors.noun(factor)}, averaged over the other settings that every value "
        f"was run with. {METHOD} for the {count(tests, 'comparison')} of all factors."
    )
    name = "".join(char if char.isalnum() else "-" for char in factor.removesuffix(".name"))
    return study.table(f"by-{name}", caption, rows)


def best_choices(study: Study, choices: Sequence[Choice]) -> Table:
    rows: list[Row] = [
        {
            "Scenario": choice.scenario,
            "Choice": study.label(choice.group),
            "Val. bal. accuracy": Number(choice.group.validation()),
            "Test bal. accuracy": choice.group.evidence.estimate("balanced_accuracy"),
            "Test accuracy": choice.group.evidence.estimate("accuracy"),
            "Clearly beats": f"{choice.beaten} of {choice.candidates - 1}",
            "Notes": study.notes(choice.group),
        }
        for choice in choices
    ]
    caption = (
        "The best federated configuration for each scenario, chosen by balanced accuracy on "
        "validation data. Clearly beats counts the scenario's other configurations that are worse "
        "on test data after Holm's correction; the rest are within noise of the choice, or better."
    )
    return study.table("best-choices", caption, rows)


def sites(study: Study) -> Table:
    rows = [
        study.cells(group)
        | {"Site": name, "People": site.people}
        | estimates(study, site.evidence)
        | {"Notes": study.notes(group)}
        for group in study.featured
        if 1 < len(group.sites) <= _MOST_SITES
        for name, site in group.sites.items()
    ]
    caption = (
        f"Test results at each site. A site that lacks a class leaves some undefined. {INTERVALS}"
    )
    return study.table("sites", caption, rows)


def cross_site(study: Study, groups: Sequence[Group]) -> Table:
    rows = []
    for group in groups:
        if group.cross_site is None or group.clients > _MOST_SITES:
            continue
        scores = group.cross_site.to_dict("index")
        for pair in sorted(scores, key=lambda names: [natural(name) for name in names]):
            row = study.cells(group) | {"Trained on": pair[0], "Tested on": pair[1]}
            row |= {NAMES[name]: Number(value) for name, value in scores[pair].items()}
            rows.append(row | {"Notes": study.notes(group)})
    caption = "Each client's own model on each client's test scans, averaged over the runs."
    return study.table("cross-site", caption, rows)


def followers(study: Study) -> Table:
    brought: dict[str, dict[str, None]] = {}
    for key, leader in study.followers.items():
        for group in study.groups:
            if key in group.settings and leader in group.settings:
                value = f"{key}={factors.shown(key, group.settings[key])}"
                brought.setdefault(factors.phrase(leader, group.settings[leader]), {})[value] = None
    rows: list[Row] = [{"With": key, "Settings": ", ".join(brought[key])} for key in brought]
    caption = "Settings that change together with a factor, and so are part of its effect."
    return study.table("linked-settings", caption, rows)


def runs(study: Study) -> Table:
    rows: list[Row] = []
    for group in study.groups:
        for trial in group.trials:
            facts = trial.facts
            row = study.cells(group) | {"Seed": trial.seed, "Fold": trial.fold}
            row |= {"Best round": facts.best_round, "Rounds": facts.rounds}
            row["Val. bal. accuracy"] = Number(trial.validation("balanced_accuracy"))
            row |= {
                metric_title(study, name): Number(np.nan if value is None else value)
                for name, value in facts.test.items()
                if name in NAMES and name != "recall"
            }
            row["Seconds"] = Number(facts.seconds.get("total", np.nan), ".0f")
            own = [mark for mark in marks(trial.run.result) if mark not in study.marks]
            rows.append(row | {"Folder": trial.run.path.name, "Notes": ", ".join(own)})
    return study.table("runs", "Every run, with its test scores.", rows)


def omitted(left_out: Sequence[Omitted]) -> Table:
    rows: list[Row] = [
        {"Run": run.path.name, "Status": status, "Reason": textwrap.shorten(reason, 300)}
        for run, status, reason in left_out
    ]
    return Table("not-included", "Runs that are in no table or figure.", rows)
