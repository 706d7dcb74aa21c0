"""What all figures share: their size and style, their caveats, and how they are saved."""

import io
import math
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
import matplotlib.figure
import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from fedad.results.report.configuration import Configuration
from fedad.results.report.study import Study
from fedad.results.report.table import Estimate

MOST_NAMED = 16  # rows or columns that have room for their names
_MOST_WRITTEN = 8  # cells a side that have room for their numbers
_WIDTHS = {1: 3.5, 2: 5.0, 3: 7.0}  # inches: from a journal's column to its full text width
# Okabe and Ito's colours, which colour-blind readers can tell apart, and two more.
COLOURS = [f"#{c}" for c in ("0072B2", "D55E00", "009E73", "CC79A7", "E69F00", "56B4E9")]
COLOURS += ["#222222", "#882255", "#999933"]
GUIDE: dict[str, Any] = {"color": "#888888", "linewidth": 0.7, "linestyle": "--", "zorder": 0}
_STYLE: Any = {
    "font.size": 7.5,
    "axes.titlesize": 8,
    "axes.titley": 1.0,  # a fixed place spares matplotlib a slow search for one
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "lines.linewidth": 1.2,
    "lines.markersize": 3.5,
    "legend.frameon": False,
    "text.parse_math": False,  # labels are the user's text, dollar signs and all
    "text.usetex": False,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
}


@dataclass(frozen=True)
class Figure:
    name: str
    caption: str
    inches: float
    png: bytes
    pdf: bytes


@contextmanager
def style() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE):
        yield


class Canvas:
    """A figure being drawn, as `panels` axes in rows of at most three."""

    def __init__(self, study: Study, panels: int, height: float) -> None:
        columns = min(panels, 3)
        rows = math.ceil(panels / columns)
        self._study = study
        self._daggers = False
        self._size = (_WIDTHS[columns], height * rows)
        self.figure = matplotlib.figure.Figure(self._size, dpi=200, layout="constrained")
        self.axes: list[Axes] = [
            self.figure.add_subplot(rows, columns, place + 1) for place in range(panels)
        ]

    def marked(self, text: object, members: Sequence[Configuration]) -> str:
        """A label, with a dagger if its runs, unlike others, were not pretrained."""
        caveat = "not pretrained"
        if caveat in self._study.caveats or not all(caveat in one.caveats for one in members):
            return short(str(text), 70)
        self._daggers = True
        return f"{short(str(text), 70)} †"

    def label(self, one: Configuration, width: int = 100) -> str:
        return textwrap.fill(self.marked(self._study.label(one), [one]), width)

    def legend(self, labels: Sequence[str], **line: Any) -> None:
        """Name the colours, in their order, under the panels."""
        colours = (COLOURS[place % len(COLOURS)] for place in range(len(labels)))
        handles = [Line2D([], [], color=colour, **line) for colour in colours]
        fits = int(self._size[0] / (0.062 * max(map(len, labels)) + 0.45))
        columns = max(1, min(len(labels), fits))
        self.figure.legend(handles, labels, loc="outside lower center", ncols=columns)
        self.figure.set_figheight(self._size[1] + 0.1 + 0.15 * math.ceil(len(labels) / columns))

    def finish(self, name: str, caption: str) -> Figure:
        # The caveats are in the picture, so that they go wherever it is pasted.
        caveats = [f"{c} data" if c == "synthetic" else c for c in self._study.caveats]
        if stamp := ", ".join(caveats + (["† not pretrained"] if self._daggers else [])):
            self.figure.suptitle(stamp, x=0.995, ha="right", color="#A33A00", size=7)
            self.figure.set_figheight(self.figure.get_figheight() + 0.15)
        # Each save would otherwise work the layout out again.
        self.figure.get_layout_engine().execute(self.figure)  # type: ignore[union-attr]
        self.figure.set_layout_engine(None)
        png, pdf = io.BytesIO(), io.BytesIO()
        self.figure.savefig(png, format="png", dpi=200, pil_kwargs={"compress_level": 3})
        self.figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
        return Figure(name, caption, self._size[0], png.getvalue(), pdf.getvalue())


def error_bars(
    axes: Axes,
    places: Sequence[float],
    estimates: Sequence[Estimate],
    colours: str | list[str],
    marker: str = "o",
    upright: bool = False,
) -> None:
    """Draw estimates as dots with their intervals, across the panel or `upright`."""
    ends = [(one.value, *(one.interval or (one.value, one.value))) for one in estimates]
    values, lows, highs = np.reshape(ends, (-1, 3)).T
    (axes.vlines if upright else axes.hlines)(places, lows, highs, colors=colours, linewidth=1)
    x, y = (places, values) if upright else (values, places)
    axes.scatter(x, y, s=10, c=colours, marker=marker, zorder=3)


def heatmap(
    axes: Axes, values: np.ndarray, texts: list[str], rows: Sequence[str], columns: Sequence[str]
) -> None:
    edges = (np.arange(len(names) + 1) - 0.5 for names in (columns, rows))
    top = max(1, np.nanmax(values, initial=1))
    mesh = axes.pcolormesh(*edges, values, cmap="Blues", vmin=0, vmax=top)
    axes.invert_yaxis()
    if max(values.shape) <= _MOST_WRITTEN:
        size = 7 if max(values.shape) <= 6 else 5.5
        for ((row, column), value), text in zip(np.ndenumerate(values), texts, strict=True):
            colour = "white" if value > 0.6 * top else "black"
            axes.text(
                column, row, text, ha="center", va="center", c=colour, size=size, in_layout=False
            )
    else:
        axes.figure.colorbar(mesh, ax=axes)
    across, down = (
        [short(name) for name in names] if len(names) <= MOST_NAMED else []
        for names in (columns, rows)
    )
    axes.set_xticks(range(len(across)), across, **slant(across))
    axes.set_yticks(range(len(down)), down)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def short(name: str, most: int = 18) -> str:
    """Both ends of a long name, since either may be what tells it from another."""
    return name if len(name) <= most else f"{name[: most // 2 - 1]}...{name[2 - most // 2 :]}"


def slant(labels: Sequence[str], room: int = 27) -> dict[str, Any]:
    """Text options that keep a panel's tick labels from running into each other."""
    crowded = max(map(len, labels), default=0) * len(labels) > room
    angle = 35 if len(labels) <= 6 else 70
    return {"rotation": angle, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
