"""One spelling for each label, the order of the classes, and labels that look like slips."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence

import pandas as pd

from fedad.config.data import Groups
from fedad.data import cells

# From health to disease, so that the positive class of a pair is the disease.
_SCALE = (
    "CN NC HC CU NL CTL CTRL control controls healthy normal nondemented negative neg no false "
    "stable benign sMCI MCInc SMC SCD EMCI MCI LMCI pMCI MCIc verymild verymilddemented "
    "verymilddementia mild milddemented milddementia moderate moderatedemented moderatedementia "
    "severe converted AD alzheimer alzheimers dementia demented patient patients case disease "
    "abnormal positive pos yes true malignant"
)
_RANKS = {name.casefold(): rank for rank, name in enumerate(_SCALE.split())}
_SPELLINGS = ("CN", "SMC", "EMCI", "MCI", "LMCI", "AD")
_BROADER = {"SMC": "CN", "EMCI": "MCI", "LMCI": "MCI", "CN": "CN", "MCI": "MCI", "AD": "AD"}
_FEW_PEOPLE = 3  # a class needs someone to train on, someone to validate on and someone to test on


def unify(names: pd.Series, preferred: Iterable[str] = ()) -> pd.Series:
    """Give names that differ only in case one spelling: a preferred one, or else the commonest."""
    counts = names.value_counts().to_dict()
    ranked = sorted(counts, key=lambda name: (counts[name], name.isupper(), name))
    spelling = {cells.fold(name): name for name in [*ranked, *preferred]}
    return names.map({name: spelling[cells.fold(name)] for name in counts}).astype(str)


def spell(labels: pd.Series, chosen: Sequence[str]) -> pd.Series:
    return unify(labels.map(cells.code), [*chosen, *_SPELLINGS])


def order(labels: Iterable[str]) -> tuple[str, ...]:
    """Known diagnoses by severity, with any other after the healthy ones; numbers by value."""

    names = set(labels)
    negations = {no + _letters(name) for name in names for no in ("no", "non", "not")}

    def position(label: str) -> tuple[float, list[str | float]]:
        # The stem of non-COVID, amyloid- and amyloid negative tells nothing of their order.
        denied = _letters(label) in negations or re.search(r"(-|[\W_]neg(ative)?)$", label, re.I)
        rank = _RANKS["no"] if denied else _RANKS.get(_letters(label), _RANKS["benign"] + 0.5)
        parts = re.split(r"((?:^-)?\d+(?:\.\d+)?)", label.casefold())
        return rank, [float(part) if i % 2 else part for i, part in enumerate(parts)]

    return tuple(sorted(names, key=lambda label: (position(label), label)))


def is_known(label: str) -> bool:
    return _letters(label) in _RANKS


def slips(people: Mapping[str, int], chosen: Sequence[str]) -> dict[str, str]:
    """The labels that are probably mistakes, with the reason, given how many people have each."""
    found = {}
    for label, count in people.items():
        if label in chosen:
            continue
        few = count < _FEW_PEOPLE and max(people.values()) >= 2 * _FEW_PEOPLE
        near = [
            other
            for other in order(people)
            if people[other] >= (3 if count < _FEW_PEOPLE else 10) * count
            and _resembles(label, other)
        ]
        said = f"the label '{label}' belongs to only {count} {'person' if count == 1 else 'people'}"
        if near and (not chosen or (near[0] in chosen and count < _FEW_PEOPLE)):
            found[label] = f"{said}. Did you mean '{near[0]}'? If not, list it in data.classes"
        elif few and not chosen:
            found[label] = f"{said}. Mend it, or choose the labels to keep with data.classes"
    return found


def enrolment_group(listed: str, at_baseline: str) -> str:
    """An ADNI collection's group, or ADNIMERGE's where that says more; empty if neither tells."""
    if listed not in _BROADER or _BROADER.get(at_baseline) == listed:
        return at_baseline if at_baseline in _BROADER else ""
    return listed


def regroup(diagnosis: str, group: str, groups: Groups | None) -> tuple[str, str]:
    """Apply `data.groups`: the label or, if the setting leaves the scan out, the reason.

    ADNI's later diagnoses say only MCI or CN. Someone enrolled as EMCI is EMCI while they have MCI.
    """
    finer = group if _BROADER.get(group) == diagnosis.upper() else diagnosis.upper()
    if groups is None or finer not in groups.__struct_fields__:
        return diagnosis, ""
    label = getattr(groups, finer)
    return (label, "") if label else ("", f"data.groups.{finer} is null")


def _letters(label: str) -> str:
    return re.sub(r"[\W_]", "", label.casefold())


def _resembles(label: str, other: str) -> bool:
    """A slip of the fingers, rather than a diagnosis or a grade of its own."""
    ours, theirs = (re.sub(r"[\d.+]", "", name.casefold()) for name in (label, other))
    if _letters(label) == _letters(other):
        return not re.search(r"\d|[+-]$", label)
    if ours == theirs or is_known(label):
        return False
    if len(ours) >= len(theirs) + 2:
        return False
    return sorted(ours) == sorted(theirs) or (
        difflib.SequenceMatcher(None, ours, theirs).ratio() >= 0.65
    )
