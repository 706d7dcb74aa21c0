"""What a report says about one study, and in what order."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fedad.results.metrics import above_chance
from fedad.results.report import factors, matrices, methods, plots, tables
from fedad.results.report.compare import NOISE, Comparison, against_best, choose
from fedad.results.report.effects import Level, choices, effects
from fedad.results.report.figure import Figure, style
from fedad.results.report.group import Group
from fedad.results.report.study import Study
from fedad.results.report.table import Table
from fedad.results.wording import count, series

_MOST_NAMED = 4
_MOST_MATRICES = 6
_CAVEATS = {
    "synthetic": "The data is synthetic: these figures say nothing about real patients.",
    "not pretrained": "Runs marked as not pretrained started from random weights.",
    "deployed": "Deployed runs keep their predictions at the sites, so they have no intervals "
    "and enter no comparison.",
}


@dataclass
class Section:
    """Paragraphs, tables and figures. Missing figures and empty tables are dropped."""

    title: str
    items: Sequence[str | Table | Figure | None]
    folded: bool = False

    def __post_init__(self) -> None:
        self.items = [i for i in self.items if (i.rows if isinstance(i, Table) else i)]


@dataclass
class Chapter:
    study: Study
    findings: list[str]
    methods: str
    sections: list[Section]
    prefix: str = ""  # of its files' names, when a report covers several data sets

    @property
    def scope(self) -> str:
        study = self.study
        runs = f"{count(len(study.trials), 'run')} of {count(len(study.groups), 'configuration')}"
        varied = series([factors.noun(factor) for factor in study.factors])
        return f"{runs}{f', varying {varied}' if varied else ''}."

    @property
    def caveats(self) -> list[str]:
        present = {mark for group in self.study.groups for mark in group.marks}
        return [text for mark, text in _CAVEATS.items() if mark in present]


def chapter(study: Study, figures: bool) -> Chapter:
    pairs, found = against_best(study.groups), effects(study)
    tests = sum(bool(level.comparison) for levels in found.values() for level in levels)
    isolated = [group for group in study.groups if group.cross_site is not None]
    isolated = sorted(isolated, key=lambda group: group not in study.featured)[:_MOST_MATRICES]
    drawn: dict[str, Figure] = {}
    if figures:
        with style():
            made = [plots.overview(study), plots.effects(study, found), plots.roc(study)]
            made += [plots.learning_curves(study), plots.calibration(study)]
            made += [matrices.confusion(study), matrices.class_shares(study)]
            made.append(matrices.cross_site(study, isolated))
        drawn = {figure.name: figure for figure in made if figure}

    text = methods.paragraph(study, compared=bool(pairs))
    by_factor = [tables.effect(study, levels, tests) for levels in found.values()]
    sections = [
        Section("Results", [tables.results(study), drawn.get("overview")]),
        Section("Comparisons", [tables.comparisons(study, pairs)]),
        Section("Factors", [drawn.get("effects"), *by_factor, tables.followers(study)]),
        Section("Best choices", [tables.best_choices(study, choices(study))]),
        Section("Training", [drawn.get("learning-curves")]),
        Section("Predictions", [drawn.get(name) for name in ("roc", "confusion", "calibration")]),
        Section("Clients", [drawn.get("class-shares"), drawn.get("cross-site")]),
        Section("Methods", [text]),
        Section("All metrics", [tables.spread(study)], folded=True),
        Section("Sites", [tables.sites(study), tables.cross_site(study, isolated)], folded=True),
        Section("Notes", _notes(study), folded=True),
        Section("Every run", [tables.runs(study)], folded=True),
    ]
    findings = [_headline(study), _rivals(pairs), *_effects(study, found), *_confounders(study)]
    if pairs and len(study.trials) == len(study.groups):
        findings.append("Each configuration ran once, so the luck of training is not measured.")
    if not figures:
        findings.append("For figures, report on this data set's runs alone.")
    kept = [section for section in sections if section.items]
    return Chapter(study, list(filter(None, findings)), text, kept)


def _notes(study: Study) -> list[str]:
    """A poor registration, or a label missing from a test set, may concern only some runs."""
    runs = Counter(note for trial in study.trials for note in trial.facts.notes)
    total = len(study.trials)
    return [note if n >= total else f"In {n} of {total} runs: {note}" for note, n in runs.items()]


def _headline(study: Study) -> str:
    best = choose(study.groups)
    score = best.evidence.estimate("balanced_accuracy")
    classes = len(study.facts.classes)
    lead = "Best on validation data: " * (len(study.groups) > 1)
    verdict = ""
    if score.interval:
        above = "above" if above_chance(score.interval, classes) else "not clearly above"
        verdict = f", which is {above} chance ({1 / classes:.3f})"
    return f"{lead}{tables.described(study, best)}. Test balanced accuracy is {score}{verdict}."


def _rivals(pairs: Sequence[tuple[Group, Group, Comparison]]) -> str:
    verdicts = [comparison.verdict for _, _, comparison in pairs]
    if not verdicts:
        return ""
    compared = count(len(verdicts), "comparison")
    lead = f"Of {compared} of balanced accuracy with the best on validation data"
    counts = [
        f"{amount} {'is' if amount == 1 else 'are'} {verdict}"
        for verdict in (NOISE, "worse", "better", "undefined")
        if (amount := verdicts.count(verdict))
    ]
    return f"{lead}, {series(counts)}."


def _effects(study: Study, found: Mapping[str, Sequence[Level]]) -> list[str]:
    sentences, quiet = [], []
    for factor, levels in found.items():
        verdicts = {level.comparison.verdict for level in levels if level.comparison}
        clear = [sentence for level in levels if (sentence := _effect(level))]
        sentences += clear[:_MOST_NAMED]
        if more := clear[_MOST_NAMED:]:
            sentences.append(
                f"The table of {factors.noun(factor)} has {len(more)} more like these."
            )
        if verdicts == {NOISE}:
            tested = dict.fromkeys(level.value for level in levels)
            ran = {group.settings[factor] for group in study.groups if factor in group.settings}
            among = series([str(factors.shown(factor, value)) for value in tested])
            quiet.append(factors.noun(factor) + f" (among {among})" * (len(tested) < len(ran)))
    if quiet:
        sentences.append(
            f"Differences in balanced accuracy due to {series(quiet, 'or')} are within noise."
        )
    return sentences


def _confounders(study: Study) -> list[str]:
    """Settings that a reader would not guess had changed: agg.mu is no surprise, but lr is."""
    linked: dict[str, list[str]] = {}
    for key, leader in study.followers.items():
        if key.partition(".")[0] != leader.partition(".")[0]:
            linked.setdefault(leader, []).append(factors.noun(key))
    return [
        f"The effect of {factors.noun(leader)} includes that of {series(keys)}, which changed "
        "with it."
        for leader, keys in linked.items()
    ]


def _effect(level: Level) -> str:
    comparison, reference = level.comparison, level.reference
    if not comparison or not reference or comparison.verdict not in ("better", "worse"):
        return ""

    def untrained(one: Level) -> bool:
        return all("not pretrained" in group.marks for group in one.groups)

    def named(one: Level) -> str:
        unequal = untrained(one) and untrained(level) != untrained(reference)
        return factors.phrase(one.factor, one.value) + " (not pretrained)" * unequal

    scope = f"With {factors.shown('backbone.name', level.backbone)}, " if level.backbone else ""
    gain = comparison.difference.estimate("balanced_accuracy", "+z.3f")
    return (
        f"{scope}{named(level)} did {comparison.verdict} than {named(reference)}: "
        f"balanced accuracy {gain}."
    )
