"""Recognising the people who trained a model, since it predicts them too well."""

import re
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from itertools import combinations_with_replacement
from pathlib import PurePath

import pandas as pd

from fedad.data.people import loose_id
from fedad.data.pixels import each_file
from fedad.data.train_overlap import SeenPeople
from fedad.prediction.cases import Cases
from fedad.results.run import Run

# By role, the nearest to training first.
_VERDICTS = {"train": "yes", "val": "validation", "test": "no"}
_WORD = re.compile(r"[^\W_]+")


def recognise(
    cases: Cases, fingerprints: Sequence[str], seen: SeenPeople, cohort: pd.DataFrame | None
) -> pd.DataFrame:
    """The columns `trained_on` and `match`. The rest of the run's `cohort` counts as not `seen`."""
    columns = ["subject", "fingerprint", "role"]
    others = [] if cohort is None else [cohort[columns].assign(role="test")]
    # Of several roles for one person or image, the last is kept: the nearest to training.
    known = pd.concat([*others, seen.people.sort_values("role", ascending=False)])
    verdicts = _VERDICTS if seen.complete else _VERDICTS | {"test": "unknown"}
    role_of = dict(zip(known["subject"], known["role"], strict=True))
    by_id = defaultdict(list)
    for person in role_of:
        by_id[loose_id(person)].append(person)
    owners = zip(known["fingerprint"], known["subject"], strict=True)
    by_pixels = {file: person for fingerprint, person in owners for file in each_file(fingerprint)}

    rows = []
    for subject, image, fingerprint in zip(cases.subjects, cases.images, fingerprints, strict=True):
        if subject and subject == image:  # the table uses the file's name as the ID
            names = [subject, _stem(image)]
        else:
            names = [subject] if subject else []
        found = [("same ID as", one) for name in names for one in by_id.get(loose_id(name), ())]
        found += [
            ("same pixels as", by_pixels[f]) for f in each_file(fingerprint) if f in by_pixels
        ]
        if not subject and not found:
            found = [("named like", one) for key in _ids_in(image, by_id) for one in by_id[key]]
        if found:
            how, person = min(found, key=lambda pair: list(_VERDICTS).index(role_of[pair[1]]))
            rows.append((verdicts[role_of[person]], f"{how} {person}"))
        else:  # without an ID, this may still be another scan of someone it knows
            rows.append((verdicts["test"] if subject else "unknown", ""))
    return pd.DataFrame(rows, columns=["trained_on", "match"])


def why_unknown(run: Run) -> str:
    """Why a run's list of the people whom its model has met is not complete."""
    if run.cohort is not None:
        return "nobody knows who trained its starting weights"
    if run.result.get("deployed"):
        return "the run's list of people stayed at its sites"
    return "the folder has no cohort.csv"


def _stem(image: str) -> str:
    return PurePath(image).name.partition(".")[0]


def _ids_in(image: str, known: Container[str]) -> Iterator[str]:
    """The longest known ID in the file's name and in each folder's: P_1_23 is not P_1."""
    for part in (*PurePath(image).parent.parts, _stem(image)):
        if keys := [key for key in map(loose_id, _stretches(part)) if key in known]:
            yield max(keys, key=len)


def _stretches(name: str) -> Iterator[str]:
    """A bare number or word inside a longer name, as in slice_12, is too likely to be chance."""
    yield name
    for first, last in combinations_with_replacement(_WORD.finditer(name), 2):
        stretch = name[first.start() : last.end()]
        if re.search(r"\d", stretch) and re.search(r"[^\W\d_]", stretch):
            yield stretch
