"""Run MERGE's three inputs in its three settings over five folds, and rebuild its tables.

Casella et al., "MERGE: A model for multi-input biomedical federated learning", Patterns, 2023.

examples:
  python scripts/merge_paper.py COVID_DIR                          fedad's own settings
  python scripts/merge_paper.py COVID_DIR experiment=merge_covid   the paper's settings
  python scripts/merge_paper.py ADNI_DIR experiment=merge_adni output_dir=runs/adni
  python scripts/merge_paper.py --tabulate output_dir=runs/adni
"""

import sys
from itertools import product

import reproduce

from fedad.results.report import Section, Study, matrices, tables
from fedad.results.report.compare import METHOD, difference, judge
from fedad.results.report.figure import style
from fedad.results.report.group import Group
from fedad.results.report.table import Row, Spread, Table
from fedad.results.wording import count, natural

INPUTS = {"resnet18": "Images", "mlp": "Table", "multi_input": "Both"}
SETTINGS = ("isolated", "centralized", "federated")
PUBLISHED = {
    (row["table"], row["data"], row["backbone"], row["setting"], row["site"]): Spread(
        float(row["mean"]), float(row["sd"]), ".2f"
    )
    for row in reproduce.published("merge")
}


def defaults(typed: reproduce.Settings) -> reproduce.Settings:
    data = typed.get("data", "adni" if typed.get("experiment") == "merge_adni" else "covid_cxr")
    sweep = {"backbone": ",".join(INPUTS), "setting": ",".join(SETTINGS), "fold": "0,1,2,3,4"}
    sweep |= {"data": data, "partition": "site", "output_dir": "runs/merge"}
    if data == "adni":
        sweep |= {"data.classes": "[CN,AD]", "data.visits": "baseline", "data.site_by": "phase"}
    return sweep


def section(study: Study) -> Section:
    places = list(product(INPUTS, SETTINGS))
    groups = [group for place in places for group in study.groups if _place(group) == place]
    isolated = [group for group in groups if group.cross_site is not None]
    # Published values stand only beside results on the data that they were measured on.
    comparable = any(data == study.source for _, data, *_ in PUBLISHED)
    accuracy_table, f1_table = ("2", "6") if study.source == "adni" else ("1", "5")
    caveat = (
        "The paper tests isolated and centralized models on one fixed tenth of the people, and "
        "federated ones on five random fifths. Here every input and setting has the same splits."
        if comparable
        else "These runs used neither data=covid_cxr nor data=adni, so no published value is shown."
    )
    with style():
        figure = matrices.cross_site(study, isolated, "merge-figure-2")
    return Section(
        "Beside the paper",
        [
            caveat,
            inputs_by_settings(study, groups),
            claims(study, groups),
            by_site(study, isolated, "accuracy", accuracy_table),
            by_setting(study, groups, "accuracy", "3"),
            by_site(study, isolated, "f1", f1_table),
            by_setting(study, groups, "f1", "7"),
            figure and "The paper prints the values of its Figure 2 only as a picture.",
            figure,
        ],
    )


def inputs_by_settings(study: Study, groups: list[Group]) -> Table:
    rows = [
        _cells(study, group)
        | tables.estimates(study, group.evidence)
        | tables.extent(group)
        | {"Notes": study.notes(group)}
        for group in groups
    ]
    caption = f"Three inputs in three settings.{study.pooling} {tables.INTERVALS}"
    return study.table("merge-inputs-by-settings", caption, rows, *tables.EXTENT)


def claims(study: Study, groups: list[Group]) -> Table:
    """The paper's own questions: do two inputs beat one, and what does federation gain or cost?"""
    questions = [(("multi_input", "federated"), (one, "federated")) for one in ("resnet18", "mlp")]
    questions += [((name, "federated"), (name, other)) for name in INPUTS for other in SETTINGS[:2]]
    variants: dict[str, dict[tuple[str, str], Group]] = {}
    for group in groups:
        variants.setdefault(str(_variant(study, group)), {})[_place(group)] = group
    pairs = [
        (ran[one], ran[other], found)
        for ran, (one, other) in product(variants.values(), questions)
        if one in ran and other in ran and (found := difference(ran[one], ran[other]))
    ]
    rows = [
        _cells(study, first)
        | {"Minus": "{Input}, {Setting}".format_map(_cells(study, second))}
        | comparison.cells
        | {"Notes": study.notes(first, second)}
        for (first, second, _), comparison in zip(pairs, judge([p[2] for p in pairs]), strict=True)
    ]
    caption = f"The paper's claims, tested. {METHOD} for {count(len(rows), 'comparison')}."
    return study.table("merge-comparisons", caption, rows)


def by_site(study: Study, isolated: list[Group], metric: str, number: str) -> Table:
    sites = sorted({site for group in isolated for site in group.sites}, key=natural)
    rows: list[Row] = []
    for group in isolated:
        lead = {key: cell for key, cell in _cells(study, group).items() if key != "Setting"}
        own = group.sites
        ours = {site: _ours(study, own[site], metric) if site in own else None for site in sites}
        rows.append(lead | {"Source": "fedad", **ours, "Notes": study.notes(group)})
        theirs = {site: _published(study, group, number, site) for site in sites}
        if any(theirs.values()):
            rows.append(lead | {"Source": "published", **theirs})
    caption = _caption(study, metric, number, "of each site's own model on its own test people")
    return study.table(f"merge-table-{number}", caption, rows)


def by_setting(study: Study, groups: list[Group], metric: str, number: str) -> Table:
    rows = [
        _cells(study, group)
        | {"fedad": _ours(study, group, metric), "Published": _published(study, group, number)}
        | {"Notes": study.notes(group)}
        for group in groups
        if group.settings["setting"] != "isolated"
    ]
    caption = _caption(study, metric, number, "in the centralized and federated settings")
    return study.table(f"merge-table-{number}", caption, rows)


def _caption(study: Study, metric: str, number: str, where: str) -> str:
    name = tables.metric_title(study, study.f1 if metric == "f1" else metric)
    return (
        f"After Table {number} of Casella et al.: {name} {where}, as the mean ± standard deviation "
        "over runs."
    )


def _ours(study: Study, group: Group, metric: str) -> Spread:
    return group.spread(study.f1 if metric == "f1" else metric)


def _published(study: Study, group: Group, number: str, site: str = "") -> Spread | None:
    return PUBLISHED.get((number, study.source, *_place(group), site))


def _place(group: Group) -> tuple[str, str]:
    return str(group.settings["backbone.name"]), str(group.settings["setting"])


def _variant(study: Study, group: Group) -> Row:
    """Whatever else was varied among the runs in the folder."""
    return {
        key: cell for key, cell in study.cells(group).items() if key not in ("Backbone", "Setting")
    }


def _cells(study: Study, group: Group) -> Row:
    backbone, setting = _place(group)
    return {"Input": INPUTS[backbone], "Setting": setting, **_variant(study, group)}


if __name__ == "__main__":
    sys.exit(reproduce.main(__doc__, defaults, section))
