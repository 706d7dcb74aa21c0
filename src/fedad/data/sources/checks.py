"""The faults that any source's rows and features can have."""

import os
import re
from collections.abc import Iterator
from itertools import islice

import numpy as np
import pandas as pd

from fedad.data import cells
from fedad.data.sources import names
from fedad.data.sources.listing import Listing
from fedad.data.tables import Problem, Table
from fedad.errors import DataError
from fedad.notes import some

_BEYOND_CHANCE = 15  # people in each of two classes, who would not all match a feature by luck
_SUMMARY = r"(grand |sub)?totals?:?|sum|mean|average|median"
_SAME = 0.9999  # a correlation that only a change of unit gives


def gaps(listing: Listing) -> Iterator[Problem]:
    rows = listing.rows
    yield from ((index, "has no subject") for index in rows.index[rows["subject"] == ""])
    totals = rows["subject"][rows["subject"].str.casefold().str.fullmatch(_SUMMARY)]
    yield from ((index, f"'{name}' is no person: remove the row") for index, name in totals.items())
    if (rows["site"] != "").any():
        problem = "has no site (data.columns.site=null ignores sites)"
        yield from ((index, problem) for index in rows.index[rows["site"] == ""])


def files(listing: Listing) -> list[Problem]:
    """Images that are missing or listed twice. Of several, rows may share some but not all."""
    rows = listing.rows
    columns = rows[["image"]] if listing.images.empty else listing.images.loc[rows.index]
    first: dict[object, int] = {}
    problems, any_found = [], False
    for index, *listed in columns[rows["image"] != ""].itertuples():
        images, found = list(filter(None, listed)), []
        for path in (listing.root / image for image in images):
            try:
                status = path.stat()
            except (OSError, ValueError) as error:
                problems.append(
                    (index, f"cannot find {path} ({getattr(error, 'strerror', error)})")
                )
                continue
            # Some network file systems number no files.
            found.append((status.st_dev, status.st_ino) if status.st_ino else path.resolve())
        if len(set(found)) < len(found):
            problems.append((index, "names one file in two image columns"))
        any_found = any_found or bool(found)
        if len(found) == len(images) and first.setdefault(tuple(found), index) != index:
            earlier = listing.name(first[tuple(found)])
            problems.append((index, f"{images[0]} is the same file as in {earlier}"))
    if listing.numbered and problems and not any_found:
        raise DataError(_no_image_found(listing, rows.at[problems[0][0], "image"], problems[0]))
    return problems


def people(listing: Listing) -> Iterator[Problem]:
    """IDs that may be one person's, who could then be in both training and test."""
    rows = listing.rows[listing.rows["subject"] != ""]
    suspicions = {
        "differ only in zeros: write one, or rename one": _without_zeros,
        "name scans of one person: give them that person's ID": _without_visit,
    }
    for problem, shorten in suspicions.items():
        bare = rows["subject"].map(shorten)
        for _, own in rows[rows["subject"].groupby(bare).transform("nunique") > 1].groupby(bare):
            yield from ((index, f"the IDs {some(own['subject'])} {problem}") for index in own.index)


def refuse_copies(table: Table, features: pd.DataFrame, written: pd.DataFrame) -> None:
    """Refuse a feature that repeats the text of the label or of the subject."""
    for role in ("label", "subject"):
        texts = written[role].map(cells.fold).tolist()
        for name in features:
            if all(cells.fold(a) == b for a, b in zip(table.raw(name), texts, strict=True)):
                raise DataError(f"data.features must not include {name}: it repeats the {role}.")


def refuse_coded_labels(features: pd.DataFrame, rows: pd.DataFrame) -> None:
    """Refuse a feature whose values match the classes one to one."""
    counts = features.nunique()
    for name in counts.index[counts.between(2, rows["label"].nunique())]:
        known = rows.assign(value=features[name]).dropna(subset="value")
        pairs = known.groupby(["label", "value"])["subject"].nunique()
        one_to_one = len(pairs) == known["label"].nunique() == known["value"].nunique()
        if one_to_one and (pairs >= _BEYOND_CHANCE).sum() > 1:
            raise DataError(f"data.features must not include {name}: it is the label, in a code.")


def refuse_rescaled(features: pd.DataFrame, target: pd.Series, what: str) -> None:
    """Refuse a feature that is a numeric target in another unit."""
    numbers = features.select_dtypes("number")
    for name, values in zip(numbers, numbers.to_numpy().T, strict=True):
        known = ~np.isnan(values)
        if len(np.unique(values[known])) >= _BEYOND_CHANCE:
            with np.errstate(all="ignore"):
                correlation = np.corrcoef(values[known], target.to_numpy()[known])[0, 1]
            if abs(correlation) > _SAME and _ranks_agree(values[known], target.to_numpy()[known]):
                raise DataError(
                    f"data.features must not include {name}: it is the {what}, in another unit."
                )


def _ranks_agree(first: np.ndarray, second: np.ndarray) -> bool:
    """One person who is extreme in both is enough to make their plain correlation 1."""
    pairs = pd.DataFrame({"first": first, "second": second}).drop_duplicates()
    return abs(pairs.corr("spearman").iloc[0, 1]) > 0.9


def _no_image_found(listing: Listing, image: str, example: Problem) -> str:
    nearby = islice((p for depth in ("*/", "*/*/") for p in listing.root.glob(depth)), 1000)
    folder = next((path for path in nearby if os.path.lexists(path / image)), None)
    advice = f"They seem to be in {folder}: add" if folder else "Name their folder with"
    return (
        f"None of the images in {listing.table.path} is under {listing.root} "
        f"({listing.name(example[0])}: {example[1]}). {advice} data.root={folder or 'DIR'}\n"
        "To train on the table alone, add data.columns.image=null."
    )


def _without_zeros(subject: str) -> str:
    """Spreadsheets drop leading zeros, and pandas adds a trailing one."""
    return re.sub(r"^0+(?=\d+$)|(?<=\d)\.0$", "", subject)


def _without_visit(subject: str) -> str:
    return names.study_id(subject)[0] or re.sub(r"[_/](ses|acq|ce|rec|run|echo)-.*", "", subject)
