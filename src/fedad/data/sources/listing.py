"""What a source found, before the checks that make a Manifest of it."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from fedad.data.tables import Problem, Table
from fedad.errors import ConfigError, DataError
from fedad.notes import Note


@dataclass
class Listing:
    """A row per image.

    `rows` has the text columns `image`, `subject` and `site`, and also `label` and `time` where the
    source works them out. `table` has the same index and every other column: features, covariates,
    and what `data.columns` and `data.where` name. If `numbered`, the user wrote that table, and
    the index holds its row numbers. `images` is as in `Manifest`.
    """

    root: Path
    rows: pd.DataFrame
    table: Table
    numbered: bool = False
    synthetic: bool = False
    has_files: bool = True  # False if the images are named here, and kept by another party
    problems: list[Problem] = field(default_factory=list)
    left_out: list[tuple[str, str]] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    images: pd.DataFrame = field(default_factory=pd.DataFrame)

    def name(self, index: int) -> str:
        """What the user calls a row."""
        return f"row {index}" if self.numbered else str(self.rows.at[index, "image"])

    def column(self, name: str, setting: str, missing: tuple[object, ...] = ()) -> pd.Series:
        """The values of the column that `setting` names, for the rows that are still in."""
        self.table.require([name], f"Name the right one with {setting}=NAME.")
        return self.table.values(name, missing)[self.rows.index]

    def leave_out(self, reasons: pd.Series) -> None:
        """Drop the rows that have a reason, and keep the reason.

        Reports count the rows by what precedes the reason's colon, which must name nobody.
        """
        reasons = reasons[reasons.notna() & (reasons != "")]
        self.left_out += [(self.name(index), reason) for index, reason in reasons.items()]
        self.rows = self.rows.drop(index=reasons.index)
        self.problems = [problem for problem in self.problems if problem[0] not in reasons.index]

    def refuse_problems(self) -> None:
        """Raise one error for all that is wrong, or if no row is left."""
        if self.problems:
            raise DataError.listing(
                f"{self.table.path if self.numbered else self.root} cannot be used",
                [f"{self.name(index)}: {problem}" for index, problem in sorted(self.problems)],
            )
        if self.rows.empty:
            lines = [f"{name}: {reason}" for name, reason in self.left_out]
            more = [f"and {len(lines) - 50:,} more"] if len(lines) > 50 else []
            raise DataError.listing(f"Nothing in {self.root} can be used", lines[:50] + more)


def pattern(key: str, expression: str, flags: int = 0) -> re.Pattern[str]:
    try:
        return re.compile(expression, flags)
    except re.error as error:
        raise ConfigError(f"{key}={expression} is not a regular expression: {error}.") from None
