"""From a folder of runs to a paper's tables and figures."""

from collections.abc import Callable
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import pandas as pd

from fedad.errors import DataError, RunError
from fedad.files import user_path
from fedad.results.report import files, tables
from fedad.results.report.figure import Figure
from fedad.results.report.sections import Chapter, Section, chapter
from fedad.results.report.study import Study, collect
from fedad.results.report.table import Table
from fedad.results.run import Run
from fedad.results.wording import count

__all__ = ["Report", "Section", "Study", "report"]

# Figures cost seconds for each data set, however few runs it has.
_STUDIES_WITH_FIGURES = 3


@dataclass(frozen=True, repr=False)
class Report:
    """A written report. Tables and figures go by the names of their files."""

    path: Path  # the page
    tables: dict[str, pd.DataFrame]
    figures: dict[str, Path]  # PNG files; each has a PDF beside it
    summary: str

    def __repr__(self) -> str:
        return self.summary


def report(
    folder: str | PathLike[str],
    output: str | PathLike[str] | None = None,
    extra: Callable[[Study], Section] | None = None,
) -> Report:
    """Report on the runs under `folder`, into `output` or else `folder`/report.

    `extra` makes a section of the caller's own, which then opens each data set's part.
    """
    folder = user_path(folder)
    output = user_path(output) if output else folder / "report"
    if not folder.is_dir():
        raise DataError(f"{folder} is not a folder")
    if not (runs := Run.find(folder)):
        raise DataError(f"there are no runs under {folder}: a run is a folder with a result.json")
    studies, left_out = collect(runs)
    chapters = []
    for number, study in enumerate(studies, start=1):
        made = chapter(study, figures=number <= _STUDIES_WITH_FIGURES)
        made.prefix = f"data{number}-" if len(studies) > 1 else ""
        if extra and (section := extra(study)).items:
            made.sections.insert(0, section)
        chapters.append(made)
    omitted = tables.omitted(left_out)
    try:
        files.write(output, folder.resolve().name, chapters, omitted)
    except OSError as error:
        raise RunError(f"cannot write the report to {output}: {error}") from error

    items = [(c.prefix, item) for c in chapters for part in c.sections for item in part.items]
    items += [("", omitted)] * bool(left_out)
    return Report(
        output / files.PAGE,
        {prefix + item.name: item.frame() for prefix, item in items if isinstance(item, Table)},
        {
            prefix + item.name: output / "figures" / f"{prefix}{item.name}.png"
            for prefix, item in items
            if isinstance(item, Figure)
        },
        _summary(chapters, omitted, output),
    )


def _summary(chapters: list[Chapter], omitted: Table, output: Path) -> str:
    lines = []
    for made in chapters:
        lines.append(f"{made.study.name}: {made.scope}")
        lines += [f"  {line}" for line in [*made.findings, *made.caveats]]
    if omitted.rows:
        lines.append(f"{count(len(omitted.rows), 'run')} not included:")
        lines += [f"  {row['Run']}: {row['Status']} ({row['Reason']})" for row in omitted.rows]
    return "\n".join([*lines, f"Report: {output / files.PAGE}"])
