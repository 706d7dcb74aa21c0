"""What ADNIMERGE, DXSUM, PTDEMOG and APOERES say of the people in a download."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

import pandas as pd

from fedad.data import cells
from fedad.data.tables import Problem, Table, read_table
from fedad.errors import DataError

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
_GENOTYPES = {f"{a}/{b}": float((a + b).count("4")) for a in "234" for b in "234"}
_MISSING = (-1, -4)  # never a date, a diagnosis or an age, whatever data.missing says of features
_YEAR = 365.25


@dataclass(frozen=True)
class Visit:
    day: date
    diagnosis: str
    phase: str
    table: Table
    row: int

    def __str__(self) -> str:
        return f"{self.diagnosis} in {self.table.path.name}, row {self.row}"


def kind_of(path: Path) -> str | None:
    """Which clinical table this is. Each comes with a data dictionary of nearly the same name."""
    name = path.name.upper()
    return None if "DICT" in name else next((kind for kind in KINDS if kind in name), None)


class Clinical:
    """Faults in rows about other people are no reason to stop."""

    def __init__(self, paths: Iterable[Path], subjects: Collection[str], missing: Collection):
        self._subjects, self._missing = subjects, (*_MISSING, *missing)
        self.visits: dict[str, list[Visit]] = defaultdict(list)
        self.tables: dict[str, list[Table]] = defaultdict(list)
        for path in paths:
            if kind := kind_of(path):
                table = read_table(path, ("PTID", "RID", "EXAMDATE", "PTGENDER", "GENOTYPE"))
                self.tables[kind].append(table)
                if kind in ("ADNIMERGE", "DXSUM"):
                    self._read_visits(table, "DX" if kind == "ADNIMERGE" else "DIAGNOSIS")

    def nearest(self, subject: str, day: date, wanted: Callable[[Visit], object]) -> list[Visit]:
        """The `wanted` visits on the date nearest `day`; the earlier date, if two are as near."""
        visits = list(filter(wanted, self.visits[subject]))
        best = min((visit.day for visit in visits), key=lambda d: (abs(d - day), d), default=None)
        return [visit for visit in visits if visit.day == best]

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
            since_1970 = (days - pd.Timestamp(0)).dt.days / _YEAR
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

    def _read_visits(self, table: Table, column: str) -> None:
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
        for row, day in days.dropna().items():
            if row in people:
                visit = Visit(day.date(), diagnoses.get(row, ""), phases[row], table, row)
                self.visits[people[row]].append(visit)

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
    return round((day - date(1970, 1, 1)).days / _YEAR - birth, 1)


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
