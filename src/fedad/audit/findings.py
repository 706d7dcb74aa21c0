"""What every audit hands back: a table, a figure, and the text that it printed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from fedad.console import say
from fedad.files import Content, Outputs, write_outputs
from fedad.results.report.figure import style
from fedad.results.wording import estimate


@dataclass(frozen=True, repr=False)
class Findings:
    table: pd.DataFrame
    csv: Path
    figure: Path  # a PNG file, with a PDF beside it
    summary: str

    def __repr__(self) -> str:
        return self.summary


def publish(
    folder: Path,
    name: str,
    table: pd.DataFrame,
    draw: Callable[[Figure], None],
    paragraphs: Sequence[str],
    synthetic: bool,
) -> Findings:
    """Print the text, and write it with the table and the figure."""
    caveat = "Synthetic data: these figures say nothing about real patients." if synthetic else ""
    text = "\n\n".join(filter(None, [*paragraphs, caveat]))
    say(text)
    table, stem = table.assign(synthetic=synthetic), folder / name
    with style():
        figure = Figure(dpi=200, layout="constrained")
        draw(figure)
        if synthetic:
            figure.suptitle("synthetic data", x=0.995, ha="right", color="#A33A00", size=7)
        files: dict[str, Content] = {
            f"{name}.csv": table.to_csv(index=False, lineterminator="\n"),
            f"{name}.txt": text + "\n",
            f"{name}.png": figure.savefig,
            f"{name}.pdf": figure.savefig,
        }
        earlier = partial(_unrecorded, stem.with_suffix(".csv"), table.columns[0], list(files))
        write_outputs(Outputs(folder, name, files, unrecorded=earlier))
    say(f"\nTable and figure: {folder}")
    return Findings(table, stem.with_suffix(".csv"), stem.with_suffix(".png"), text)


def _unrecorded(csv: Path, first_column: str, names: list[str]) -> list[str]:
    """Release 0.1.0 wrote these files in this order, within moments, and kept no record."""
    paths = [csv.with_name(name) for name in names]
    if not all(map(Path.is_file, paths)):
        return []
    header = csv.read_bytes().partition(b"\n")[0].decode(errors="replace").split(",")
    times = [path.stat().st_mtime for path in paths]
    is_ours = (header[0], header[-1]) == (first_column, "synthetic")
    return names if is_ours and times == sorted(times) and times[-1] - times[0] < 30 else []


def columns(name: str, value: float | None, interval: Sequence[float] | None) -> dict[str, float]:
    """An estimate as three cells of a table, which are NaN where it is undefined."""
    cells = zip(("", "_low", "_high"), (value, *(interval or (None, None))), strict=True)
    return {name + suffix: float("nan") if cell is None else cell for suffix, cell in cells}


def shown(table: pd.DataFrame, name: str) -> list[str]:
    """The text of an estimate's `columns`."""
    cells = zip(table[name], table[f"{name}_low"], table[f"{name}_high"], strict=True)
    return [estimate(value, None if pd.isna(low) else (low, high)) for value, low, high in cells]


def aligned(cells: Mapping[str, Sequence[str] | pd.Series]) -> str:
    """Columns of text by their titles."""
    return pd.DataFrame({f" {title}": list(texts) for title, texts in cells.items()}).to_string(
        index=False, col_space={f" {t}": max(map(len, texts)) + 1 for t, texts in cells.items()}
    )
