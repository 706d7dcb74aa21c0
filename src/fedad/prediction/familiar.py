"""Recognising the people whom a model has met, since it predicts them too well."""

import re
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from itertools import combinations_with_replacement
from pathlib import PurePath

import pandas as pd

from fedad.data import cells
from fedad.errors import DataError
from fedad.prediction.cases import Cases

# By role, the gravest first.
_VERDICTS = {"train": "yes", "val": "validation", "test": "no"}
_WORD = re.compile(r"[^\W_]+")


def recognise(
    cases: Cases, fingerprints: Sequence[str], cohort: pd.DataFrame | None, owner: str | None
) -> pd.DataFrame:
    """The columns `trained_on` and `match`. An isolated model has met its `owner`'s people only."""
    if cohort is None:
        return pd.DataFrame({"trained_on": "unknown", "match": ""}, index=range(len(fingerprints)))
    if lacking := {"subject", "role", "client", "fingerprint"} - set(cohort.columns):
        raise DataError(f"The run's cohort.csv has no column {min(lacking)}: restore or remove it.")
    roles = cohort["role"] if owner is None else cohort["role"].where(cohort["client"] == owner)
    role_of = dict(zip(cohort["subject"], roles.fillna("test"), strict=True))
    by_id = defaultdict(list)
    for person in role_of:
        by_id[_key(person)].append(person)
    by_pixels = dict(zip(cohort["fingerprint"], cohort["subject"], strict=True))

    rows = []
    for subject, image, fingerprint in zip(cases.subjects, cases.images, fingerprints, strict=True):
        if subject and subject == image:  # the table uses the file's name as the ID
            names = [subject, _stem(image)]
        else:
            names = [subject] if subject else []
        found = [("same ID as", one) for name in names for one in by_id.get(_key(name), ())]
        if fingerprint and fingerprint in by_pixels:
            found.append(("same pixels as", by_pixels[fingerprint]))
        if not subject and not found:
            found = [("named like", one) for key in _ids_in(image, by_id) for one in by_id[key]]
        if found:
            how, person = min(found, key=lambda pair: list(_VERDICTS).index(role_of[pair[1]]))
            rows.append((_VERDICTS[role_of[person]], f"{how} {person}"))
        else:  # without an ID, this may still be another scan of someone it knows
            rows.append(("no" if subject else "unknown", ""))
    return pd.DataFrame(rows, columns=["trained_on", "match"])


def _key(name: str) -> str:
    """Ignores what gets lost between tables: case, separators, leading zeros and BIDS's prefix."""
    words = _WORD.findall(cells.fold(cells.code(name)).removeprefix("sub-"))
    return "-".join(re.sub(r"^0+(?=\d)", "", word) for word in words) or name


def _stem(image: str) -> str:
    return PurePath(image).name.partition(".")[0]


def _ids_in(image: str, known: Container[str]) -> Iterator[str]:
    """The longest known ID in the file's name and in each folder's: P_1_23 is not P_1."""
    for part in (*PurePath(image).parent.parts, _stem(image)):
        if keys := [key for key in map(_key, _stretches(part)) if key in known]:
            yield max(keys, key=len)


def _stretches(name: str) -> Iterator[str]:
    """A bare number or word inside a longer name, as in slice_12, is too likely to be chance."""
    yield name
    for first, last in combinations_with_replacement(_WORD.finditer(name), 2):
        stretch = name[first.start() : last.end()]
        if re.search(r"\d", stretch) and re.search(r"[^\W\d_]", stretch):
            yield stretch
