"""Recognising the people whom a model has met, since it predicts them too well."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import PurePath

import pandas as pd

from fedad.data import cells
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
    roles = cohort["role"] if owner is None else cohort["role"].where(cohort["client"] == owner)
    role_of = dict(zip(cohort["subject"], roles.fillna("test"), strict=True))
    by_id = defaultdict(list)
    for person in role_of:
        by_id[_key(person)].append(person)
    by_pixels = dict(zip(cohort["fingerprint"], cohort["subject"], strict=True))

    rows = []
    for subject, image, fingerprint in zip(cases.subjects, cases.images, fingerprints, strict=True):
        # A table may use the file's name as the ID.
        named = subject if subject != image else ""
        found = [("same ID as", person) for person in by_id.get(_key(named), ()) if named]
        if fingerprint and fingerprint in by_pixels:
            found.append(("same pixels as", by_pixels[fingerprint]))
        if not named:
            found += [("named like", one) for key in _ids_in(image) for one in by_id.get(key, ())]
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


def _ids_in(image: str) -> Iterator[str]:
    """Each stretch of words in the file's or a folder's name that could be an ID.

    A bare number or word inside a longer name, as in slice_12, is too likely to be chance.
    """
    path = PurePath(image)
    for part in (*path.parent.parts, path.name.partition(".")[0]):
        yield _key(part)
        words = list(_WORD.finditer(part))
        for position, first in enumerate(words):
            for last in words[position:]:
                stretch = part[first.start() : last.end()]
                if re.search(r"\d", stretch) and re.search(r"[^\W\d_]", stretch):
                    yield _key(stretch)
