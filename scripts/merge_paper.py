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

from fedad.results.report import Section, Study, plots, tables
from fedad.results.report.compare import METHOD, Comparison, judge
from fedad.results.report.configuration import Configuration
from fedad.results.report.figure import style
from fedad.results.report.table import ReportTable, Row, Spread
from fedad.results.wording import natural

INPUTS = {"resnet18": "Images", "mlp": "Table", "multi_input": "Both"}
SETTINGS = ("isolated", "centralized", "federated")
PUBLISHED = {
    (row["table"], row["data"], row["backbone"], row["setting"], row["site"]): Spread(
        float(row["mean"]), float(row["sd"]), ".2f", ".3f"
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
    configurations = [
        configuration
        for place in places
        for configuration in study.configurations
        if _place(configuration) == place
    ]
    isolated = [
        configuration for configuration in configurations if configuration.cross_site is not None
    ]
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
        figure = plots.cross_site(study, isolated, "merge-figure-2")
    return Section(
        "Beside the paper",
        [
            caveat,
            inputs_by_settings(study, configurations),
            claims(study, configurations),
            by_site(study, isolated, "accuracy", accuracy_table),
            by_setting(study, configurations, "accuracy", "3"),
            by_site(study, isolated, "f1", f1_table),
            by_setting(study, configurations, "f1", "7"),
            figure and "The paper prints the values of its Figure 2 only as a picture.",
            figure,
        ],
    )


def inputs_by_settings(study: Study, configurations: list[Configuration]) -> ReportTable:
    rows = [
        _cells(study, configuration)
        | tables.scores(study, configuration.main)
        | tables.extent(study, configuration)
        | {"Notes": study.notes(configuration)}
        for configuration in configurations
    ]
    caption = f"Three inputs in three settings.{study.pooling} {tables.INTERVALS}"
    return study.table(
        "merge-inputs-by-settings", caption, rows, *tables.extent(study, study.configurations[0])
    )


def claims(study: Study, configurations: list[Configuration]) -> ReportTable:
    """The paper's own questions: do two inputs beat one, and what does federation gain or cost?"""
    questions = [(("multi_input", "federated"), (one, "federated")) for one in ("resnet18", "mlp")]
    questions += [((name, "federated"), (name, other)) for name in INPUTS for other in SETTINGS[:2]]
    variants: dict[str, dict[tuple[str, str], Configuration]] = {}
    for configuration in configurations:
        variants.setdefault(str(_variant(study, configuration)), {})[_place(configuration)] = (
            configuration
        )
    pairs = [
        (ran[one], ran[other], found)
        for ran, (one, other) in product(variants.values(), questions)
        if one in ran and other in ran and (found := Comparison.of(ran[one], ran[other]))
    ]
    judge(study, [comparison for _, _, comparison in pairs], chosen=False)
    rows = [
        _cells(study, first)
        | {"Minus": "{Input}, {Setting}".format_map(_cells(study, second))}
        | comparison.cells(study)
        | {"Notes": study.notes(first, second)}
        for first, second, comparison in pairs
    ]
    caption = f"The paper's claims, tested. {METHOD}"
    return study.table("merge-comparisons", caption, rows)


def by_site(study: Study, isolated: list[Configuration], metric: str, number: str) -> ReportTable:
    sites = sorted(
        {site for configuration in isolated for site in configuration.sites}, key=natural
    )
    rows: list[Row] = []
    for configuration in isolated:
        lead = {key: cell for key, cell in _cells(study, configuration).items() if key != "Setting"}
        own = configuration.sites
        ours = {site: _ours(study, own[site], metric) if site in own else None for site in sites}
        rows.append(lead | {"Source": "fedad", **ours, "Notes": study.notes(configuration)})
        theirs = {site: _published(study, configuration, number, site) for site in sites}
        if any(theirs.values()):
            rows.append(lead | {"Source": "published", **theirs})
    caption = _caption(study, metric, number, "of each site's own model on its own test people")
    return study.table(f"merge-table-{number}", caption, rows)


def by_setting(
    study: Study, configurations: list[Configuration], metric: str, number: str
) -> ReportTable:
    rows = [
        _cells(study, configuration)
        | {
            "fedad": _ours(study, configuration, metric),
            "Published": _published(study, configuration, number),
        }
        | {"Notes": study.notes(configuration)}
        for configuration in configurations
        if configuration.settings["setting"] != "isolated"
    ]
    caption = _caption(study, metric, number, "in the centralized and federated settings")
    return study.table(f"merge-table-{number}", caption, rows)


def _caption(study: Study, metric: str, number: str, where: str) -> str:
    name = study.scorer.title(study.scorer.f1 if metric == "f1" else metric)
    return (
        f"After Table {number} of Casella et al.: {name} {where}, as the mean ± standard deviation "
        "over runs."
    )


def _ours(study: Study, configuration: Configuration, metric: str) -> Spread:
    return configuration.spread(study.scorer.f1 if metric == "f1" else metric)


def _published(
    study: Study, configuration: Configuration, number: str, site: str = ""
) -> Spread | None:
    return PUBLISHED.get((number, study.source, *_place(configuration), site))


def _place(configuration: Configuration) -> tuple[str, str]:
    return str(configuration.settings["backbone.name"]), str(configuration.settings["setting"])


def _variant(study: Study, configuration: Configuration) -> Row:
    """Whatever else was varied among the runs in the folder."""
    return {
        key: cell
        for key, cell in study.cells(configuration).items()
        if key not in ("Backbone", "Setting")
    }


def _cells(study: Study, configuration: Configuration) -> Row:
    backbone, setting = _place(configuration)
    return {"Input": INPUTS[backbone], "Setting": setting, **_variant(study, configuration)}


if __name__ == "__main__":
    sys.exit(reproduce.main(__doc__, defaults, section))
