"""What a reader found, and the checks that make a Manifest of it, the same for every source."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from fedad.config.data import Data
from fedad.data import cells
from fedad.data.manifest import COLUMNS, Manifest
from fedad.data.people import some
from fedad.data.sources import labels, names
from fedad.data.tables import Problem
from fedad.errors import ConfigError, DataError

_BEYOND_CHANCE = 15  # people in each of two classes, who would not all match a feature by luck


@dataclass
class Listing:
    """`rows` has the manifest's text columns. `features` and `problems` refer to its index.

    That index is the row number in `table` when the user's table lists the images.
    """

    root: Path
    rows: pd.DataFrame
    features: pd.DataFrame | None = None
    table: Path | None = None
    problems: list[Problem] = field(default_factory=list)
    left_out: list[tuple[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def name(self, index: int) -> str:
        """What the user calls a row."""
        return f"row {index}" if self.table else str(self.rows.at[index, "image"])

    def leave_out(self, reasons: pd.Series) -> None:
        """Drop the rows that have a reason, and keep the reason."""
        reasons = reasons[reasons.notna() & (reasons != "")]
        self.left_out += [(self.name(index), reason) for index, reason in reasons.items()]
        self.rows = self.rows.drop(index=reasons.index)
        self.problems = [problem for problem in self.problems if problem[0] not in reasons.index]


def finish(listing: Listing, data: Data, partial: bool) -> Manifest:
    chosen = _chosen(data)
    if listing.rows.empty:
        raise DataError.listing(
            f"Nothing in {listing.root} can be used",
            [f"{name}: {reason}" for name, reason in listing.left_out],
        )
    written = listing.rows["subject"]
    rows = listing.rows = listing.rows.assign(
        subject=labels.unify(written),
        site=labels.unify(listing.rows["site"].map(cells.code)) if data.columns.site else "",
        label=labels.spell(listing.rows["label"], chosen),
    )
    if respelled := sorted(set(written) - set(rows["subject"])):
        listing.notes.append(
            f"Subject IDs that differ only in case count as one person: {some(respelled)}."
        )
    people = rows[rows["label"] != ""].groupby("label")["subject"].nunique().to_dict()
    slips = labels.slips(people, chosen)
    problems = list(rows["label"].map(slips).dropna().items())

    if chosen:
        others = rows["label"][~rows["label"].isin([*chosen, *slips, ""])]
        listing.leave_out(others.map("the label '{}' is not in data.classes".format))
    problems += [*listing.problems, *_gaps(listing), *_files(listing), *_people(listing)]
    if problems:
        raise DataError.listing(
            f"{listing.table or listing.root} cannot be used",
            [f"{listing.name(index)}: {problem}" for index, problem in sorted(problems)],
        )

    found = labels.order(people)
    absent = [name for name in chosen if name not in people]
    if absent and (listing.rows.empty or not partial):
        raise DataError(
            f"data.classes lists {some(absent)}, which no row has. "
            f"The labels are {', '.join(found)}."
        )
    if len(found) < 2 and not partial:
        raise DataError(f"Every row has the label '{found[0]}': there is nothing to tell apart.")

    rows = listing.rows
    features = pd.DataFrame() if listing.features is None else listing.features
    features = features.reindex(rows.index)
    _refuse_coded_labels(features, rows)
    if empty := some(name for name in features if features[name].isna().all()):
        listing.notes.append(f"Features that nobody has a value for: {empty}.")
    return Manifest(
        rows=rows[list(COLUMNS)].reset_index(drop=True),
        features=features.reset_index(drop=True),
        classes=chosen or found,
        root=listing.root,
        left_out=tuple(listing.left_out),
        notes=tuple(listing.notes),
        row_numbers=tuple(rows.index) if listing.table else (),
    )


def pattern(key: str, expression: str, flags: int = 0) -> re.Pattern[str]:
    try:
        return re.compile(expression, flags)
    except re.error as error:
        raise ConfigError(f"{key}={expression} is not a regular expression: {error}.") from None


def _chosen(data: Data) -> tuple[str, ...]:
    chosen = tuple(labels.spell(pd.Series(map(cells.tidy, data.class_names), dtype=str), ()))
    if data.classes is not None and len(set(map(cells.fold, chosen))) < max(2, len(chosen)):
        raise ConfigError("data.classes needs two labels or more, each listed once.")
    return chosen


def _refuse_coded_labels(features: pd.DataFrame, rows: pd.DataFrame) -> None:
    for name in features:
        known = rows.assign(value=features[name]).dropna(subset="value")
        pairs = known.groupby(["label", "value"])["subject"].nunique()
        one_to_one = len(pairs) == known["label"].nunique() == known["value"].nunique()
        if one_to_one and (pairs >= _BEYOND_CHANCE).sum() > 1:
            raise DataError(f"data.features must not include {name}: it is the label, in a code.")


def _gaps(listing: Listing) -> Iterator[Problem]:
    rows = listing.rows
    for column in ("subject", "label", "site"):
        empty = rows[column] == ""
        if column != "site" or not empty.all():
            hint = " (data.columns.site=null ignores sites)" if column == "site" else ""
            yield from ((index, f"has no {column}{hint}") for index in rows.index[empty])


def _files(listing: Listing) -> Iterator[Problem]:
    first: dict[object, int] = {}
    for index, image in listing.rows["image"].items():
        if not image:
            continue
        path = listing.root / image
        try:
            status = path.stat()
        except (OSError, ValueError) as error:
            yield index, f"cannot find {path} ({getattr(error, 'strerror', error)})"
            continue
        # Some network file systems number no files.
        identity = (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path)
        if first.setdefault(identity, index) != index:
            yield index, f"{image} is the same file as in {listing.name(first[identity])}"


def _people(listing: Listing) -> Iterator[Problem]:
    rows = listing.rows[listing.rows["subject"] != ""]
    # Taking one person for two could put them in both training and test.
    suspicions = {
        "differ only in zeros: write one, or rename one": _without_zeros,
        "name scans of one person: give them that person's ID": _without_visit,
    }
    for problem, shorten in suspicions.items():
        bare = rows["subject"].map(shorten)
        for _, own in rows[rows["subject"].groupby(bare).transform("nunique") > 1].groupby(bare):
            yield from ((index, f"the IDs {some(own['subject'])} {problem}") for index in own.index)


def _without_zeros(subject: str) -> str:
    """Spreadsheets drop leading zeros, and pandas adds a trailing one."""
    return re.sub(r"^0+(?=\d+$)|(?<=\d)\.0$", "", subject)


def _without_visit(subject: str) -> str:
    return names.study_id(subject)[0] or re.sub(r"[_/](ses|acq|ce|rec|run|echo)-.*", "", subject)
