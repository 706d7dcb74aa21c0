"""`data=bids`: the T1-weighted scans of a BIDS data set, with or without sessions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from fedad.config.data import Data, Task
from fedad.data import cells
from fedad.data.feature_columns import matches
from fedad.data.sources import bids_sessions, labels, timeline, tree
from fedad.data.sources.adni_clinical import SEXES
from fedad.data.sources.bids_tables import DIAGNOSES, LABELS, NO_ROW, Person, Row, read_people
from fedad.data.sources.listing import Listing
from fedad.data.sources.timeline import Diagnosis, Target
from fedad.data.tables import Table, column_key
from fedad.errors import DataError
from fedad.notes import Note

BARRED = {**dict.fromkeys(LABELS, "the label"), "participant_id": "an ID", "session_id": "an ID"}


@dataclass(frozen=True)
class BidsScan:
    image: str
    person: Person
    session: str

    @property
    def row(self) -> Row:
        return self.person.sessions.get(self.session, NO_ROW)

    @property
    def time(self) -> float | None:
        return self.person.clock.times.get(self.session)


def read(data: Data, task: Task) -> Listing:
    root = tree.root_of(data)
    left_out: list[tuple[str, str]] = []
    # For a number, or a follow-up that the user names, the label is a column like any other.
    is_column = task == "regression" or bool(data.columns.time)
    people, tables = read_people(root, data, is_column, left_out)
    files = {person.folder: _t1_files(person.folder) for person in people}
    # Among plain scans, a model would learn who was given contrast.
    all_contrast = all(bids_sessions.has_contrast(f.name) for own in files.values() for f in own)
    scans = [
        scan
        for person in people
        for scan in _scans(root, person, files[person.folder], data, all_contrast, left_out)
    ]
    if not scans:
        raise DataError.listing(
            f"Found no whole sub-*/anat/*_T1w.nii.gz, with or without ses-*, in {root}",
            [f"{name}: {reason}" for name, reason in left_out[:20]],
        )

    site = data.columns.site or "site"
    rows = pd.DataFrame(
        [(scan.image, scan.person.folder.name, scan.person.row.get(site)) for scan in scans],
        columns=["image", "subject", "site"],
        dtype=str,
    )
    outcomes = [_label(scan, data) for scan in scans]
    diagnoses = [one.label for one in outcomes] if task == "regression" else None
    listing = Listing(root, rows, _columns(scans, tables, diagnoses, data, task), left_out=left_out)
    if not is_column:
        if task == "survival":
            outcomes = [_conversion(scan, data) for scan in scans]
            rows["time"] = [one.time for one in outcomes]
        rows["label"] = [one.label for one in outcomes]
        listing.leave_out(pd.Series([one.reason for one in outcomes], dtype=str))
    kept = [scans[index] for index in listing.rows.index]
    borrowed = [Path(s.image).name for s in kept if not s.row.label and _diagnoses(s.person)]
    if borrowed and task == "classification":
        said = "Scans whose session has no diagnosis, labelled by the person's nearest session"
        listing.notes.append(Note(said, borrowed))
    return listing


def _t1_files(folder: Path) -> list[Path]:
    return [file for level in ("", "*/") for file in folder.glob(f"{level}anat/sub-*_T1w.nii*")]


def _scans(
    root: Path,
    person: Person,
    files: Sequence[Path],
    data: Data,
    allow_contrast: bool,
    left_out: list[tuple[str, str]],
) -> Iterator[BidsScan]:
    """One scan for each of a person's sessions, earliest first."""

    def relative(path: Path) -> str:
        return path.relative_to(root).as_posix()

    visits = [(name, person.visits[name]) for name in sorted(person.visits, key=person.clock.order)]
    if (person.folder / "anat").is_dir() or not visits:
        visits.insert(0, ("", person.folder))
    strays = (file for file in sorted(files) if file.parents[1] not in dict(visits).values())
    left_out += [(relative(file), "not in a folder named ses-*") for file in strays]
    best = ""
    for session, folder in visits:
        names = tree.ending([file.name for file in files if file.parents[1] == folder], tree.NIFTI)
        if not names:
            left_out.append((relative(folder), "no T1w scan"))
        is_later, kept = bool(best), ""
        for name, fault in bids_sessions.rank(names, allow_contrast):
            image = relative(folder / "anat" / name)
            if fault:
                left_out.append((image, fault))
            elif is_later and data.visits == "baseline":
                left_out.append((image, "not the baseline visit"))
            elif kept:
                left_out.append((image, f"another scan of the same visit is used: {kept}"))
            else:
                best = kept = name
                yield BidsScan(image, person, session)


def _diagnoses(person: Person) -> list[Diagnosis]:
    """Those of the sessions whose time is known."""
    return [
        Diagnosis(person.clock.times[name], row.label, row.where)
        for name, row in person.sessions.items()
        if row.label and name in person.clock.times
    ]


def _label(scan: BidsScan, data: Data) -> Target:
    """The session's diagnosis, else the nearest session's, else the person's."""
    person = scan.person
    stated = {row.label for row in person.sessions.values() if row.label}
    if scan.row.label:
        found = Target(scan.row.label)
    elif scan.time is not None and (diagnoses := _diagnoses(person)):
        within_days = data.within_days if person.clock.is_real else None
        found = timeline.label_at(scan.time, diagnoses, within_days)
    elif len(stated) > 1:
        found = Target(reason="no label: its session has none, and the other sessions disagree")
    elif label := next(iter(stated), person.row.label):
        found = Target(label)
    else:
        found = Target(reason=f"no label: {person.row.where or 'not in the participants table'}")
    label, reason = labels.regroup(found.label, person.row.label.upper(), data.groups)
    return Target(label, reason=found.reason or reason)


def _conversion(scan: BidsScan, data: Data) -> Target:
    person = scan.person
    if scan.time is None or not person.clock.is_real:
        return Target(reason="no time for its session: give each session an acq_time")
    if any(row.label and name not in person.clock.times for name, row in person.sessions.items()):
        return Target(reason="a diagnosis has no time: give each session an acq_time")
    # A plain diagnosis in participants.tsv may be the last one, which nobody knew at the scan.
    enrolled = next(filter(None, map(person.row.get, DIAGNOSES[1:])), "")
    found = timeline.conversion(scan.time, _diagnoses(person), enrolled, data.within_days)
    excluded = labels.regroup("MCI", person.row.label.upper(), data.groups)[1]
    return found._replace(reason=found.reason or excluded)


def _columns(
    scans: Sequence[BidsScan],
    tables: Sequence[Table],
    diagnoses: Sequence[str] | None,
    data: Data,
    task: Task,
) -> Table:
    """Every column of the participants and sessions tables, with a row per scan."""
    titles = {column_key(title): title for table in tables[::-1] for title in table.header if title}
    if "agebl" in titles:
        titles.setdefault("age", "age")
    columns, sources = {}, {}
    for key, title in titles.items():
        is_named = any(matches(name, title) for name in data.column_names)
        nearby = is_named and key != "age" and not matches(data.columns.time or "", title)
        rows = sources[key] = [_source(scan, key, nearby, data, task) for scan in scans]
        texts = [row.get(key) for row in rows]
        if key == "sex":
            texts = [SEXES.get(text.upper(), text) for text in texts]
        columns[title] = [_age(scan, task) for scan in scans] if key == "age" else texts
    if diagnoses and any(diagnoses) and not matches(data.columns.label, "diagnosis"):
        columns[titles.get("diagnosis", "diagnosis")] = [*diagnoses]

    def origin(name: str, index: int) -> str:
        return sources[column_key(name)][index].where if column_key(name) in sources else ""

    return Table.gather(tables[0].path, len(scans), columns, tables, origin)


def _source(scan: BidsScan, key: str, nearby: bool, data: Data, task: Task) -> Row:
    """The row that has a scan's value: its session's, a `nearby` session's, or the person's."""
    person = scan.person
    if scan.row.get(key):
        return scan.row
    if nearby and person.clock.is_real and scan.time is not None and not data.columns.time:
        others = [
            (abs(days), days, name)
            for name, row in person.sessions.items()
            if row.get(key) and name in person.clock.times
            for days in [round(person.clock.times[name] - scan.time)]
            if abs(days) <= (data.within_days or abs(days)) and (days <= 0 or task != "survival")
        ]
        if others:
            return person.sessions[min(others)[2]]
    return person.row


def _age(scan: BidsScan, task: Task) -> str:
    """The session's age, or the person's age at baseline plus the time since then."""
    person, clock = scan.person.row, scan.person.clock
    if own := scan.row.get("age"):
        return own.removesuffix("+")  # BIDS caps ages at "89+"
    baseline = (person.get("age") or person.get("age_bl")).removesuffix("+")
    numbers = cells.readings(baseline)
    if not numbers or not scan.session or (person.get("age") and task == "classification"):
        return baseline
    if (days := clock.since_baseline(scan.session)) is None:
        return baseline if person.get("age") else ""
    return f"{min(numbers.values()) + days / timeline.YEAR:.1f}"
