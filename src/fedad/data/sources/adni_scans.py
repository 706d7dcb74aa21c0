"""The scans in an ADNI download, joined to its collection tables, one scan a visit."""

import datetime
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from fedad.data import cells
from fedad.data.imaging.files import DICOMS
from fedad.data.sources import tree
from fedad.data.tables import SUFFIXES, Table, column_key
from fedad.errors import DataError

SUBJECT = re.compile(r"(?<!\d)\d{3}_S_\d{4,5}(?!\d)", re.IGNORECASE)
IMAGE_ID = "Image Data ID"
COLLECTION = (IMAGE_ID, "Subject", "Group", "Sex", "Age", "Visit", "Modality", "Description")

_IMAGE_ID = re.compile(r"(?:^|[_/])I(\d+)(?=[_./]|$)")
_DATED_FOLDER = re.compile(r"([^/]+)/(\d{4}-\d\d-\d\d)_(\d\d_\d\d_\d\d)")
_SERIES_ID = re.compile(r"[_/]S(\d+)(?=[_./]|$)")
# MPR is ADNI's name for a processed MPRAGE, but scanners also use it for a multiplanar reformat.
_T1 = re.compile(r"mp.?rage|spgr|t1|(^|_mr_)mpr(?![ _-]*(sag|cor|tra|ax))", re.IGNORECASE)
_NOT_T1 = re.compile(
    r"mask|flair|scout|locali[sz]er|survey|calibration|map|asl|perf|dti|dwi|swi|gado|contrast|\+c|"
    r"(?<![a-z\d])(t2|(pd|loc|gad|gd|post|pha|phase)(?![a-z]))",
    re.IGNORECASE,
)
_REFORMAT = re.compile(r"reformat|rfmt|[ _]mpr[ _-]*(sag|cor|tra|ax)", re.IGNORECASE)
_NO_DISTORTION_CORRECTION = re.compile(r"(?<![a-z])nd(?![a-z])", re.IGNORECASE)
_ACCELERATED = re.compile(r"(?<!un)(?<!non.)acc|grappa|sense|asset", re.IGNORECASE)
_CORRECTIONS = ("gradwarp", "b1", "n3", "scaled")
_SECOND_CHOICE = re.compile(r"repeat|mpr-r|scaled.2", re.IGNORECASE)
_VISIT_DAYS = 90  # a failed scan is repeated under the same visit code; later phases reuse codes

LeftOut = list[tuple[str, str]]


@dataclass
class AdniScan:
    image: str
    subject: str
    id: str
    day: datetime.date | None
    description: str
    time: str = ""
    modality: str = "MRI"
    visit: str = ""
    group: str = ""
    sex: str = ""
    age: float = float("nan")
    columns: dict[str, str] = field(default_factory=dict)  # that the user added to the collection

    @property
    def date(self) -> datetime.date:
        assert self.day, "scans without a date are left out first"
        return self.day

    @property
    def is_t1(self) -> bool:
        return bool(_T1.search(self.description)) and not _NOT_T1.search(self.description)


def find(root: Path, left_out: LeftOut) -> tuple[list[AdniScan], list[Path]]:
    """The scans and the tables under `root`."""
    scans, tables = [], []
    for folder, names in tree.walk(root):
        tables += [folder / name for name in tree.ending(names, SUFFIXES)]
        images = {folder / name: name for name in tree.ending(names, tree.VOLUMES)}
        if series := tree.ending(names, DICOMS):
            images[folder] = series[0]
        for path, name in images.items():
            image = path.relative_to(root).as_posix()
            text = f"{folder.relative_to(root.parent).as_posix()}/{name}"
            subjects = {subject.upper() for subject in SUBJECT.findall(text)}
            if len(subjects) != 1:
                left_out.append((image, "its path does not name one ADNI subject"))
                continue
            ids, dated = _IMAGE_ID.findall(text), _DATED_FOLDER.search(text)
            day = cells.parse_date(dated[2], cells.DAY_FIRST) if dated else None
            description, time = (dated[1], dated[3]) if dated else (name, "")
            image_id = ids[-1] if ids else ""
            scans.append(AdniScan(image, subjects.pop(), image_id, day, description, time))
        for name in tree.ending(names, (".zip",)):
            left_out.append(((folder / name).relative_to(root).as_posix(), "an unopened archive"))
    return scans, tables


def join(scans: Sequence[AdniScan], collections: Iterable[Table], left_out: LeftOut) -> None:
    """Fill in what the collection tables say of each scan."""
    by_id = defaultdict(list)
    for scan in scans:
        by_id[scan.id].append(scan)
    seen: dict[str, tuple[str, tuple[str, ...]]] = {}
    problems = []
    for table in collections:
        for number, row in _rows(table, dated=any(scan.day is None for scan in scans)):
            image_id, where = row["id"], f"{table.path.name}, row {number}"
            facts = (row["subject"], row["group"])
            first, said = seen.setdefault(image_id, (where, facts))
            if not image_id.isdigit():
                left_out.append((where, f"not an image ID: '{row['id']}'"))
            elif said != facts:
                problems.append(
                    f"{where}: I{image_id} is {' '.join(facts)}, but {' '.join(said)} in {first}"
                )
            elif first == where and image_id not in by_id:
                left_out.append((where, f"listed but not in the download: I{image_id}"))
            elif first == where:
                problems += [
                    f"{where}: I{image_id} belongs to {row['subject']}, but is {scan.image}"
                    for scan in by_id[image_id]
                    if scan.subject != row["subject"]
                ]
                for scan in by_id[image_id]:
                    _fill(scan, row)
    if problems:
        raise DataError.listing("The collection table has conflicting rows", problems)
    # A version of a scan that no table lists may be the one that its visit keeps.
    listed = {(scan.subject, scan.day): scan for scan in scans if scan.group}
    for scan in scans:
        if not scan.group and (twin := listed.get((scan.subject, scan.day))):
            scan.group, scan.sex, scan.age = twin.group, twin.sex, twin.age
            scan.columns = twin.columns


def visits(scans: Iterable[AdniScan]) -> Iterator[list[list[AdniScan]]]:
    """Each person's visits by date, each with its best scan first."""
    people: dict[str, list[list[AdniScan]]] = defaultdict(list)
    for scan in sorted(scans, key=lambda scan: (scan.subject, scan.day, scan.image)):
        own = people[scan.subject]
        same = next((visit for visit in own if any(_together(s, scan) for s in visit)), None)
        if same is None:
            own.append([scan])
        else:
            same.append(scan)
    for own in people.values():
        yield [_best_first(visit) for visit in own]


def _rows(table: Table, dated: bool) -> Iterator[tuple[int, dict]]:
    table.require(["Subject", "Group"])
    rows = pd.DataFrame(
        {name.lower(): table.values(name) if name in table else "" for name in COLLECTION[1:]}
    )
    for name in ("subject", "group", "sex", "modality"):
        rows[name] = rows[name].str.upper()
    rows["id"] = table[IMAGE_ID].map(cells.code).str.lstrip("Ii")
    rows["age"], problems = table.numbers(rows["age"].rename("Age"))
    if dated and "Acq Date" in table:
        rows["day"], wrong = table.dates(table.values("Acq Date"))
        problems += wrong
    table.refuse(problems)
    standard = set(map(column_key, (*COLLECTION, "Type", "Acq Date", "Format", "Downloaded")))
    added = {name: table.raw(name) for name in table.titles() if column_key(name) not in standard}
    rows["columns"] = [{name: added[name][i] for name in added} for i in range(len(rows))]
    return zip(rows.index, rows.to_dict("records"), strict=True)


def _fill(scan: AdniScan, row: dict) -> None:
    scan.group, scan.visit, scan.sex = row["group"], row["visit"].casefold(), row["sex"]
    scan.description = row["description"] or scan.description
    scan.columns = row["columns"]
    scan.modality = row["modality"] or scan.modality
    if row["age"] > 0:
        scan.age = row["age"]
    if scan.day is None and pd.notna(row.get("day")):
        scan.day = row["day"].date()


def _together(earlier: AdniScan, later: AdniScan) -> bool:
    days = (later.date - earlier.date).days
    return days == 0 or (days <= _VISIT_DAYS and earlier.visit == later.visit != "")


def _best_first(visit: Sequence[AdniScan]) -> list[AdniScan]:
    first_id: dict[str, int] = {}
    for scan in sorted(visit, key=lambda scan: int(scan.id or 0)):
        first_id.setdefault(scan.description, int(scan.id or 0))

    def preference(scan: AdniScan) -> tuple:
        text = scan.description
        series = _SERIES_ID.findall(scan.image)
        return (
            not scan.is_t1,
            bool(_REFORMAT.search(text)),
            -sum(step in text.lower() for step in _CORRECTIONS),
            bool(_NO_DISTORTION_CORRECTION.search(text)),
            bool(_SECOND_CHOICE.search(text)),
            # The first acquisition. Where the times are equal, the protocol's order tells.
            (scan.day, scan.time, bool(_ACCELERATED.search(text))),
            not scan.image.lower().endswith(tree.VOLUMES),  # NIfTI before DICOM
            (int(series[-1]) if series else 0, first_id[text]),
            -int(scan.id or 0),  # the newest processing of one series
        )

    return sorted(visit, key=preference)
