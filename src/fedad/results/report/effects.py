"""What each factor does when all else is equal, and which configuration suits which scenario."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from fedad.results.report import factors
from fedad.results.report.compare import Comparison, against_best, choose, judge
from fedad.results.report.group import Evidence, Group
from fedad.results.report.study import Study

BACKBONE = "backbone.name"
SCENARIOS: dict[str, Callable[[Group], bool]] = {
    "Few clients (up to 3)": lambda group: group.clients <= 3,
    "4 or 5 clients": lambda group: 3 < group.clients <= 5,
    "Many clients (over 5)": lambda group: group.clients > 5,
    "Non-IID data": lambda group: group.settings.get("partition.name") != "iid",
}


@dataclass
class Level:
    """One value of a factor, averaged over the settings that every value was run with."""

    factor: str
    value: Hashable
    backbone: Hashable  # None unless the backbones are analysed apart
    groups: list[Group]
    evidence: Evidence
    reference: "Level | None" = None
    comparison: Comparison | None = None


@dataclass(frozen=True)
class Choice:
    scenario: str
    group: Group
    candidates: int
    beaten: int


def effects(study: Study) -> dict[str, list[Level]]:
    """Each factor's levels, each against the first. All the tests form one family."""
    found: dict[str, list[Level]] = {}
    for factor in study.factors:
        apart = factor != BACKBONE and BACKBONE in study.factors
        strata: dict[Hashable, list[Group]] = {}
        for group in study.groups:
            strata.setdefault(group.settings[BACKBONE] if apart else None, []).append(group)
        for backbone, groups in strata.items():
            if levels := _levels(study, factor, backbone, groups):
                found.setdefault(factor, []).extend(levels)
    tested = [(lv, lv.reference) for levels in found.values() for lv in levels if lv.reference]
    differences = [level.evidence - reference.evidence for level, reference in tested]
    for (level, _), comparison in zip(tested, judge(differences), strict=True):
        level.comparison = comparison
    return found


def choices(study: Study) -> list[Choice]:
    """The best federated configuration on validation data, where there is a choice to make."""
    federated = [g for g in study.groups if g.settings.get("setting") == "federated" and g.tests]
    found = []
    for scenario, applies in SCENARIOS.items():
        if candidates := list(filter(applies, federated)):
            best = choose(candidates)
            rivals = [group for group in candidates if group.tests & best.tests]
            verdicts = [comparison.verdict for _, _, comparison in against_best(rivals)]
            if verdicts:
                found.append(Choice(scenario, best, len(rivals), verdicts.count("worse")))
    return found


def _levels(study: Study, factor: str, backbone: Hashable, groups: Sequence[Group]) -> list[Level]:
    others = [key for key in study.factors if factor not in (key, study.followers.get(key))]
    blocks: dict[tuple, dict[Hashable, Group]] = {}
    for group in groups:
        if factor in group.settings and group.tests:
            rest = tuple(group.settings.get(key, factors.ABSENT) for key in others)
            blocks.setdefault(rest, {})[group.settings[factor]] = group

    # A mean over an uneven grid would credit this factor with the effects of the others.
    def complete(values: frozenset, tests: frozenset) -> list[dict[Hashable, Group]]:
        full = (block for block in blocks.values() if values <= block.keys())
        return [block for block in full if all(tests <= block[value].tests for value in values)]

    designs = dict.fromkeys(
        (frozenset(block), tests)
        for block in blocks.values()
        if len(block) > 1 and (tests := frozenset.intersection(*(g.tests for g in block.values())))
    )
    if not designs:
        return []
    values, tests = max(designs, key=lambda d: (len(d[0]), len(d[1]) * len(complete(*d))))
    kept = complete(values, tests)
    levels: list[Level] = []
    for value in sorted(values, key=factors.order):
        members = [block[value].on(tests) for block in kept]
        evidence = Evidence.mean([member.evidence for member in members])
        levels.append(Level(factor, value, backbone, members, evidence, next(iter(levels), None)))
    return levels
