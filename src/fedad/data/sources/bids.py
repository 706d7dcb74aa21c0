"""`data=bids`: the T1-weighted scans of a BIDS data set, with or without sessions."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from fedad.config.data import Data
from fedad.data import cells
from fedad.data.feature_columns import CHOOSE_FEATURES, read_features
from fedad.data.people import some
from fedad.data.sources import labels, tree
from fedad.data.sources.adni_clinical import SEXES
from fedad.data.sources.listing import Listing
from fedad.data.tables import Problem, Table, column_key, read_table
from fedad.errors import DataError

_DIAGNOSES = ("diagnosis", "diagnosis_sc", "diagnosis_bl")
_LABELS = (*_DIAGNOSES, "dx", "group", "label")
_FIRST_SESSION = re.compile(r"bl|sc|test|(base|screen|pre|initial|first)\D*")
BARRED = {**dict.fromkeys(_LABELS, "the label"), "participant_id": "an ID", "session_id": "an ID"}


@dataclass(frozen=True)
class Row:
    """A person's or a session's row: its values by column key, and where it is."""

    values: Mapping[str, str]
    where: str
    label: str = ""

    def get(self, name: str) -> str:
        return self.values.get(column_key(name), "")


_NO_ROW = Row({}, "")


def read(data: Data) -> Listing:
    root = tree.root_of(data)
    names = [data.columns.site or "site", *data.features, "age_bl"]
    path = tree.table_of(data) or root / "participants.tsv"
    table = read_table(path, [data.columns.subject, data.columns.label, *names])
    table.require([data.columns.subject], "Name the right one with data.columns.subject=NAME.")
    if data.columns.site not in (None, "site"):
        table.require([data.columns.site], "Name the right one with data.columns.site=NAME.")
    visits = {
        found.parent: read_table(found, ["session_id", data.columns.label, *names])
        for found in root.glob("sub-*/sub-*_sessions.tsv")
    }
    columns = {title for own in (table, *visits.values()) for title in own.header}
    everything = Table(path, sorted(columns), {}, table.separator)
    titles = _label_columns(everything, data)
    people = _rows(table, data.columns.subject, "sub-", names, titles)

    left_out: list[tuple[str, str]] = []
    records, sources, undiagnosed = [], [], set()
    for folder in sorted(filter(Path.is_dir, root.glob("sub-*"))):
        person = people.pop(_key(folder.name, "sub-"), _NO_ROW)
        own = visits.get(folder)
        sessions = _rows(own, "session_id", "ses-", names, titles) if own else {}
        diagnosed = [name for name, row in sessions.items() if row.label]
        for session, image in _scans(root, folder, data, left_out):
            label, reason = _label(person, sessions, session, data)
            if diagnosed and session not in diagnosed:
                undiagnosed.add(image)
            site = person.get(data.columns.site) if data.columns.site else ""
            records.append((image, folder.name, site, label, reason))
            sources.append((sessions.get(session, _NO_ROW), person, session))
    left_out += [(row.where, "listed but has no folder") for row in people.values()]
    if not records:
        raise DataError(f"Found no sub-*/anat/*_T1w.nii.gz, with or without ses-*, in {root}.")

    rows = pd.DataFrame(records, columns=["image", "subject", "site", "label", "reason"], dtype=str)
    features, problems = _features(everything, sources, data)
    listing = Listing(root, rows, features, problems=problems, left_out=left_out)
    listing.leave_out(rows["reason"])
    if borrowed := [image for image in listing.rows["image"] if image in undiagnosed]:
        listing.notes.append(
            "Scans whose session has no diagnosis, labelled by the person's nearest session: "
            + some(Path(image).name for image in borrowed)
        )
    return listing


def _label_columns(everything: Table, data: Data) -> Sequence[str]:
    """Names that mean one thing. `group` beside `diagnosis` is another, and must fill no gap."""
    wanted = data.columns.label
    found = everything.first(*(_LABELS if wanted == _LABELS[0] else [wanted]))
    if found is None:
        raise DataError(
            f"Neither {everything.path} nor a sessions table has a column named {wanted}. Name the "
            f"label with data.columns.label=NAME. The columns are: {', '.join(everything.header)}"
        )
    return _DIAGNOSES if wanted == _LABELS[0] and found in _DIAGNOSES else [found]


def _key(name: str, prefix: str) -> str:
    return name.casefold().removeprefix(prefix)


def _rows(
    table: Table, id_column: str, prefix: str, names: Sequence[str], label_columns: Sequence[str]
) -> dict[str, Row]:
    title = table.first(*label_columns)
    stated = table.values(title).to_dict() if title else {}
    columns = {column_key(name): table.values(name).tolist() for name in names if name in table}
    rows: dict[str, Row] = {}
    problems = []
    for position, (number, name) in enumerate(table[id_column].items()):
        values = {key: column[position] for key, column in columns.items()}
        row = Row(values, f"{table.path.name}, row {number}", stated.get(number, ""))
        first = rows.setdefault(_key(name, prefix), row)
        if not name:
            problems.append((number, f"has no {id_column}"))
        elif (first.values, first.label) != (values, row.label):
            problems.append((number, f"{name} conflicts with {first.where}"))
    table.refuse(problems)
    return rows


def _scans(
    root: Path, folder: Path, data: Data, left_out: list[tuple[str, str]]
) -> Iterator[tuple[str, str]]:
    """One scan for each of a person's sessions, earliest first."""
    visits = sorted(filter(Path.is_dir, folder.glob("ses-*")), key=_session_order)
    left_out += [
        (path.relative_to(root).as_posix(), "not in a folder named ses-*")
        for path in sorted(folder.glob("*/anat/*_T1w.nii*"))
        if path.parents[1] not in visits
    ]
    found = False
    for visit in [folder, *visits] if (folder / "anat").is_dir() or not visits else visits:
        names = [path.name for path in visit.glob("anat/sub-*_T1w.nii*")]
        # The plainest name first, then the lowest run. A phase image shows no anatomy.
        ranked = sorted(
            tree.ending(names, tree.NIFTI), key=lambda n: ("part-phase" in n, len(n), n)
        )
        images = [(visit / "anat" / name).relative_to(root).as_posix() for name in ranked]
        if not images:
            left_out.append((visit.relative_to(root).as_posix(), "no T1w scan"))
        elif found and data.visits == "baseline":
            left_out += [(image, "not the baseline visit") for image in images]
        else:
            found = True
            kept = f"another scan of the same visit is used: {ranked[0]}"
            left_out += [(image, kept) for image in images[1:]]
            yield "" if visit == folder else _key(visit.name, "ses-"), images[0]


def _session_order(folder: Path) -> tuple[float, str]:
    time = _time(_key(folder.name, "ses-"))
    return math.inf if time is None else time, folder.name


def _time(session: str) -> float | None:
    """A session's place in time, as far as its name tells."""
    if _FIRST_SESSION.fullmatch(session):
        return -1
    return int(number[0]) if (number := re.search(r"\d+", session)) else None


def _label(person: Row, sessions: Mapping[str, Row], session: str, data: Data) -> tuple[str, str]:
    """The session's diagnosis, else the nearest session's, else the person's; or why none."""
    known = {name: row.label for name, row in sessions.items() if row.label}
    times = {name: time for name in known if (time := _time(name)) is not None}
    now = _time(session)
    if session in known:
        label = known[session]
    elif times and now is not None:
        label = known[min(times, key=lambda name: (abs(times[name] - now), times[name]))]
    elif len(set(known.values())) > 1:
        return "", "no label: its session has none, and the person's other sessions disagree"
    else:
        label = next(iter(known.values()), person.label)
    if not label:
        unlisted = person is _NO_ROW
        return "", f"no label: {'not in the participants table' if unlisted else person.where}"
    return labels.regroup(label, person.label.upper(), data.groups)


def _features(
    everything: Table, sources: Sequence[tuple[Row, Row, str]], data: Data
) -> tuple[pd.DataFrame, list[Problem]]:
    """Each value comes from the scan's session if it is there, else from the person's row."""
    features, problems = pd.DataFrame(index=range(len(sources))), []
    has_baseline_age = "age_bl" in everything
    needed = [n for n in data.features if not (column_key(n) == "age" and has_baseline_age)]
    everything.require(needed, CHOOSE_FEATURES)
    for name in data.features:
        found = [_value(name, *source) for source in sources]
        texts = {index: [text] for index, (text, _) in enumerate(found)}
        column = Table(everything.path, [name], texts, everything.separator)
        values, wrong = read_features(column, [name], data.categorical, data.missing)
        features[name] = values[name]
        problems += [(index, f"in {found[index][1]}, {problem}") for index, problem in wrong]
    return features, problems


def _value(name: str, own: Row, person: Row, session: str) -> tuple[str, str]:
    row = own if own.get(name) else person
    text = row.get(name)
    if column_key(name) == "sex":
        text = SEXES.get(text.upper(), text)
    elif column_key(name) == "age" and text:
        text = text.removesuffix("+")  # BIDS caps ages at "89+"
    elif column_key(name) == "age":
        # Clinica names a session by the months since baseline.
        months = re.fullmatch(r"m(\d+)|()", session)
        if not (baseline := cells.readings(person.get("age_bl"))):
            text = person.get("age_bl")  # empty, or to be refused
        elif months:
            text = f"{min(baseline.values()) + int(months[1] or 0) / 12:.1f}"
    return text, row.where
