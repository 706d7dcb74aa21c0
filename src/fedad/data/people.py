"""The units that a split deals out: people, joined where they share an identical image."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from fedad.data import cells
from fedad.data.pixels import each_file
from fedad.notes import Note
from fedad.seeds import derive_seed


@dataclass(frozen=True)
class People:
    """People in the order of their IDs, so that nothing depends on the order of the rows.

    `of_row` is each row's person. `site` and `label` index `sites` and `labels`, and are those of
    most of a person's rows. `key` is a hash of the person's ID: see `random_numbers`.
    """

    of_row: np.ndarray
    key: np.ndarray
    site: np.ndarray
    label: np.ndarray
    sites: tuple[str, ...]
    labels: tuple[str, ...]
    notes: tuple[Note, ...]

    def __len__(self) -> int:
        return len(self.label)

    def only(self, chosen: np.ndarray) -> "People":
        """Some of the people, without their rows."""
        key, site, label = self.key[chosen], self.site[chosen], self.label[chosen]
        return replace(self, of_row=self.of_row[:0], key=key, site=site, label=label)


def gather(rows: pd.DataFrame, fingerprints: Sequence[str]) -> People:
    """The people in `rows`, given a hash of each row's image, which is empty without one."""
    subjects, subject = _codes(rows["subject"])
    sites, site = _codes(rows["site"])
    labels, label = _codes(rows["label"])

    holders = defaultdict(list)
    for row, fingerprint in zip(range(len(rows)), fingerprints, strict=True):
        for file in each_file(fingerprint):
            holders[file].append(row)
    copies = {file: same for file, same in holders.items() if len(same) > 1}
    group = _join(len(subjects), [subject[same] for same in copies.values()])
    person = group[subject]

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
        key=name_keys(subjects)[np.unique(group, return_index=True)[1]],
        site=_commonest(person, site),
        label=_commonest(person, label),
        sites=sites,
        labels=labels,
        notes=tuple(Note(finding, names) for finding, names in findings.items() if names),
    )


def name_keys(names: Iterable[str]) -> np.ndarray:
    """A 64-bit hash of each name, whatever its case."""
    hashes = (hashlib.blake2b(name.casefold().encode(), digest_size=8).digest() for name in names)
    return np.frombuffer(b"".join(hashes), "<u8")


def random_numbers(keys: np.ndarray, *purpose: int | str) -> np.ndarray:
    """A number in [0, 1) for each key, which depends on that key and `purpose` alone.

    A random generator would change everybody's number when one person is added. This is the
    output function of SplitMix64 (Steele, Lea and Flood, 2014).
    """
    bits = keys + np.uint64(derive_seed(*purpose))
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return ((bits ^ (bits >> 31)) >> 11) / 2.0**53


def loose_id(name: str) -> str:
    """An ID without what gets lost between tables: case, separators, leading zeros and `sub-`."""
    words = re.findall(r"[^\W_]+", cells.fold(cells.code(name)).removeprefix("sub-"))
    return "-".join(re.sub(r"^0+(?=\d)", "", word) for word in words) or name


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
