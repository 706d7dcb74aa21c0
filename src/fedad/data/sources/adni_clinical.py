"""What ADNIMERGE, DXSUM, PTDEMOG and APOERES say of the people in a download."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from fedad.data import cells
from fedad.data.sources.adni_scans import AdniScan
from fedad.data.sources.timeline import OTHER_DEMENTIA, YEAR, Diagnosis
from fedad.data.tables import Problem, Table, read_table
from fedad.errors import DataError
from fedad.notes import Note

KINDS = ("ADNIMERGE", "DXSUM", "PTDEMOG", "APOERES")
SEXES = {"M": "M", "MALE": "M", "F": "F", "FEMALE": "F"}

_DIAGNOSES = {
    "DX": {"CN": "CN", "NL": "CN", "MCI": "MCI", "DEMENTIA": "AD", "AD": "AD"},
    "DIAGNOSIS": {"1": "CN", "2": "MCI", "3": "AD", "CN": "CN", "MCI": "MCI", "DEMENTIA": "AD"},
    # Older exports of DXSUM have a column for each phase.
    "DXCURREN": {"1": "CN", "2": "MCI", "3": "AD"},
    "DXCHANGE": {
        change: state
        for state, changes in {"CN": "179", "MCI": "248", "AD": "356"}.items()
        for change in changes
    },
}
_EXPECTED = ("PTID", "RID", "EXAMDATE", "PTGENDER", "GENOTYPE")
_GENOTYPES = {f"{a}/{b}": float((a + b).count("4")) for a in "234" for b in "234"}
MISSING = (-1, -4)  # ADNI's codes, in every column that cannot be negative


@dataclass(frozen=True)
class Visit:
    """A row of ADNIMERGE or DXSUM. `entered` is when it was typed in; `cause` is a dementia's."""

    subject: str
    day: date | None
    entered: date | None
    code: str
    phase: str
    diagnosis: str
    cause: str
    table: Table
    row: int


def kind_of(path: Path) -> str | None:
    """Which clinical table this is. Each comes with a data dictionary of nearly the same name."""
    name = path.name.upper()
    return None if "DICT" in name else next((kind for kind in KINDS if kind in name), None)


class Clinical:
    """The clinical tables. Faults in rows about people without a scan are no reason to stop."""

    def __init__(self, paths: Iterable[Path], subjects: Collection[str], missing: Collection):
        self._subjects, self._missing = subjects, (*MISSING, *missing)
        self.visits: dict[str, list[Visit]] = defaultdict(list)
        self.tables: dict[str, list[Table]] = defaultdict(list)
        self.notes: list[Note] = []
        for path in paths:
            if not (kind := kind_of(path)):
                continue
            # ADNI4's remote cohort has tables of the same names, and people who are never scanned.
            is_remote = bool(re.search(r"(?<![A-Z])RMT(?![A-Z])", path.name.upper()))
            table = None if is_remote else read_table(path, _EXPECTED)
            if table is None or table.first("PTID", "RID", "ADNIOnlineID") == "ADNIOnlineID":
                self.notes.append(Note("Tables of the remote cohort, not used", [path.name]))
                continue
            self.tables[kind].append(table)
            if kind in ("ADNIMERGE", "DXSUM"):
                for visit in self._read_visits(table, "DX" if kind == "ADNIMERGE" else "DIAGNOSIS"):
                    self.visits[visit.subject].append(visit)

    def date_visits(self, scans: Sequence[AdniScan]) -> None:
        """Give an undated visit the date that its code has elsewhere, or else its date of entry."""
        coded = defaultdict(list)
        for scan in scans:
            coded[scan.subject, scan.visit.upper()].append(("", scan.day))
        for visit in chain.from_iterable(self.visits.values()):
            coded[visit.subject, visit.code].insert(0, (visit.phase, visit.day))
        found: list[str] = []
        lost: list[str] = []
        for subject, visits in self.visits.items():
            for position, visit in enumerate(visits):
                if visit.day is None:
                    day = _match(visit, coded[subject, visit.code] if visit.code else [])
                    visits[position] = replace(visit, day=day)
                    if visit.diagnosis:
                        (found if day else lost).append(f"{visit.table.path.name}, row {visit.row}")
        if found:
            self.notes.append(Note("Diagnoses dated by their visit code or date of entry", found))
        if lost:
            self.notes.append(Note("Diagnoses without any date, not used", lost, important=True))

    def by_distance(self, subject: str, day: date) -> list[tuple[int, Visit]]:
        """The dated visits with their days after `day`: nearest first, and of two the earlier."""
        visits = [((one.day - day).days, one) for one in self.visits[subject] if one.day]
        return sorted(visits, key=lambda pair: (abs(pair[0]), pair[0]))

    def diagnoses(self, subject: str) -> list[Diagnosis]:
        """Only DXSUM names a dementia's cause, so other rows take it from the nearest that does."""
        found = []
        for visit in self.visits[subject]:
            if visit.day and (label := visit.diagnosis):
                if label == "AD":
                    stated = (v.cause for _, v in self.by_distance(subject, visit.day) if v.cause)
                    label = visit.cause or next(stated, label)
                where = f"{visit.table.path.name}, row {visit.row}"
                found.append(Diagnosis(visit.day.toordinal(), label, where))
        return found

    def groups(self) -> dict[str, str]:
        return self._facts("ADNIMERGE", "DX_bl", lambda table: (self._text(table, "DX_bl"), []))

    def sexes(self) -> dict[str, str]:
        codes = {**SEXES, "1": "M", "2": "F"}

        def read(table: Table) -> tuple[pd.Series, list[Problem]]:
            return _decode(self._text(table, "PTGENDER"), codes, "1, 2, Male or Female")

        return self._facts("PTDEMOG", "sex", read) | self._facts("ADNIMERGE", "sex", read)

    def apoe4(self) -> dict[str, float]:
        def genotypes(table: Table) -> tuple[pd.Series, list[Problem]]:
            table.require(["APGEN1", "APGEN2"] if "APGEN1" in table else ["GENOTYPE"])
            text = self._text(table, "GENOTYPE")
            pair = self._text(table, "APGEN1") + "/" + self._text(table, "APGEN2")
            text = text.mask((text == "") & pair.isin(list(_GENOTYPES)), pair)
            return _decode(text, _GENOTYPES, "a pair like 3/4 (spreadsheets make dates of those)")

        def counts(table: Table) -> tuple[pd.Series, list[Problem]]:
            return _decode(self._text(table, "APOE4"), {"0": 0.0, "1": 1.0, "2": 2.0}, "0, 1 or 2")

        found = self._facts("APOERES", "APOE4", genotypes)
        return found | self._facts("ADNIMERGE", "APOE4", counts)

    def births(self, kind: str) -> dict[str, float]:
        """When each was born, for `age`. ADNIMERGE's AGE is at baseline, whatever the row."""

        def from_baseline(table: Table) -> tuple[pd.Series, list[Problem]]:
            ages, problems = table.numbers(self._text(table, "AGE"))
            days, wrong = table.dates(self._text(table, "EXAMDATE_bl"))
            if "EXAMDATE_bl" not in table:
                at_baseline = self._text(table, "VISCODE") == "BL"
                days = table.dates(self._text(table, "EXAMDATE"))[0].where(at_baseline)
            since_1970 = (days - pd.Timestamp(0)).dt.days / YEAR
            return since_1970 - ages, problems + wrong

        def from_birth(table: Table) -> tuple[pd.Series, list[Problem]]:
            both = self._text(table, "PTDOB") + " " + self._text(table, "PTDOBYY")
            return both.map(_birth), []

        # Sources differ by a few months, which is no conflict.
        read = from_baseline if kind == "ADNIMERGE" else from_birth
        return self._facts(kind, "the date of birth", read, tolerance=1.0)

    def _facts(
        self,
        kind: str,
        what: str,
        read: Callable[[Table], tuple[pd.Series, list[Problem]]],
        tolerance: float | None = None,
    ) -> dict[str, Any]:
        """One value a person, from rows that must agree."""
        found: dict[str, tuple[Any, str]] = {}
        for table in self.tables[kind]:
            people = self._people(table)
            values, problems = read(table)
            problems = [problem for problem in problems if problem[0] in people]
            for row, value in values[values.notna() & (values != "")].items():
                if row not in people:
                    continue
                first, where = found.setdefault(
                    people[row], (value, f"{table.path.name}, row {row}")
                )
                if abs(value - first) > tolerance if tolerance else value != first:
                    problems.append((row, f"{what} of {people[row]} conflicts with {where}"))
            table.refuse(problems)
        return {subject: value for subject, (value, _) in found.items()}

    def _read_visits(self, table: Table, column: str) -> Iterator[Visit]:
        names = [name for name in _DIAGNOSES if name in table]
        table.require(["EXAMDATE", *(names or [column])])
        people = self._people(table)
        days, problems = table.dates(table.values("EXAMDATE", self._missing))
        diagnoses: dict[int, str] = {}
        for name in reversed(names):
            # Early releases write a conversion as "MCI to Dementia".
            text = self._text(table, name).str.replace(r".* TO ", "", regex=True)
            decoded, wrong = _decode(text, _DIAGNOSES[name], "a diagnosis that ADNI uses")
            diagnoses |= decoded.dropna().to_dict()
            problems += wrong
        table.refuse(problem for problem in problems if problem[0] in people)
        phases = self._text(table, table.first("COLPROT", "PHASE") or "PHASE").to_dict()
        codes = self._text(table, table.first("VISCODE2", "VISCODE") or "VISCODE").to_dict()
        due_to, other = (self._text(table, name).to_dict() for name in ("DXDDUE", "DXOTHDEM"))
        is_ad = self._text(table, "DXAD").to_dict()
        examined = days.dropna().dt.date.to_dict()
        entered = {}
        if "USERDATE" in table and any(row not in examined for row in people):
            entered = table.dates(table.values("USERDATE", self._missing))[0].dropna().dt.date
        for row, subject in people.items():
            diagnosis, cause = diagnoses.get(row, ""), ""
            if other[row] in ("1", "YES") or re.match(r"2$|.*OTHER", due_to[row]):
                cause = OTHER_DEMENTIA if diagnosis in ("AD", "") else ""
            elif diagnosis == "AD" and (due_to[row] or is_ad[row] in ("1", "YES")):
                cause = "AD"
            when = examined.get(row), entered.get(row)
            yield Visit(
                subject, *when, codes[row], phases[row], cause or diagnosis, cause, table, row
            )

    def _people(self, table: Table) -> dict[int, str]:
        """The subject of each row that is about someone in the download."""
        if table.first("PTID", "RID") is None:
            raise DataError(f"{table.path} has neither a PTID nor a RID column.")
        roster = {subject.rpartition("_")[2].lstrip("0"): subject for subject in self._subjects}
        rids = self._text(table, "RID")
        wrong = rids[~rids.str.fullmatch(r"\d*")]
        table.refuse((row, f"RID is '{rid}', not a whole number") for row, rid in wrong.items())
        named = zip(table.rows, self._text(table, "PTID"), rids, strict=True)
        people = {row: ptid or roster.get(rid.lstrip("0"), "") for row, ptid, rid in named}
        return {row: subject for row, subject in people.items() if subject in self._subjects}

    def _text(self, table: Table, name: str) -> pd.Series:
        """A column in upper case, empty if the table lacks it."""
        if name not in table:
            return pd.Series("", index=list(table.rows), dtype=str, name=name)
        column = table.values(name, self._missing)
        return column.map({text: cells.code(text).upper() for text in set(column)})


def age(birth: float, day: date) -> float:
    return round((day - date(1970, 1, 1)).days / YEAR - birth, 1)


def _match(visit: Visit, others: Sequence[tuple[str, date | None]]) -> date | None:
    """The day of an undated visit, from the phases and days of others that have its code.

    Later phases use the codes again, so those days must agree, and suit the date of entry.
    """
    days = [
        day for phase, day in others if day and (phase == visit.phase or "" in (phase, visit.phase))
    ]
    if visit.entered:
        days = [day for day in days if -90 <= (visit.entered - day).days <= YEAR]
    return days[0] if days and (max(days) - min(days)).days <= 90 else visit.entered


def _birth(text: str) -> float | None:
    """Years from 1970 to the middle of the month, or of the year when that is all there is."""
    if found := re.match(r"(\d\d?)/(\d{4})\b", text):
        return int(found[2]) + (int(found[1]) - 0.5) / 12 - 1970
    found = re.search(r"\d{4}", text)
    return int(found[0]) + 0.5 - 1970 if found else None


def _decode(
    column: pd.Series, codes: Mapping[str, object], expected: str
) -> tuple[pd.Series, list[Problem]]:
    decoded = column.map({text: codes.get(text) for text in set(column)})
    wrong = column[decoded.isna() & (column != "")]
    return decoded, [
        (row, f"{column.name} is '{text}', not {expected}") for row, text in wrong.items()
    ]
