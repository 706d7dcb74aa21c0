"""The one reader of CSV, TSV and Excel files, as people save them."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import islice
from pathlib import Path

import pandas as pd
from python_calamine import CalamineError, CalamineWorkbook

from fedad.data import cells
from fedad.errors import DataError

WORKBOOKS = (".xls", ".xlsx", ".xlsm", ".ods")
SUFFIXES = (".csv", ".tsv", *WORKBOOKS)
MAX_BYTES = 200 * 2**20
MAX_TITLE_ROWS = 50
_SEPARATORS = ",;\t|"

Problem = tuple[int, str]  # the row in the user's file, and what is wrong with it


@dataclass(frozen=True)
class Table:
    """Text cells. A column is a Series indexed by the row numbers that a spreadsheet shows."""

    path: Path
    header: Sequence[str]
    rows: dict[int, list[str]]
    separator: str | None = None

    def __contains__(self, name: str) -> bool:
        return column_key(name) in self._positions

    def __getitem__(self, name: str) -> pd.Series:
        return self._column(name, cells.tidy)

    def paths(self, name: str) -> pd.Series:
        """A column of file names, whose inner spaces and accents must stay as they are."""
        column = self._column(name, lambda text: text.strip().replace("\\", "/"))
        return column.mask(self.values(name) == "", "")

    def first(self, *names: str) -> str | None:
        """The first of `names` that is a column."""
        return next((name for name in names if name in self), None)

    def require(self, names: Iterable[str], *advice: str) -> None:
        if absent := [name for name in dict.fromkeys(names) if name not in self]:
            problems = [f"'{name}'.{cells.suggestion(name, self.header)}" for name in absent]
            titles = ", ".join(title[:40] for title in self.header[:60] if title)
            raise DataError.listing(
                f"{self.path} has no column named",
                [*problems, f"Its columns are: {titles}", *advice],
            )

    def values(self, name: str, missing: Collection[object] = ()) -> pd.Series:
        """A column, with every spelling of a missing value made empty."""
        blank = cells.MISSING | {cells.fold(cells.code(str(value))) for value in missing}

        def clean(text: str) -> str:
            text = cells.tidy(text)
            return "" if cells.code(text).casefold() in blank else text

        return self._column(name, cache(clean))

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
        return column.map(numbers).astype(float), _problems(column, wrong)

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
        return pd.to_datetime(column.map(dates)), _problems(column, wrong)

    def refuse(self, problems: Iterable[Problem]) -> None:
        """Raise one error for all `problems`, if there are any."""
        if lines := [f"row {row}: {problem}" for row, problem in sorted(problems)]:
            raise DataError.listing(f"{self.path} cannot be used", lines)

    def _column(self, name: str, clean: Callable[[str], str]) -> pd.Series:
        self.require([name])
        at = self._positions[column_key(name)]
        at = [i for i in at if self.header[i] == name] or at
        found = {tuple(clean(row[i]) for row in self.rows.values()) for i in at}
        if len(found) > 1:
            raise DataError(f"{self.path} has {len(at)} different columns named '{name}'.")
        return pd.Series(found.pop(), index=list(self.rows), dtype=str, name=name)

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for position, title in enumerate(self.header):
            positions.setdefault(column_key(title), []).append(position)
        return positions

    def _decimal_mark(self, column: pd.Series) -> str | None:
        """How to read cells such as `1,234` and `1.234`; None when nothing tells."""
        has_commas = any("," in text for text in column)
        if self.separator in (",", None) and not has_commas:
            return "."
        marks = cells.decimal_marks(column) or self._decimal_marks
        if marks == {","} and self.separator is None:
            return None  # a workbook's true numbers come with points, whatever its text cells use
        if marks:
            return next(iter(marks)) if len(marks) == 1 else None
        if not has_commas:
            return "."
        return "," if self.separator == ";" else None

    @cached_property
    def _decimal_marks(self) -> set[str]:
        return cells.decimal_marks(cell.strip() for row in self.rows.values() for cell in row)


def column_key(name: str) -> str:
    """What stays of a column's name when its case and the marks between its words are ignored."""
    return re.sub(r"[\s_.-]", "", cells.fold(name))


def read_table(path: Path, expected: Collection[str]) -> Table:
    """Read the table in `path` whose header has the most of the `expected` columns.

    Those names settle the separator, the sheet and where the header is, so nothing is guessed.
    """
    keys = set(map(column_key, expected))
    try:
        if path.stat().st_size > MAX_BYTES:
            raise DataError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MB for a table.")
        is_workbook = path.suffix.lower() in WORKBOOKS
        separator, grid = (None, _sheet(path, keys)) if is_workbook else _text(path, keys)
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8' or as .xlsx.") from None
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror or error}.") from None
    except CalamineError as error:
        raise DataError(f"{path} is not a readable workbook: {error}.") from None

    top = _header(grid, keys)[-1]
    header = [cells.tidy(title) for title in grid[top]] if grid else []
    width = len(header)
    rows = {
        number: row + [""] * (width - len(row))
        for number, row in enumerate(grid[top + 1 :], start=top + 2)
        if "".join(row).strip() and row != grid[top]  # joined files repeat their header
    }
    if not rows:
        raise DataError(f"{path} has no rows below a header.")
    table = Table(path, header, rows, separator)
    table.refuse(
        (number, f"has more cells than the header's {width}; is a '{separator}' not quoted?")
        for number, row in rows.items()
        if "".join(row[width:]).strip()
    )
    return table


def _header(grid: Iterable[list[str]], keys: set[str]) -> tuple[int, int, int]:
    """The likeliest header: how many of `keys` it has, how many titles, and its position."""
    scores = [
        (len(keys & set(map(column_key, row))), sum(bool(cell.strip()) for cell in row), position)
        for position, row in enumerate(islice(grid, MAX_TITLE_ROWS + 1))
    ]
    return max(scores, key=lambda score: score[:2], default=(0, 0, 0))


def _text(path: Path, keys: set[str]) -> tuple[str, list[list[str]]]:
    text = path.read_text(encoding="utf-8-sig")
    top = [line[:100_000] for line in islice(io.StringIO(text), MAX_TITLE_ROWS + 1)]

    def fit(separator: str) -> tuple[int, int]:
        rows = (
            next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for line in top
        )
        return _header(rows, keys)[:2]

    separator = max(_SEPARATORS, key=fit)
    # Strict, or a quote that is never closed would swallow the rows after it. A space after a
    # closing quote is harmless, though.
    text = re.sub(rf'("[^"]*")(?: +(?=[{separator}\n]|\Z))?', r"\1", text)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    grid: list[list[str]] = []
    try:
        grid.extend(reader)
    except csv.Error as error:
        raise DataError(f"{path}, row {len(grid) + 1}: check its quotes ({error}).") from None
    return separator, grid


def _sheet(path: Path, keys: set[str]) -> list[list[str]]:
    with CalamineWorkbook.from_path(path) as book:
        grids = {name: _grid(book, name) for name in book.sheet_names}
    fits = {name: _header(grid, keys)[0] for name, grid in grids.items()}
    best = [name for name in grids if fits[name] == max(fits.values())]
    if len(best) > 1 and fits[best[0]]:
        raise DataError(f"{path} has such a table on several sheets ({', '.join(best)}): keep one.")
    return grids[best[0]]


def _grid(book: CalamineWorkbook, name: str) -> list[list[str]]:
    sheet = book.get_sheet_by_name(name, load_merged_cells=False)
    return [list(map(_as_text, row)) for row in sheet.to_python(skip_empty_area=False)]


def _as_text(value: object) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _problems(column: pd.Series, wrong: dict[str, str]) -> list[Problem]:
    return [
        (row, f"{column.name} is '{text}', {wrong[text]}")
        for row, text in column[column.isin(list(wrong))].items()
    ]
