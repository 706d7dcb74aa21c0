"""What a BIDS data set's participants, sessions and scans tables say of each person."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedad.config.data import Data
from fedad.data import cells
from fedad.data.feature_columns import matches
from fedad.data.sources import bids_sessions, tree
from fedad.data.tables import Table, column_key, read_table
from fedad.errors import DataError

DIAGNOSES = ("diagnosis", "diagnosis_sc", "diagnosis_bl")
LABELS = (*DIAGNOSES, "dx", "group", "label")
_DATES = ("acq_time", "examination_date", "session_date", "date")


@dataclass(frozen=True)
class Row:
    """A person's or a session's row: its cells by column key, and where it is."""

    values: Mapping[str, str]
    where: str
    label: str = ""

    def get(self, name: str) -> str:
        return cells.value(self.values.get(column_key(name), ""))


NO_ROW = Row({}, "")


@dataclass(frozen=True)
class Person:
    """`sessions` are rows and `visits` are folders, both by the session's name without `ses-`."""

    folder: Path
    row: Row
    sessions: Mapping[str, Row]
    visits: Mapping[str, Path]
    clock: bids_sessions.Clock


def read_people(
    root: Path, data: Data, label_is_column: bool, left_out: list[tuple[str, str]]
) -> tuple[list[Person], list[Table]]:
    """Everybody who has a folder, and the tables, of which participants.tsv is the first."""
    names = [*data.column_names, "age_bl"]
    table = read_table(tree.table_of(data) or root / "participants.tsv", names)
    table.require([data.columns.subject], "Name the right one with data.columns.subject=NAME.")
    if data.columns.site not in (None, "site"):
        table.require([data.columns.site], "Name the right one with data.columns.site=NAME.")
    own_tables = {
        found.parent: read_table(found, ["session_id", *names])
        for found in sorted(root.glob("sub-*/sub-*_sessions.tsv"))
    }
    tables = [table, *own_tables.values()]
    titles = _label_columns(tables, LABELS[0] if label_is_column else data.columns.label)
    if not titles and not label_is_column:
        columns = sorted({title for own in tables for title in own.header})
        raise DataError(
            f"Neither {table.path} nor a sessions table has a column named {data.columns.label}. "
            f"Name the label with data.columns.label=NAME. The columns are: {', '.join(columns)}"
        )
    rows = _rows(table, data.columns.subject, "sub-", names, titles)
    folders = sorted(filter(Path.is_dir, root.glob("sub-*")))
    sessions = {f: _rows(own, "session_id", "ses-", names, titles) for f, own in own_tables.items()}
    visits = {
        folder: {_key(path.name, "ses-"): path for path in folder.glob("ses-*") if path.is_dir()}
        for folder in folders
    }
    dates = _dates(root, sessions, visits)
    people = []
    for folder in folders:
        own = sessions.get(folder, {})
        ages = {n: min(r.values()) for n in own if (r := cells.readings(own[n].get("age")))}
        known = [name for name in own if own[name].label or name in dates[folder]]
        clock = bids_sessions.clock({*visits[folder], *known, *ages}, dates[folder], ages)
        row = rows.pop(_key(folder.name, "sub-"), NO_ROW)
        people.append(Person(folder, row, own, visits[folder], clock))
    left_out += [(row.where, "listed but has no folder") for row in rows.values()]
    return people, tables


def _label_columns(tables: Sequence[Table], wanted: str) -> Sequence[str]:
    """Names that mean one thing. `group` beside `diagnosis` is another, and must fill no gap."""
    for name in LABELS if wanted == LABELS[0] else [wanted]:
        if any(name in table for table in tables):
            return DIAGNOSES if wanted == LABELS[0] and name in DIAGNOSES else [name]
    return []


def _key(name: str, prefix: str) -> str:
    return name.casefold().removeprefix(prefix)


def _rows(
    table: Table, id_column: str, prefix: str, names: Sequence[str], label_columns: Sequence[str]
) -> dict[str, Row]:
    """A repeated row must agree with the first in its label and in the columns in `names`."""
    label = table.first(*label_columns)
    named = [title for title in table.header if title and any(matches(n, title) for n in names)]
    titles = dict.fromkeys([*table.titles(), *named, *filter(None, [label])])
    columns = {column_key(title): table.raw(title) for title in titles}
    compared = [title for title in named if not matches(id_column, title)]
    rows: dict[str, Row] = {}
    problems = []
    ids = map(cells.tidy, table.raw(id_column))
    for position, (number, name) in enumerate(zip(table.rows, ids, strict=True)):
        values = {key: column[position] for key, column in columns.items()}
        stated = cells.value(values[column_key(label)]) if label else ""
        row = Row(values, f"{table.path.name}, row {number}", stated)
        first = rows.setdefault(_key(name, prefix), row)
        if not name:
            problems.append((number, f"has no {id_column}"))
        elif first.label != row.label or any(first.get(t) != row.get(t) for t in compared):
            problems.append((number, f"{name} conflicts with {first.where}"))
    table.refuse(problems)
    return rows


def _dates(
    root: Path,
    sessions: Mapping[Path, Mapping[str, Row]],
    visits: Mapping[Path, Mapping[str, Path]],
) -> dict[Path, dict[str, float]]:
    """Each session's time in days, from the sessions table or else from its scans table."""
    stated = {}
    for folder, own in visits.items():
        rows = sessions.get(folder, {})
        names = sorted({*rows, *own})
        for name in names if len(names) > 1 else ():
            row = rows.get(name, NO_ROW)
            if text := next(filter(None, map(row.get, _DATES)), ""):
                stated[folder, name] = text, row.where
            elif name in own and (scans := next(own[name].glob("sub-*_scans.tsv"), None)):
                table = read_table(scans, ["filename", "acq_time"])
                texts = table.raw("acq_time") if "acq_time" in table else ()
                if times := sorted(filter(None, map(cells.value, texts))):
                    stated[folder, name] = times[0], scans.name
    # One column for everybody, so that any date can show whether the day or the month comes first.
    texts, places = [text for text, _ in stated.values()], [where for _, where in stated.values()]
    column = Table.gather(root, len(texts), {"the date": texts}, origin=lambda _, i: places[i])
    days, problems = column.dates(column["the date"])
    if problems:
        raise DataError.listing(f"{root} cannot be used", [problem for _, problem in problems])
    dates: dict[Path, dict[str, float]] = {folder: {} for folder in visits}
    for (folder, name), text, day in zip(stated, texts, days, strict=True):
        time = re.search(r"[ T](\d\d?):(\d\d)", text)
        hours = int(time[1]) + int(time[2]) / 60 if time else 0
        dates[folder][name] = day.toordinal() + hours / 24
    return dates
