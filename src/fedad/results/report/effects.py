"""What each factor does when all else is equal, and which configuration suits which scenario."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import islice

from fedad.results.report import factors
from fedad.results.report.compare import Comparison, Group, against_best, judge
from fedad.results.report.configuration import Configuration, paired
from fedad.results.report.study import Study

BACKBONE = "backbone.name"
SCENARIOS: dict[str, Callable[[Configuration], bool]] = {
    "Few clients (up to 3)": lambda one: one.clients <= 3,
    "4 or 5 clients": lambda one: 3 < one.clients <= 5,
    "Many clients (over 5)": lambda one: one.clients > 5,
    "Non-IID data": lambda one: one.settings["partition.name"] != "iid",
}


@dataclass(frozen=True)
class Level:
    """One value of a factor, averaged over the settings that every value was run with."""

    factor: str
    value: Hashable
    backbone: Hashable  # None unless the backbones are analysed apart
    side: Group
    reference: "Level | None"
    comparison: Comparison | None


@dataclass(frozen=True)
class Choice:
    """The federated configuration that validation data picks for a scenario."""

    scenario: str
    configuration: Configuration
    rivals: list[Comparison]

    @property
    def beaten(self) -> str:
        return f"{sum(rival.verdict == 'worse' for rival in self.rivals)} of {len(self.rivals)}"


class Analysis:
    """All of a study's comparisons, judged as one family."""

    def __init__(self, study: Study) -> None:
        self.pairs, self.effects = against_best(study), _effects(study)
        self.choices = _choices(study)
        levels = (level for levels in self.effects.values() for level in levels)
        comparisons = [comparison for _, _, comparison in self.pairs]
        comparisons += [level.comparison for level in levels if level.comparison]
        judge(study, comparisons + [rival for choice in self.choices for rival in choice.rivals])


def _effects(study: Study) -> dict[str, list[Level]]:
    found: dict[str, list[Level]] = {}
    for factor in study.factors:
        apart = factor != BACKBONE and BACKBONE in study.factors
        backbones: dict[Hashable, list[Configuration]] = {}
        for one in study.configurations:
            backbones.setdefault(one.settings[BACKBONE] if apart else None, []).append(one)
        for backbone, members in backbones.items():
            if levels := _levels(study, factor, backbone, members):
                found.setdefault(factor, []).extend(levels)
    return found


def _choices(study: Study) -> list[Choice]:
    federated = [
        c for c in study.configurations if c.settings["setting"] == "federated" and c.tests
    ]
    found = []
    for scenario, applies in SCENARIOS.items():
        if candidates := list(filter(applies, federated)):
            best = study.choose(candidates)
            rivals = (Comparison.of(one, best) for one in candidates if one is not best)
            found.append(Choice(scenario, best, list(filter(None, rivals))))
    return [choice for choice in found if choice.rivals]


def _levels(
    study: Study, factor: str, backbone: Hashable, members: Sequence[Configuration]
) -> list[Level]:
    others = [key for key in study.factors if factor not in (key, study.linked.get(key))]
    blocks: dict[tuple, dict[Hashable, Configuration]] = {}
    for one in members:
        if factor in one.settings and one.tests:
            rest = tuple(one.settings.get(key, factors.ABSENT) for key in others)
            blocks.setdefault(rest, {})[one.settings[factor]] = one

    # A mean over an uneven grid would credit this factor with the effects of the others.
    def complete(values: frozenset, tests: frozenset) -> list[dict[Hashable, Configuration]]:
        full = (block for block in blocks.values() if values <= block.keys())
        return [block for block in full if all(tests <= block[value].tests for value in values)]

    designs = dict.fromkeys(
        (frozenset(block), tests)
        for block in blocks.values()
        if len(block) > 1 and (tests := frozenset.intersection(*(c.tests for c in block.values())))
    )
    if not designs:
        return []
    values, tests = max(designs, key=lambda d: (len(d[0]), len(d[1]) * len(complete(*d))))
    kept = complete(values, tests)
    levels: list[Level] = []
    ordered = sorted(values, key=factors.order)
    aligned = iter(paired([block[value] for value in ordered for block in kept], tests))
    for value in ordered:
        side = Group(tuple(islice(aligned, len(kept))))
        first = next(iter(levels), None)
        levels.append(
            Level(
                factor,
                value,
                backbone,
                side,
                first,
                Comparison(side, first.side) if first else None,
            )
        )
    return levels
