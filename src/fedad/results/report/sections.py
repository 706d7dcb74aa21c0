"""What a report says about one study, and in what order."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

from fedad.results.regression import RegressionScorer
from fedad.results.report import (
    classification,
    cohort,
    external,
    factors,
    findings,
    methods,
    plots,
    privacy,
    regression,
    survival,
    tables,
)
from fedad.results.report.effects import Analysis
from fedad.results.report.figure import Figure, style
from fedad.results.report.study import Study
from fedad.results.report.table import ReportTable
from fedad.results.scorers import ClassificationScorer
from fedad.results.survival import SurvivalScorer
from fedad.results.wording import CAVEATS, count, series

# Each task's module has `own_tables(study)` and `own_figures(study)`.
_TASKS: dict[type, ModuleType] = {
    ClassificationScorer: classification,
    RegressionScorer: regression,
    SurvivalScorer: survival,
}
_MOST_MATRICES = 6


@dataclass
class Section:
    """Paragraphs, tables and figures. Missing figures and empty tables are dropped."""

    title: str
    items: Sequence[str | ReportTable | Figure | None]
    folded: bool = False

    def __post_init__(self) -> None:
        self.items = [i for i in self.items if (i.rows if isinstance(i, ReportTable) else i)]


@dataclass
class Chapter:
    """The part of a report that is about one study or, by `kind`, a search or evaluations."""

    name: str
    scope: str
    caveats: list[str]
    findings: list[str]
    methods: list[str]
    sections: list[Section]
    prefix: str = ""  # of its files' names, when a report has several
    kind: str = "Data"


def _scope(study: Study) -> str:
    runs, configurations = len(study.runs), len(study.configurations)
    text = f"{count(runs, 'run')} of {count(configurations, 'configuration')}"
    if people := study.facts.data.people:
        text += f" on {people:,} people"
    varied = series([factors.noun(factor) for factor in study.factors])
    return f"{text}, varying {varied}." if varied else f"{text}."


def _caveats(study: Study) -> list[str]:
    present = {caveat for one in study.configurations for caveat in one.caveats}
    return [
        text if caveat in study.caveats else f"In some runs. {text}"
        for caveat, text in CAVEATS.items()
        if caveat in present
    ]


def key_findings(study: Study, analysis: Analysis, *further: str) -> list[str]:
    """The list that opens a study. `further` findings follow those on the chosen configuration."""
    found = [
        findings.headline(study, analysis),
        findings.optimism(study),
        findings.runner_up(study),
    ]
    found += [findings.baselines(study), *further, privacy.finding(study)]
    found += [*findings.notes(study, important=True), *findings.comparisons(study, analysis)]
    return list(filter(None, found))


def chapter(study: Study, figures: bool = True, by: Sequence[str] = ()) -> Chapter:
    """Analyse a study. `by` names the columns of cohort.csv that make subgroups."""
    analysis, task = Analysis(study), _TASKS[type(study.scorer)]
    isolated = [one for one in study.configurations if one.cross_site is not None]
    isolated = sorted(isolated, key=lambda one: one not in study.featured)[:_MOST_MATRICES]
    unseen = {one: list(external.site_scores(study, one)) for one in external.left_out(study)}
    drawn: dict[str, Figure] = {}
    of_task: list[Figure | None] = []
    if figures:
        with style():
            made = [plots.overview(study), plots.effects(study, analysis.effects)]
            made += [plots.learning_curves(study), plots.cross_site(study, isolated)]
            made += [
                external.forest(study, unseen),
                plots.class_shares(study),
                privacy.trade_off(study),
            ]
            of_task = task.own_figures(study)
        drawn = {figure.name: figure for figure in made if figure}

    text = methods.paragraphs(study, compared=bool(analysis.pairs))
    by_factor = [tables.effect(study, levels) for levels in analysis.effects.values()]
    sections = [
        Section("Results", [tables.results(study), tables.baselines(study), drawn.get("overview")]),
        Section("Unseen sites", [drawn.get("forest"), external.table(study, unseen)]),
        Section("Privacy", [*privacy.paragraphs(study), drawn.get("privacy")]),
        Section("Comparisons", [tables.comparisons(study, analysis.pairs)]),
        Section("Clinical metrics", [*task.own_tables(study), tables.people(study), *of_task]),
        Section("Subgroups", [cohort.subgroup_table(study, by)]),
        Section("Cohort", [cohort.table_one(study, by), drawn.get("class-shares")]),
        Section("Training", [drawn.get("learning-curves"), tables.traffic(study)]),
        Section("Methods", text),
        Section(
            "Factors",
            [
                drawn.get("effects"),
                *by_factor,
                tables.linked_settings(study),
                tables.best_choices(study, analysis.choices),
            ],
            folded=True,
        ),
        Section(
            "Sites",
            [tables.sites(study), drawn.get("cross-site"), tables.cross_site(study, isolated)],
            folded=True,
        ),
        Section("Notes", findings.notes(study, important=False), folded=True),
        Section("Every run", [tables.spread(study), tables.runs(study)], folded=True),
    ]
    further = [external.finding(study, unseen), *cohort.subgroup_findings(study, by)]
    found = key_findings(study, analysis, *further)
    filled = [section for section in sections if section.items]
    return Chapter(study.name, _scope(study), _caveats(study), found, text, filled)
