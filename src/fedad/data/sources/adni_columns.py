"""Each ADNI scan's age, sex, APOE4 and ADNIMERGE values, as one table with a row per scan."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import pandas as pd

from fedad.config.data import Data, Task
from fedad.data import cells
from fedad.data.feature_columns import matches
from fedad.data.sources.adni_clinical import MISSING, SEXES, Clinical, age
from fedad.data.sources.adni_scans import AdniScan
from fedad.data.tables import Table, column_key
from fedad.errors import DataError
from fedad.notes import Note

# Read for reports even if no setting names them.
_COVARIATES = ("PTEDUCAT", "PTETHCAT", "PTRACCAT", "PTMARRY", "FLDSTRENG", "MMSE", "CDRSB")
# Differences and standardised scores, in which -1 and -4 are values like any other.
_SIGNED = re.compile(
    r"(RAVLT.(learning|(perc.)?forgetting)|mPACC|ADNI.(MEM|EF|LAN|VS)|PHC.(MEM|EXF|LAN|VSP)).*",
    re.IGNORECASE,
)


def missing_codes(title: str) -> tuple[int, ...]:
    """The numbers that ADNI writes for a missing value in this column."""
    return () if _SIGNED.fullmatch(title) else MISSING


def without_codes(features: pd.DataFrame) -> pd.DataFrame:
    """Features that were read from some other table, with ADNI's codes made missing."""
    features = features.copy()
    for name, column in features.items():
        numbers = pd.to_numeric(column.astype(object), errors="coerce")
        features[name] = column.mask(numbers.isin(missing_codes(str(name))))
    return features


def gather(
    root: Path,
    scans: Sequence[AdniScan],
    diagnoses: Sequence[str],
    clinical: Clinical,
    data: Data,
    task: Task,
) -> Table:
    def is_named(title: str) -> bool:
        return any(matches(name, title) for name in data.column_names)

    columns: dict[str, Sequence[str]] = {}
    readers: dict[str, Callable[[Sequence[AdniScan], Clinical], pd.Series]]
    readers = {"age": _ages, "sex": _sexes, "apoe4": _apoe4}
    for name, read in readers.items():
        try:
            columns[name] = [cells.as_text(value) for value in read(scans, clinical).fillna("")]
        except DataError:
            if name in map(column_key, data.column_names):
                raise
            if name != "apoe4" or clinical.tables["ADNIMERGE"] or clinical.tables["APOERES"]:
                clinical.notes.append(
                    Note(f"A clinical table's {name} is unreadable and not used.")
                )
    columns["diagnosis"] = diagnoses
    for name in dict.fromkeys(name for scan in scans for name in scan.columns):
        if column_key(name) not in map(column_key, columns):
            columns[name] = [scan.columns.get(name, "") for scan in scans]
    columns = {
        str(name): own.fillna("").tolist()
        for name, own in without_codes(pd.DataFrame(columns, dtype=object)).items()
    }

    merges, taken = clinical.tables["ADNIMERGE"], set(map(column_key, columns))
    origins: dict[str, list[int]] = {}
    titles = (
        [title for title in merges[0].titles() if column_key(title) not in taken] if merges else []
    )
    if len(merges) > 1 and (named := next(filter(is_named, titles), None)):
        raise DataError(f"{named} needs one ADNIMERGE table in data.root; found {len(merges)}.")
    if len(merges) == 1:
        near = [
            [
                (days, v.row)
                for days, v in clinical.by_distance(s.subject, s.date)
                if v.table is merges[0]
            ]
            for s in scans
        ]
        unread = [""] * len(scans)
        for title in titles:
            columns[title] = unread
            if is_named(title) or title.upper() in _COVARIATES:
                values = merges[0].values(title, (*missing_codes(title), *data.missing)).to_dict()
                is_valid = _valid_days(title, data.within_days, task)
                rows = [next((r for d, r in own if values[r] and is_valid(d)), 0) for own in near]
                columns[title] = [values.get(row, "") for row in rows]
                origins[column_key(title)] = rows

    def origin(name: str, index: int) -> str:
        rows = origins.get(column_key(name))
        return f"{merges[0].path.name}, row {rows[index]}" if rows else ""

    return Table.gather(merges[0].path if merges else root, len(scans), columns, merges, origin)


def _valid_days(title: str, within_days: int | None, task: Task) -> Callable[[int], bool]:
    """Whether a value from so many days after the scan describes the person at the scan."""
    name = title.upper()
    is_demographic = name.startswith("PT") and not name.startswith("PTAU")
    is_constant = name.endswith("_BL") or name in ("ORIGPROT", "SITE")

    def is_valid(days: int) -> bool:
        if task == "survival" and days > 0:
            return is_demographic
        return is_demographic or is_constant or not within_days or abs(days) <= within_days

    return is_valid


def _ages(scans: Sequence[AdniScan], clinical: Clinical) -> pd.Series:
    def since(kind: str) -> pd.Series:
        births = clinical.births(kind)
        ages = [age(births.get(scan.subject, float("nan")), scan.date) for scan in scans]
        return pd.Series(ages, dtype=float)

    ages = since("ADNIMERGE").fillna(pd.Series([scan.age for scan in scans], dtype=float))
    return (ages.fillna(since("PTDEMOG")) if ages.isna().any() else ages).astype(object)


def _sexes(scans: Sequence[AdniScan], clinical: Clinical) -> pd.Series:
    known = clinical.sexes() if any(scan.sex not in SEXES for scan in scans) else {}
    return pd.Series([SEXES.get(s.sex) or known.get(s.subject) for s in scans], dtype=object)


def _apoe4(scans: Sequence[AdniScan], clinical: Clinical) -> pd.Series:
    if not (clinical.tables["ADNIMERGE"] or clinical.tables["APOERES"]):
        raise DataError(
            "The feature apoe4 needs ADNIMERGE or APOERES in data.root. To do without it, add "
            "'data.features=[age,sex]'."
        )
    known = clinical.apoe4()
    return pd.Series([known.get(scan.subject) for scan in scans], dtype=object)
