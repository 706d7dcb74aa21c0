"""The one reader of CSV, TSV and Excel files, as people save them."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from python_calamine import CalamineError, CalamineWorkbook

from fedad.data import cells
from fedad.errors import DataError

WORKBOOKS = (".xls", ".xlsx", ".xlsm", ".ods")
MAX_BYTES = 200 * 2**20
MAX_TITLE_ROWS = 50
_SEPARATORS = ",;\t|"
_SAMPLE_ROWS = 1000

Row = list[str]
CountExpected = Callable[[Row], int]


@dataclass(frozen=True)
class Grid:
    """A file's cells, the position of its header, and the decimal marks that its text proves."""

    rows: list[Row]
    header: int
    separator: str | None
    marks: frozenset[str]


def read(path: Path, expected: CountExpected) -> Grid:
    """`expected` counts the wanted column names in a row. The header is the row with the most."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise DataError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MB for a table.")
        return (_workbook if path.suffix.lower() in WORKBOOKS else _text)(path, expected)
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8' or as .xlsx.") from None
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror or error}.") from None
    except CalamineError as error:
        raise DataError(f"{path} is not a readable workbook: {error}.") from None


def _header(rows: Iterable[Row], expected: CountExpected) -> tuple[int, int, int]:
    """The likeliest header: how many expected names it has, how many titles, and its position."""
    scores = [
        (expected(row), sum(bool(cell.strip()) for cell in row), position)
        for position, row in enumerate(islice(rows, MAX_TITLE_ROWS + 1))
    ]
    return max(scores, key=lambda score: score[:2], default=(0, 0, 0))


def _workbook(path: Path, expected: CountExpected) -> Grid:
    with CalamineWorkbook.from_path(path) as book:
        sheets = {
            name: book.get_sheet_by_name(name, load_merged_cells=False).to_python(False)
            for name in book.sheet_names
        }
    grids = {name: [list(map(cells.as_text, row)) for row in sheets[name]] for name in sheets}
    headers = {name: _header(rows, expected) for name, rows in grids.items()}
    most = max(header[0] for header in headers.values())
    best = [name for name in grids if headers[name][0] == most]
    if len(best) > 1 and most:
        raise DataError(f"{path} has such a table on several sheets ({', '.join(best)}): keep one.")
    # A number cell is stored without a decimal mark, so it says nothing about the text cells.
    texts = [cell for row in sheets[best[0]] for cell in row if isinstance(cell, str)]
    return Grid(grids[best[0]], headers[best[0]][2], None, cells.decimal_marks(texts))


def _text(path: Path, expected: CountExpected) -> Grid:
    text = path.read_text(encoding="utf-8-sig")
    top = [line[:100_000] for line in islice(io.StringIO(text), MAX_TITLE_ROWS + 1)]

    def fit(separator: str) -> tuple[int, int]:
        rows = (
            next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for line in top
        )
        return _header(rows, expected)[:2]

    separator = max(_SEPARATORS, key=fit)
    # Strict, or a quote that is never closed would swallow the rows after it. A space after a
    # closing quote is harmless, though.
    text = re.sub(rf'("[^"]*")(?: +(?=[{separator}\n]|\Z))?', r"\1", text)
    lines = io.StringIO(text).readlines()
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    rows: list[Row] = []
    quoted, start = {}, 0
    try:
        for row in reader:
            if '"' in lines[start]:
                quoted[len(rows)] = lines[start : reader.line_num]
            rows.append(row)
            start = reader.line_num
    except csv.Error as error:
        first, later = len(rows) + 1, reader.line_num - start - 1
        also = (
            f", and those of row {first + later}" if later and '"' in lines[start + later] else ""
        )
        raise DataError(f"{path}, row {first}: check its quotes{also} ({error}).") from None
    header = _header(rows, expected)[2]
    if problems := list(_stray_quotes(rows, header, quoted, separator)):
        advice = "Remove them. If it really is one cell, save the table as .xlsx."
        raise DataError.listing(f"{path} has stray quotes", [*problems, advice])
    return Grid(rows, header, separator, cells.decimal_marks([*chain.from_iterable(rows)]))


def _stray_quotes(
    rows: Sequence[Row], header: int, quoted: Mapping[int, list[str]], separator: str
) -> Iterator[str]:
    """Two stray quotes are valid CSV: all between them is one cell, and those people vanish.

    `quoted` holds the lines of each row that has a quote. A line inside a cell is taken for a lost
    row if it has a row's number of cells, and one of them has the form of its column's values.
    """
    if not quoted:
        return
    width = len(rows[header])
    suspects = {at: own for at, own in quoted.items() if own[1:] or len(rows[at]) < width}
    others = [row for at, row in enumerate(rows) if at > header and at not in suspects and any(row)]
    fewest = min([width, *map(len, others)])
    sample = others[:_SAMPLE_ROWS] if suspects else []
    forms = {(at, _form(cell)) for row in sample for at, cell in enumerate(row) if cell.strip()}

    def is_row(line: str) -> bool:
        row = line.split(separator)
        like_others = any((at, _form(cell)) in forms for at, cell in enumerate(row))
        return bool(line.strip()) and len(row) >= fewest and (like_others or not forms)

    hidden = 0  # rows above that a spreadsheet would show once the quotes are gone
    for at, lines in suspects.items():
        first = at + 1 + hidden
        if at >= header and lines[1:] and is_row(lines[0] if at > header else lines[1]):
            if any(map(is_row, lines[1:])):
                last = first + len(lines) - 1
                yield f"row {first} opens a quote that row {last} closes, which hides rows"
                hidden += len(lines) - 1
        elif at > header and fewest == width == lines[0].count(separator) + 1:
            yield f"row {first} has quotes that join several cells"


def _form(cell: str) -> str:
    return re.sub(r"\d+", "0", cell.strip(' "\n').casefold())
