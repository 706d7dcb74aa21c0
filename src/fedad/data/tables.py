"""A table of text cells, and its columns as names, numbers or dates."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from fedad.data import cells, table_files
from fedad.errors import DataError

SUFFIXES = (".csv", ".tsv", *table_files.WORKBOOKS)

_PLAIN = re.compile(r"[-+0-9.eE]*")
_USUAL_GAPS = frozenset({"", "NA", "n/a", "N/A", "NaN", "nan"})

Problem = tuple[int, str]  # the row in the user's file, and what is wrong with it


@dataclass(frozen=True)
class Table:
    """Text cells. A column is a Series indexed by `rows`, the numbers that a spreadsheet shows.

    `marks` are the decimal marks that the file proves to be in use. A table gathered from several
    files has `origin`, which takes a column's name and a row and says where that cell came from.
    """

    path: Path
    header: Sequence[str]
    rows: Sequence[int]
    columns: Sequence[Sequence[str]]
    separator: str | None = None
    marks: frozenset[str] = frozenset()
    origin: Callable[[str, int], str] | None = None

    @classmethod
    def gather(
        cls,
        path: Path,
        count: int,
        columns: Mapping[str, Sequence[str]],
        sources: Collection["Table"] = (),
        origin: Callable[[str, int], str] | None = None,
    ) -> Self:
        """A table with `count` rows, numbered from 0, whose cells were copied from `sources`."""
        marks = frozenset(mark for table in sources for mark in table.marks)
        separator = next((table.separator for table in sources), None)
        return cls(path, [*columns], range(count), [*columns.values()], separator, marks, origin)

    def __contains__(self, name: str) -> bool:
        return column_key(name) in self._positions

    def __getitem__(self, name: str) -> pd.Series:
        return self._column(name, cells.tidy)

    def take(self, rows: Collection[int]) -> Self:
        """Only these rows."""
        if len(rows) == len(self.rows):
            return self
        at = self._index.get_indexer(pd.Index(rows)).tolist()
        return replace(self, rows=[*rows], columns=[[own[i] for i in at] for own in self.columns])

    def raw(self, name: str) -> Sequence[str]:
        """A column's cells, as they were written."""
        self.require([name])
        at = self._positions[column_key(name)]
        at = [i for i in at if self.header[i] == name] or at
        if at[1:] and len({tuple(map(cells.value, self.columns[i])) for i in at}) > 1:
            raise DataError(f"{self.path} has {len(at)} different columns named '{name}'.")
        return self.columns[at[0]]

    def titles(self) -> list[str]:
        """The names that belong to one column only."""
        return [self.header[at[0]] for key, at in self._positions.items() if key and len(at) == 1]

    def paths(self, name: str) -> pd.Series:
        """A column of file names, whose inner spaces and accents must stay as they are."""
        column = self._column(name, lambda text: text.strip().replace("\\", "/"))
        return column.mask(self.values(name) == "", "")

    def first(self, *names: str) -> str | None:
        """The first of `names` that is a column."""
        return next((name for name in names if name in self), None)

    def require(self, names: Iterable[str], *advice: str) -> None:
        if absent := [name for name in dict.fromkeys(names) if name not in self]:
            # Age is spelled much like image, and is never what was meant.
            known = [t for t in self.header if "image" not in absent or cells.fold(t) != "age"]
            problems = [f"'{name}'.{cells.suggestion(name, known)}" for name in absent]
            titles = ", ".join(title[:40] for title in self.header[:60] if title)
            raise DataError.listing(
                f"{self.path} has no column named",
                [*problems, f"Its columns are: {titles}", *advice],
            )

    def values(self, name: str, missing: Collection[object] = ()) -> pd.Series:
        """A column, with every spelling of a missing value made empty."""
        codes = {cells.key(str(code)) for code in missing}
        return self._column(
            name, lambda text: "" if codes and cells.key(text) in codes else cells.value(text)
        )

    def plain_numbers(self, name: str, missing: Collection[object] = ()) -> np.ndarray | None:
        """A shortcut for `numbers(values(...))`; None unless every cell is like `-1.5` or empty."""
        texts = self.raw(name)
        joined = "".join(set(texts) - _USUAL_GAPS)
        if self.marks == {","} and "." not in joined:
            texts, joined = [text.replace(",", ".") for text in texts], joined.replace(",", ".")
        elif "," in self.marks and "." in joined:
            return None
        if not _PLAIN.fullmatch(joined):
            return None
        try:
            numbers = np.array([np.nan if text in _USUAL_GAPS else float(text) for text in texts])
        except ValueError:
            return None
        codes = [code for text in missing for code in cells.readings(str(text)).values()]
        numbers[np.isin(numbers, codes)] = np.nan
        return None if np.isinf(numbers).any() else numbers

    def numbers(self, column: pd.Series) -> tuple[pd.Series, list[Problem]]:
        """The floats in a column from `values`, and the cells that hold something else."""
        numbers, wrong = {}, {}
        for text in set(column) - {""}:
            fits = cells.readings(text)
            if len(set(fits.values())) == 1:
                numbers[text] = next(iter(fits.values()))
        if doubtful := set(column) - set(numbers) - {""}:
            mark = self._decimal_mark(column)
            for text in doubtful:
                fits = cells.readings(text)
                if not fits:
                    wrong[text] = "which is not a number"
                elif mark:
                    numbers[text] = fits[mark]
                else:
                    wrong[text] = f"which may be {min(fits.values()):g} or {max(fits.values()):g}"
                    wrong[text] += ": save numbers without a thousands separator"
        return column.map(numbers).astype(float), self._problems(column, wrong)

    def dates(self, column: pd.Series) -> tuple[pd.Series, list[Problem]]:
        """The dates in a column from `values`. Its own cells must show if the day comes first."""
        texts = set(column) - {""}
        day_first = {text: cells.parse_date(text, cells.DAY_FIRST) for text in texts}
        month_first = {text: cells.parse_date(text, cells.MONTH_FIRST) for text in texts}
        proofs = [
            reading
            for reading, other in ((day_first, month_first), (month_first, day_first))
            if any(reading[text] and not other[text] for text in texts)
        ]
        dates, wrong = {}, {}
        for text in texts:
            fits = {reading[text] for reading in proofs or (day_first, month_first)} - {None}
            if len(fits) == 1:
                dates[text] = fits.pop()
            else:
                fault = "has day and month in an unknown order" if fits else "is not a date"
                wrong[text] = f"which {fault}: write it as YYYY-MM-DD"
        return pd.to_datetime(column.map(dates)), self._problems(column, wrong)

    def refuse(self, problems: Iterable[Problem]) -> None:
        """Raise one error for all `problems`, if there are any."""
        if lines := [f"row {row}: {problem}" for row, problem in sorted(problems)]:
            raise DataError.listing(f"{self.path} cannot be used", lines)

    def _column(self, name: str, clean: Callable[[str], str]) -> pd.Series:
        texts = self.raw(name)
        cleaned = {text: clean(text) for text in set(texts)}
        return pd.Series([cleaned[text] for text in texts], self._index, dtype=str, name=name)

    @cached_property
    def _index(self) -> pd.Index:
        return pd.Index(self.rows)

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for position, title in enumerate(self.header):
            positions.setdefault(column_key(title), []).append(position)
        return positions

    def _decimal_mark(self, column: pd.Series) -> str | None:
        """How to read cells such as `1,234` and `1.234`; None when nothing tells."""
        texts = set(column)
        marks = (cells.decimal_marks(texts) & self.marks) or self.marks
        if len(marks) == 1:
            return next(iter(marks))
        if not any("," in text for text in texts):
            return "." if not marks or self.separator == "," else None
        return "," if not marks and self.separator == ";" else None

    def _problems(self, column: pd.Series, wrong: Mapping[str, str]) -> list[Problem]:
        problems = []
        for row, text in column[column.isin(list(wrong))].items():
            origin = self.origin(str(column.name), row) if self.origin else ""
            problem = f"{column.name} is '{text}', {wrong[text]}"
            problems.append((row, f"in {origin}, {problem}" if origin else problem))
        return problems


@lru_cache(maxsize=2**16)
def column_key(name: str) -> str:
    """What stays of a column's name when its case and the marks between its words are ignored."""
    return re.sub(r"[\s_.-]", "", cells.fold(name))


def read_table(path: Path, expected: Collection[str]) -> Table:
    """Read the table in `path` whose header has the most of the `expected` columns.

    Those names settle the separator, the sheet and where the header is, so nothing is guessed.
    """
    keys = set(map(column_key, expected))
    grid = table_files.read(path, lambda row: len(keys & set(map(column_key, row))))
    titles = grid.rows[grid.header] if grid.rows else []
    width = len(titles)
    rows = {
        number: row + [""] * (width - len(row))
        for number, row in enumerate(grid.rows[grid.header + 1 :], start=grid.header + 2)
        if "".join(row).strip() and row != titles  # joined files repeat their header
    }
    if not rows:
        raise DataError(f"{path} has no rows below a header.")
    header, columns = list(map(cells.tidy, titles)), list(zip(*rows.values(), strict=False))
    table = Table(path, header, list(rows), columns[:width], grid.separator, grid.marks)
    table.refuse(
        (number, f"has more cells than the header's {width}; is a '{grid.separator}' not quoted?")
        for number, row in rows.items()
        if "".join(row[width:]).strip()
    )
    return table
