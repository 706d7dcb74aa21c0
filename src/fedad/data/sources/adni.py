"""`data=adni`: a download from ADNI's archive, with its tables, as it comes."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import date
from pathlib import Path

import pandas as pd

from fedad.config.data import Data, Task
from fedad.data.sources import adni_columns, adni_scans, labels, timeline, tree
from fedad.data.sources.adni_clinical import KINDS, Clinical, kind_of
from fedad.data.sources.adni_scans import AdniScan, LeftOut
from fedad.data.sources.listing import Listing, pattern
from fedad.data.sources.timeline import Diagnosis, Target
from fedad.data.tables import Table, read_table
from fedad.errors import DataError
from fedad.notes import Note

BARRED = {
    **dict.fromkeys(("DX", "DX_bl", "diagnosis", "Group"), "the label"),
    **dict.fromkeys(("PTID", "RID", "IMAGEUID", "IMAGEUID_bl", adni_scans.IMAGE_ID), "an ID"),
}


def read(data: Data, task: Task) -> Listing:
    root = tree.root_of(data)
    left_out: LeftOut = []
    notes: list[Note] = []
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
        nearby = dict.fromkeys([*paths, *filter(kind_of, tree.tables_in(given.parent))])
        paths = [given, *(path for path in nearby if kind_of(path) != kind_of(given))]
    collections = list(_collections(paths, given, notes))
    clinical = Clinical(paths, {scan.subject for scan in scans}, data.missing)
    if task != "regression" and not (
        collections or clinical.tables["ADNIMERGE"] or clinical.tables["DXSUM"]
    ):
        raise DataError.listing(
            f"Found no labels in {root}",
            [
                *notes,
                f"Put the collection's CSV (with the column '{adni_scans.IMAGE_ID}'), ADNIMERGE or "
                "DXSUM in that folder, or name it with data.table=FILE.",
            ],
        )
    adni_scans.join(scans, collections, left_out)
    clinical.date_visits(scans)
    dated = sorted((scan.date, scan.subject) for scan in scans if scan.day is not None)
    first_scan = {subject: day for day, subject in reversed(dated)}
    scans = _choose(scans, data, left_out)

    rows = pd.DataFrame(
        {
            "image": [scan.image for scan in scans],
            "subject": [scan.subject for scan in scans],
            "site": _sites(scans, clinical, data),
        },
        dtype=str,
    )
    groups = clinical.groups()
    enrolled = [labels.enrolment_group(s.group, groups.get(s.subject, "")) for s in scans]
    found = [
        _diagnosis(scan, group, first_scan[scan.subject], clinical, data)
        for scan, group in zip(scans, enrolled, strict=True)
    ]
    diagnoses = [one.label for one in found]
    table = adni_columns.gather(root, scans, diagnoses, clinical, data, task)
    listing = Listing(root, rows, table, left_out=left_out, notes=notes + clinical.notes)
    if task == "survival":
        found = [_conversion(*pair, clinical, data) for pair in zip(scans, enrolled, strict=True)]
        rows["time"] = [one.time for one in found]
    if task != "regression":
        rows["label"] = [one.label for one in found]
        listing.leave_out(pd.Series([one.reason for one in found], dtype=str))
    unplaced = listing.rows["site"][listing.rows["site"] == ""]
    listing.leave_out(unplaced.replace("", "no study phase: not in ADNIMERGE or DXSUM"))
    kept = [scans[index] for index in listing.rows.index]
    listing.notes.append(_series_note(kept))
    if task == "classification":
        listing.notes += _label_notes(kept, clinical)
    return listing


def _collections(paths: Sequence[Path], given: Path | None, notes: list[Note]) -> Iterator[Table]:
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
            notes.append(Note("Tables not used", [str(error).replace(str(path), path.name)[:-1]]))
        else:
            yield table


def _choose(scans: Sequence[AdniScan], data: Data, left_out: LeftOut) -> list[AdniScan]:
    wanted = pattern("data.description", data.description or "", re.IGNORECASE)
    mismatch = "does not match data.description" + ("" if data.description else " (T1-weighted)")
    suitable, chosen = [], []
    for scan in scans:
        if scan.modality not in ("MRI", "MR"):
            left_out.append((scan.image, f"not structural MRI: {scan.modality}"))
        elif not (wanted.search(scan.description) if data.description else scan.is_t1):
            left_out.append((scan.image, f"{mismatch}: {scan.description}"))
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


def _diagnosis(scan: AdniScan, group: str, first: date, clinical: Clinical, data: Data) -> Target:
    """The diagnosis at the scan or, for someone without any, the group at enrolment."""
    if diagnoses := clinical.diagnoses(scan.subject):
        found = timeline.label_at(scan.date.toordinal(), diagnoses, data.within_days)
    elif group:
        # The group is a diagnosis from the first visit, which was no later than the `first` scan.
        days = [visit.day for visit in clinical.visits[scan.subject] if visit.day]
        enrolment = Diagnosis(min([first, *days]).toordinal(), group, "enrolment")
        found = timeline.label_at(scan.date.toordinal(), [enrolment], data.within_days)
    else:
        listed = f"its group is '{scan.group}'" if scan.group else "it is in no collection table"
        found = Target(reason=f"no label: {listed}, and no clinical table has a diagnosis")
    label, reason = labels.regroup(found.label, group, data.groups)
    return Target(label, reason=found.reason or reason)


def _conversion(scan: AdniScan, group: str, clinical: Clinical, data: Data) -> Target:
    if not (clinical.tables["ADNIMERGE"] or clinical.tables["DXSUM"]):
        raise DataError("task=survival needs the visits in ADNIMERGE or DXSUM, in data.root.")
    diagnoses = clinical.diagnoses(scan.subject)
    found = timeline.conversion(scan.date.toordinal(), diagnoses, group, data.within_days)
    return found._replace(reason=found.reason or labels.regroup("MCI", group, data.groups)[1])


def _series_note(scans: Sequence[AdniScan]) -> Note:
    # Without a folder or a table to describe it, a scan goes by its file's name.
    names = (
        "unnamed" if adni_scans.SUBJECT.search(s.description) else s.description for s in scans
    )
    counts = ", ".join(f"{name} ({count:,})" for name, count in Counter(names).most_common())
    return Note(f"Series kept, before any choice of rows: {counts}.")


def _label_notes(scans: Sequence[AdniScan], clinical: Clinical) -> Iterator[Note]:
    by_group = [scan for scan in scans if not clinical.diagnoses(scan.subject)]
    first = {scan.subject: scan.date for scan in reversed(by_group)}
    limit = timeline.YEAR  # which data.within_days lifts
    if late := [scan.image for scan in by_group if (scan.date - first[scan.subject]).days > limit]:
        said = (
            f"Scans that have the group at enrolment as their label over {limit:.0f} days after "
            "the person's first, for want of a diagnosis in ADNIMERGE or DXSUM"
        )
        yield Note(said, late, important=True)
    origins = {
        "the nearest diagnosis": len(scans) - len(by_group),
        "the group at enrolment": len(by_group),
    }
    counts = "; ".join(f"{count:,} by {origin}" for origin, count in origins.items() if count)
    yield Note(f"Scans labelled, before any choice of rows: {counts}.")


def _sites(scans: Sequence[AdniScan], clinical: Clinical, data: Data) -> list[str]:
    if data.site_by != "phase":
        return [scan.subject[:3] for scan in scans]
    # People stay on from one phase to the next, and must not be at two clients.
    first: dict[str, str] = {}
    for scan in scans:
        if visits := [v for _, v in clinical.by_distance(scan.subject, scan.date) if v.phase]:
            first.setdefault(scan.subject, visits[0].phase)
    if scans and not first:
        raise DataError("data.site_by=phase needs ADNIMERGE or DXSUM in data.root.")
    return [first.get(scan.subject, "") for scan in scans]
