"""From a folder of runs to a paper's tables and figures."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import pandas as pd

from fedad.errors import DataError
from fedad.files import user_path
from fedad.results.report import cohort, files, listings, tables
from fedad.results.report.figure import Figure
from fedad.results.report.sections import Chapter, Section, chapter
from fedad.results.report.study import Study, collect
from fedad.results.report.table import ReportTable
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


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """matplotlib's many small objects make the collector take a fifth of a report's time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@_without_garbage_collection()
def report(
    folder: str | PathLike[str],
    output: str | PathLike[str] | None = None,
    extra: Callable[[Study], Section] | None = None,
    by: str | Sequence[str] = (),
    select: str | None = None,
) -> Report:
    """Report on the runs under `folder`, into `output` or else `folder`/report.

    Args:
        extra: Makes a section of the caller's own, which then opens each cohort's part.
        by: Columns of the data that make subgroups, as a list or as in "sex,age".
        select: The validation measure that ranks configurations. By default, the runs' own.
    """
    folder = user_path(folder)
    output = user_path(output) if output else folder / "report"
    if not folder.is_dir():
        raise DataError(f"{folder} is not a folder")
    if not (runs := Run.find(folder)):
        raise DataError(f"there are no runs under {folder}: a run is a folder with a result.json")
    listed, runs, damaged = listings.collect(runs, select)
    studies, left_out = collect(runs, select)
    left_out += damaged
    columns = cohort.columns(studies, by.split(",") if isinstance(by, str) else by)
    chapters = []
    for number, study in enumerate(studies, start=1):
        made = chapter(study, number <= _STUDIES_WITH_FIGURES, columns)
        if number > _STUDIES_WITH_FIGURES:
            made.findings.append("For figures, report on this cohort's runs alone.")
        made.prefix = f"data{number}-" if len(studies) > 1 else ""
        if extra and (section := extra(study)).items:
            made.sections.insert(0, section)
        chapters.append(made)
    chapters += listed
    omitted = tables.omitted(left_out)
    files.write(output, folder.resolve().name, chapters, omitted)

    items = [(c.prefix, item) for c in chapters for part in c.sections for item in part.items]
    items += [("", omitted)] if left_out else []
    return Report(
        output / files.PAGE,
        {
            prefix + item.name: item.frame()
            for prefix, item in items
            if isinstance(item, ReportTable)
        },
        {
            prefix + item.name: output / "figures" / f"{prefix}{item.name}.png"
            for prefix, item in items
            if isinstance(item, Figure)
        },
        _summary(chapters, omitted, output),
    )


def _summary(chapters: list[Chapter], omitted: ReportTable, output: Path) -> str:
    lines = []
    for made in chapters:
        name = made.name if made.kind == "Data" else f"{made.kind} ({made.name})"
        lines.append(f"{name}: {made.scope}")
        lines += [f"  {line}" for line in [*made.findings, *made.caveats]]
    if omitted.rows:
        lines.append(f"{count(len(omitted.rows), 'run')} not included:")
        lines += [f"  {row['Run']}: {row['Status']} ({row['Reason']})" for row in omitted.rows]
    return "\n".join([*lines, f"Report: {output / files.PAGE}"])
