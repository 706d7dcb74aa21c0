"""The units that a split deals out: people, joined where they share an identical image."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedad.notes import Note, some

__all__ = ["People", "gather", "some"]


@dataclass(frozen=True)
class People:
    """People in the order of their IDs, so that nothing depends on the order of the rows.

    `site` (an index into `sites`) and `label` hold a code per person: that of most of their rows.
    """

    of_row: np.ndarray
    site: np.ndarray
    label: np.ndarray
    sites: tuple[str, ...]
    notes: tuple[Note, ...]

    def __len__(self) -> int:
        return len(self.label)


def gather(rows: pd.DataFrame, fingerprints: Sequence[str]) -> People:
    subjects, subject = _codes(rows["subject"])
    sites, site = _codes(rows["site"])
    _, label = _codes(rows["label"])

    seen = Counter(fingerprints)
    copies = defaultdict(list)
    for row, fingerprint in zip(range(len(rows)), fingerprints, strict=True):
        if fingerprint and seen[fingerprint] > 1:
            copies[fingerprint].append(row)
    person = _join(len(subjects), [subject[same] for same in copies.values()])[subject]

    def owners(same: list[int]) -> str:
        return " = ".join(subjects[code] for code in sorted(set(subject[same])))

    def differing(codes: np.ndarray) -> list[str]:
        return [owners(same) for same in copies.values() if len(set(codes[same])) > 1]

    changing = subject[label != _commonest(subject, label)[subject]]
    findings = {
        "Identical images under different IDs, which stay in one role and at one client": (
            differing(subject)
        ),
        "Identical images with conflicting labels, which are kept as given": differing(label),
        "People whose label changes between scans, stratified by their commonest": (
            [subjects[code] for code in changing]
        ),
    }
    return People(
        of_row=person,
        site=_commonest(person, site),
        label=_commonest(person, label),
        sites=sites,
        notes=tuple(Note(finding, names) for finding, names in findings.items() if names),
    )


def _codes(column: pd.Series) -> tuple[tuple[str, ...], np.ndarray]:
    codes, names = pd.factorize(column, sort=True)
    return tuple(names.tolist()), codes


def _commonest(owner: np.ndarray, value: np.ndarray) -> np.ndarray:
    """Each owner's commonest value, and the lowest of those that tie."""
    kinds = value.max() + 1
    pairs, counts = np.unique(owner * kinds + value, return_counts=True)
    owners, values = np.divmod(pairs[np.argsort(-counts, kind="stable")], kinds)
    return values[np.unique(owners, return_index=True)[1]]


def _join(count: int, links: Iterable[np.ndarray]) -> np.ndarray:
    """Number the connected groups among `count` items, in the order of their first members."""
    parent = list(range(count))

    def root(item: int) -> int:
        while parent[item] != item:
            parent[item] = parent[parent[item]]
            item = parent[item]
        return item

    for link in links:
        first, *others = sorted({root(item) for item in link.tolist()})
        for other in others:
            parent[other] = first
    return np.unique([root(item) for item in range(count)], return_inverse=True)[1]
