"""A table of results, and how it is written as CSV, Markdown and LaTeX."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import pandas as pd

from fedad.results.estimates import Estimates
from fedad.results.wording import estimate, number

_LATEX_ROWS = 40  # as many as fit on a page
_LATEX = {char: "\\" + char for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # A row that starts with one of these would be read as an option of the row above.
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "†": r"\dag{}",
    "\N{EN DASH}": r"\textendash{}",
}
_SHRINK = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"


class Number(NamedTuple):
    value: float
    form: str = ".3f"
    least: float = float("-inf")

    def __str__(self) -> str:
        return f"< {self.least}" if self.value < self.least else number(self.value, self.form)

    def columns(self, title: str) -> dict[str, float | None]:
        return {title: self.value}


class Estimate(NamedTuple):
    value: float
    interval: Sequence[float] | None
    form: str = ".3f"

    @classmethod
    def of(cls, estimates: Estimates, name: str, form: str = ".3f") -> "Estimate":
        return cls(estimates.scores[name], estimates.interval(name), form)

    def __str__(self) -> str:
        return estimate(self.value, self.interval, self.form)

    def columns(self, title: str) -> dict[str, float | None]:
        low, high = self.interval or (None, None)
        return {title: self.value, f"{title} low": low, f"{title} high": high}


class Spread(NamedTuple):
    mean: float
    deviation: float | None
    form: str = ".3f"
    mean_form: str = ""  # if it differs from the deviation's

    def __str__(self) -> str:
        spread = "" if pd.isna(self.deviation) else f" ± {number(self.deviation, self.form)}"
        return number(self.mean, self.mean_form or self.form) + spread

    def columns(self, title: str) -> dict[str, float | None]:
        return {title: self.mean, f"{title} SD": self.deviation}


Cell = Number | Estimate | Spread | str | float | None
Row = dict[str, Cell]
_MEASURED = (Number, Estimate, Spread)


@dataclass(frozen=True)
class ReportTable:
    """`caveats` hold for every row. A column with nothing in it is dropped.

    The columns in `captioned` are stated in the caption, and so are written to CSV alone.
    """

    name: str
    caption: str
    rows: Sequence[Row]
    caveats: Sequence[str] = ()
    captioned: Sequence[str] = ()

    @cached_property
    def header(self) -> list[str]:
        return [title for title in self._titles if title not in self.captioned]

    @cached_property
    def _titles(self) -> list[str]:
        fullest_first = sorted(self.rows, key=len, reverse=True)
        titles = dict.fromkeys(title for row in fullest_first for title in row)
        return [t for t in titles if any(row.get(t) not in (None, "") for row in self.rows)]

    @cached_property
    def body(self) -> list[list[str]]:
        header = self.header
        return [[_text(row.get(title)) for title in header] for row in self.rows]

    @property
    def numeric(self) -> list[bool]:
        kinds = (*_MEASURED, int, float)
        return [any(isinstance(row.get(t), kinds) for row in self.rows) for t in self.header]

    @property
    def legend(self) -> str:
        return self.caption + (f" All runs: {', '.join(self.caveats)}." if self.caveats else "")

    def frame(self) -> pd.DataFrame:
        """Unrounded numbers, with the ends of each interval in columns of their own."""
        header, records = self._titles, []
        for row in self.rows:
            record: dict[str, object] = {}
            for title in header:
                cell = row.get(title)
                record |= cell.columns(title) if isinstance(cell, _MEASURED) else {title: cell}
            if self.caveats:
                record["Notes"] = ", ".join([*self.caveats, _text(row.get("Notes"))]).strip(", ")
            records.append(record)
        return pd.DataFrame(records)

    def csv(self) -> str:
        frame = self.frame().map(_inert).rename(columns=_inert)
        return frame.to_csv(index=False, lineterminator="\n", float_format="%.6g")

    def markdown(self) -> str:
        rule = ["--:" if numeric else ":--" for numeric in self.numeric]
        header, *body = ([markdown(text) for text in row] for row in [self.header, *self.body])
        lines = [f"| {' | '.join(row)} |" for row in [header, rule, *body]]
        return "\n".join([markdown(self.legend), "", *lines, ""])

    def latex(self, prefix: str = "") -> str:
        """Floats for a document that loads booktabs and graphicx."""
        numeric = self.numeric
        cells = [
            map(_latex_title, self.header),
            *(map(_latex_cell, row, numeric) for row in self.body),
        ]
        header, *body = (" & ".join(row) + r" \\" for row in cells)
        alignment = "".join("r" if right else "l" for right in numeric)
        lines = []
        for start in range(0, len(body), _LATEX_ROWS):
            caption = rf"\caption{{{latex(self.legend)}}}\label{{tab:{prefix}{self.name}}}"
            lines += [
                r"\begin{table}[!htbp]\centering\small\setlength{\tabcolsep}{4pt}",
                r"\addtocounter{table}{-1}\caption{Continued.}" if start else caption,
                r"\smallskip" + _SHRINK,
                rf"\begin{{tabular}}{{{alignment}}}",
                *(r"\toprule", header, r"\midrule", *body[start : start + _LATEX_ROWS]),
                *(r"\bottomrule", r"\end{tabular}}", r"\end{table}", ""),
            ]
        return "\n".join(lines)


def markdown(text: str) -> str:
    # A bracket is harmless unless it closes into a link, and intervals read better without escapes.
    return re.sub(r"([\\`*_<>&|~$]|\](?=[(\[]))", r"\\\1", _one_line(text))


def latex(text: str) -> str:
    escaped = _one_line(text).translate(str.maketrans(_LATEX))
    # Doubled hyphens, commas and quotes would otherwise merge into one sign.
    return re.sub(r"([-,'`])(?=\1)", r"\1{}", escaped)


def _latex_title(text: str) -> str:
    """A long title is broken into lines, so that it does not set the table's width."""
    lines = [latex(line) for line in textwrap.wrap(text, 14, break_long_words=False)]
    return r"\shortstack[r]{" + r"\\".join(lines) + "}" if len(lines) > 1 else latex(text)


def _latex_cell(text: str, numeric: bool) -> str:
    if not numeric:
        return latex(text)
    value, bracket, rest = text.partition(" [")
    small = rf" {{\scriptsize[{rest}}}" if bracket else ""
    return re.sub(r"(?<![\w{])-(?=\d)", "$-$", latex(value) + small)


def _one_line(text: str) -> str:
    return re.sub(r"[\x00-\x20]+", " ", text)


def _text(cell: Cell) -> str:
    return "" if cell is None else str(cell)


def _inert(value: object) -> object:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+@-]", value) else value
