"""The sentences that open a study: what a reader asks first, each said once."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from fedad.results import wording
from fedad.results.report import factors, tables
from fedad.results.report.compare import NOISE, SIGNED, Group, above_chance
from fedad.results.report.configuration import Configuration
from fedad.results.report.effects import BACKBONE, Analysis, Level
from fedad.results.report.runs import OWN_CODE
from fedad.results.report.search import chosen_by_test_people
from fedad.results.report.study import Study
from fedad.results.report.table import Estimate
from fedad.results.wording import count, number, series

_MOST_NAMED = 4
_SAME = 1e-6  # the largest difference between predictions that are called the same


def headline(study: Study, analysis: Analysis) -> str:
    """The chosen configuration, its score, and whether it tells people apart."""
    one, scorer = study.choose(), study.scorer
    above = above_chance(study, one.within)
    judged = bool(one.repeats or one.within.interval(scorer.tested[0]))
    outdone = any(c.verdict == "better" for _, best, c in analysis.pairs if best is one)
    sentences = [f"{study.described(one)}."]
    if study.factors == ["evaluation"]:  # one method, tested in several ways
        sentences = [f"Evaluation: {study.described(one)}."]
    elif len(study.configurations) > 1:
        lead = "Best on validation data" if above and not outdone else "Chosen on validation data"
        sentences = [f"{lead} ({study.criterion}): {study.described(one)}."]
    name = scorer.tested[0]
    if scorer.headline != name or one.strata_name or not judged:
        score = Estimate.of(one.main, scorer.headline)
        sentences.append(f"Test {scorer.noun(scorer.headline)} is {score}.")
    if judged:
        sentences.append(_verdict(study, one, above))
    sentences += [f"It {warning}." for warning in scorer.warnings(one.main.scores)]
    return " ".join(sentences)


def optimism(study: Study) -> str:
    """Whether the chosen configuration's test people had a part in choosing it."""
    if len(study.configurations) == 1 or study.factors == ["evaluation"]:
        return ""
    return chosen_by_test_people(one.run for one in study.choose().runs)


def runner_up(study: Study) -> str:
    """Where the chosen configuration is not clearly above chance, the first by rank that is."""
    if not above_chance(study, study.choose().within):
        for one in sorted(study.configurations, key=study.rank, reverse=True):
            if above_chance(study, one.within):
                return f"Not chosen: {study.described(one)}. {_verdict(study, one, True)}"
    return ""


def _verdict(study: Study, one: Configuration, above: bool) -> str:
    scorer, name = study.scorer, study.scorer.tested[0]
    score = str(Estimate.of(one.within, name))
    return wording.verdict(scorer.noun(name), score, scorer.chance[name], one.strata_name, above)


def baselines(study: Study) -> str:
    one, scorer = study.choose(), study.scorer
    parts = [
        f"the {title.lower()} baseline has "
        + series([f"{scorer.noun(n)} {number(one.baseline(kind, n))}" for n in scorer.tested[::-1]])
        for kind, title in tables.baseline_titles(study).items()
        if kind != "constant" and kind in one.runs[0].baselines
    ]
    return f"Without looking at a scan or a value, {', and '.join(parts)}." if parts else ""


def comparisons(study: Study, analysis: Analysis) -> Iterator[str]:
    verdicts = Counter(comparison.verdict for _, _, comparison in analysis.pairs)
    # The sentences on the factors say the same of one comparison, or of nothing but noise.
    if verdicts and not (analysis.effects and (verdicts.total() == 1 or set(verdicts) == {NOISE})):
        counts = [f"{n} {'is' if n == 1 else 'are'} {verdict}" for verdict, n in verdicts.items()]
        others = count(verdicts.total(), "configuration")
        yield f"Of {others} compared with the one chosen, {series(counts)}."
    yield from _effects(study, analysis)
    yield from _confounders(study)
    yield from _coinciding(study)
    if verdicts and len(study.runs) == len(study.configurations):
        yield "Each configuration ran once, so the luck of training is not measured."


def notes(study: Study, important: bool) -> list[str]:
    """The runs' notes, with counts in place of names. Some may concern only some runs."""
    runs = Counter(
        text
        for run in study.runs
        for text in dict.fromkeys(n.public for n in run.run.notes if n.important == important)
    )
    total = len(study.runs)
    return [text if n == total else f"In {n} of {total} runs: {text}" for text, n in runs.items()]


def _effects(study: Study, analysis: Analysis) -> Iterator[str]:
    quiet = []
    for factor, levels in analysis.effects.items():
        clear = [sentence for level in levels if (sentence := _effect(study, level))]
        yield from clear[:_MOST_NAMED]
        if more := clear[_MOST_NAMED:]:
            yield f"The table of {factors.noun(factor)} has {len(more)} more like these."
        if {level.comparison.verdict for level in levels if level.comparison} == {NOISE}:
            tested = dict.fromkeys(level.value for level in levels)
            ran = {one.settings[factor] for one in study.configurations if factor in one.settings}
            among = series([str(factors.shown(factor, value)) for value in tested])
            quiet.append(
                factors.noun(factor) + (f" (among {among})" if len(tested) < len(ran) else "")
            )
    if quiet:
        yield f"Differences due to {series(quiet, 'or')} are within noise."


def _effect(study: Study, level: Level) -> str:
    comparison, reference = level.comparison, level.reference
    if not comparison or not reference or comparison.verdict not in ("better", "worse"):
        return ""

    def untrained(side: Group) -> bool:
        return all("not pretrained" in one.caveats for one in side.members)

    def named(own: Level) -> str:
        unequal = untrained(own.side) and untrained(level.side) != untrained(reference.side)
        return factors.phrase(own.factor, own.value) + (" (not pretrained)" if unequal else "")

    scope = f"With {factors.shown(BACKBONE, level.backbone)}, " if level.backbone else ""
    within = f" within each {comparison.strata_name}" if comparison.strata_name else ""
    gain = Estimate.of(comparison.difference(), comparison.metric, SIGNED)
    return (
        f"{scope}{named(level)} did {comparison.verdict} than {named(reference)}: "
        f"{study.scorer.noun(comparison.metric)} {gain}{within}."
    )


def _confounders(study: Study) -> Iterator[str]:
    """Settings that a reader would not guess had changed: agg.mu is no surprise, but lr is."""
    linked: dict[str, list[str]] = {}
    for key, leader in study.linked.items():
        values = {one.settings[key] for one in study.configurations if key in one.settings}
        expected = key == OWN_CODE or key.partition(".")[0] == leader.partition(".")[0]
        if not expected and len(values) > 1:
            linked.setdefault(leader, []).append(factors.noun(key))
    for leader, keys in linked.items():
        yield (
            f"The effect of {factors.noun(leader)} includes that of {series(keys)}, which changed "
            "with it."
        )


def _coinciding(study: Study) -> Iterator[str]:
    """Configurations whose test predictions are the same."""
    sets: list[tuple[np.ndarray, list[Configuration]]] = []
    for one in (one for one in study.configurations if one.repeats):
        output = np.concatenate([own.output.ravel() for own, _ in one.repeats])
        for first, members in sets:
            alike = first.shape == output.shape and abs(first[0] - output[0]) < _SAME
            if alike and members[0].tests == one.tests and abs(first - output).max() < _SAME:
                members.append(one)
                break
        else:
            sets.append((output, [one]))
    found: dict[str, list[Configuration]] = {}
    for members in (members for _, members in sets if len(members) > 1):
        keys = [k for k in study.factors if len({one.settings.get(k) for one in members}) > 1]
        names = (factors.clause(one.settings, keys) for one in members)
        found.setdefault(" = ".join(names), []).extend(members)
    for text, members in list(found.items())[:_MOST_NAMED]:
        limit = (
            f" (with {study.which(members)})" if len(members) < len(study.configurations) else ""
        )
        yield f"These coincide, with identical test predictions{limit}: {text}."
