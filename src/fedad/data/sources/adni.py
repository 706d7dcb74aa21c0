"""`data=adni`: a download from ADNI's archive, with its tables, as it comes."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import date
from pathlib import Path

import pandas as pd

from fedad.config.data import Data
from fedad.data.feature_columns import categories, read_features
from fedad.data.sources import adni_scans, labels, tree
from fedad.data.sources.adni_clinical import KINDS, SEXES, Clinical, age, kind_of
from fedad.data.sources.adni_scans import LeftOut, Scan
from fedad.data.sources.listing import Listing, pattern
from fedad.data.tables import Table, column_key, read_table
from fedad.errors import DataError

BARRED = {
    **dict.fromkeys(("DX", "DX_bl", "DIAGNOSIS", "Group"), "the label"),
    **dict.fromkeys(("PTID", "RID", "IMAGEUID", "IMAGEUID_bl", adni_scans.IMAGE_ID), "an ID"),
}


def read(data: Data) -> Listing:
    root = tree.root_of(data)
    left_out: LeftOut = []
    notes: list[str] = []
    scans, paths = adni_scans.find(root, left_out)
    if not scans:
        raise DataError(
            f"Found no ADNI scan in {root}. Expected NIfTI or DICOM files in "
            "ADNI/<subject>/<description>/<date>/<image ID>/: is the download unpacked?"
        )
    if root.name.upper() == "ADNI" and not paths:
        paths = tree.tables_in(root.parent)
    if given := tree.table_of(data):
        # The user's choice replaces what was found of its kind; its folder may hold the others.
        found = dict.fromkeys([*paths, *filter(kind_of, tree.tables_in(given.parent))])
        paths = [given, *(path for path in found if kind_of(path) != kind_of(given))]
    collections = list(_collections(paths, given, notes))
    clinical = Clinical(paths, {scan.subject for scan in scans}, data.missing)
    if not (collections or clinical.tables["ADNIMERGE"] or clinical.tables["DXSUM"]):
        raise DataError.listing(
            f"Found no labels in {root}",
            [
                *notes,
                f"Put the collection's CSV (with the column '{adni_scans.IMAGE_ID}'), ADNIMERGE or "
                "DXSUM in that folder, or name it with data.table=FILE.",
            ],
        )
    adni_scans.join(scans, collections, left_out)
    scans = _choose(scans, data, left_out)

    rows = pd.DataFrame(
        {
            "image": [scan.image for scan in scans],
            "subject": [scan.subject for scan in scans],
            "site": _sites(scans, clinical, data),
        },
        dtype=str,
    )
    rows["label"], reasons = _labels(scans, clinical, data, notes)
    listing = Listing(root, rows, _features(scans, clinical, data), left_out=left_out, notes=notes)
    listing.leave_out(pd.Series(reasons, dtype=str))
    unplaced = listing.rows["site"][listing.rows["site"] == ""]
    listing.leave_out(unplaced.replace("", "no study phase: not in ADNIMERGE or DXSUM"))
    return listing


def _collections(paths: Sequence[Path], given: Path | None, notes: list[str]) -> Iterator[Table]:
    """A collection's file is named by its owner, so only its columns tell it from other tables."""
    for path in paths:
        if kind_of(path):
            continue
        try:
            table = read_table(path, adni_scans.COLLECTION)
            if adni_scans.IMAGE_ID not in table:
                raise DataError(
                    f"{path} is no collection table (it has no column '{adni_scans.IMAGE_ID}'), "
                    f"and a clinical table's name must hold one of {', '.join(KINDS)}."
                )
        except DataError as error:
            if path == given:
                raise
            notes.append(f"Not used: {str(error).replace(str(path), path.name)}")
        else:
            yield table


def _choose(scans: Sequence[Scan], data: Data, left_out: LeftOut) -> list[Scan]:
    wanted = pattern("data.description", data.description or "", re.IGNORECASE)
    suitable, chosen = [], []
    for scan in scans:
        if scan.modality not in ("MRI", "MR"):
            left_out.append((scan.image, f"not structural MRI: {scan.modality}"))
        elif not wanted.search(scan.description):
            left_out.append((scan.image, f"does not match data.description: {scan.description}"))
        elif scan.day is None:
            left_out.append((scan.image, "no date in its folder's name or a collection table"))
        else:
            suitable.append(scan)
    for visits in adni_scans.visits(suitable):
        if data.visits == "baseline":
            later = [scan for visit in visits[1:] for scan in visit]
            left_out += [(scan.image, "not the baseline visit") for scan in later]
        for best, *others in visits[:1] if data.visits == "baseline" else visits:
            chosen.append(best)
            kept = f"another scan of the same visit is used: {Path(best.image).name}"
            left_out += [(scan.image, kept) for scan in others]
    return chosen


def _labels(
    scans: Sequence[Scan], clinical: Clinical, data: Data, notes: list[str]
) -> tuple[list[str], list[str]]:
    """Each scan's label or, if it has none, the reason."""
    at_baseline = clinical.groups()
    found, reasons = [], []
    origins: Counter[str] = Counter()
    for scan in scans:
        group = labels.enrolment_group(scan.group, at_baseline.get(scan.subject, ""))
        visits = clinical.nearest(scan.subject, _day(scan), lambda visit: visit.diagnosis)
        days = abs(visits[0].day - _day(scan)).days if visits else 0
        label, reason = labels.regroup(visits[0].diagnosis if visits else group, group, data.groups)
        if len({visit.diagnosis for visit in visits}) > 1:
            reason = f"conflicting diagnoses: {'; '.join(map(str, visits))}"
        elif not visits and not group:
            listed = (
                f"its group is '{scan.group}'" if scan.group else "it is in no collection table"
            )
            reason = f"no label: {listed}, and no clinical table has a diagnosis"
        elif data.within_days and days > data.within_days:
            reason = f"no diagnosis within data.within_days: the nearest is {days} days away"
        elif not reason:
            nearest = "the nearest diagnosis" + (", over a year away" if days > 365 else "")
            origins[nearest if visits else "the group at enrolment"] += 1
        found.append(label)
        reasons.append(reason)
    counts = "; ".join(f"{count:,} by {origin}" for origin, count in origins.most_common())
    notes.append(f"Scans labelled, before any choice of classes: {counts}.")
    return found, reasons


def _sites(scans: Sequence[Scan], clinical: Clinical, data: Data) -> list[str]:
    if data.site_by != "phase":
        return [scan.subject[:3] for scan in scans]
    # People stay on from one phase to the next, and must not be at two clients.
    first: dict[str, str] = {}
    for scan in scans:
        if visits := clinical.nearest(scan.subject, _day(scan), lambda visit: visit.phase):
            first.setdefault(scan.subject, visits[0].phase)
    if scans and not first:
        raise DataError("data.site_by=phase needs ADNIMERGE or DXSUM in data.root.")
    return [first.get(scan.subject, "") for scan in scans]


def _features(scans: Sequence[Scan], clinical: Clinical, data: Data) -> pd.DataFrame:
    features = pd.DataFrame(index=range(len(scans)))
    for name in data.features:
        key = column_key(name)
        if key not in ("age", "sex", "apoe4"):
            features[name] = _at_nearest_visit(name, scans, clinical, data)
            continue
        values = {"age": _ages, "sex": _sexes, "apoe4": _apoe4}[key](scans, clinical)
        if key == "sex" or key in map(column_key, data.categorical):
            values = categories(values.dropna().astype(str))
        features[name] = values
    return features


def _ages(scans: Sequence[Scan], clinical: Clinical) -> pd.Series:
    def since(kind: str) -> pd.Series:
        births = clinical.births(kind)
        return pd.Series([age(births.get(s.subject, float("nan")), _day(s)) for s in scans])

    ages = since("ADNIMERGE").fillna(pd.Series([scan.age for scan in scans]))
    return ages.fillna(since("PTDEMOG")) if ages.isna().any() else ages


def _sexes(scans: Sequence[Scan], clinical: Clinical) -> pd.Series:
    known = clinical.sexes() if any(scan.sex not in SEXES for scan in scans) else {}
    return pd.Series([SEXES.get(scan.sex) or known.get(scan.subject) for scan in scans])


def _apoe4(scans: Sequence[Scan], clinical: Clinical) -> pd.Series:
    if not (clinical.tables["ADNIMERGE"] or clinical.tables["APOERES"]):
        raise DataError(
            "The feature apoe4 needs ADNIMERGE or APOERES in data.root. To do without it, add "
            "'data.features=[age,sex]'."
        )
    known = clinical.apoe4()
    return pd.Series([known.get(scan.subject) for scan in scans], dtype=float)


def _at_nearest_visit(
    name: str, scans: Sequence[Scan], clinical: Clinical, data: Data
) -> pd.Series:
    if len(clinical.tables["ADNIMERGE"]) != 1:
        raise DataError(
            f"The feature {name} is not age, sex or apoe4, so it needs one ADNIMERGE table in "
            f"data.root; found {len(clinical.tables['ADNIMERGE'])}."
        )
    [table] = clinical.tables["ADNIMERGE"]
    values, problems = read_features(table, [name], data.categorical, data.missing)
    near = (clinical.nearest(s.subject, _day(s), lambda visit: visit.table is table) for s in scans)
    rows = [visits[0].row if visits else 0 for visits in near]
    used = set(rows)
    table.refuse(problem for problem in problems if problem[0] in used)
    return values[name].reindex(rows).reset_index(drop=True)


def _day(scan: Scan) -> date:
    assert scan.day, "scans without a date are left out first"
    return scan.day
