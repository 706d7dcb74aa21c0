"""The figures that every task has."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.collections import LineCollection
from matplotlib.ticker import MaxNLocator

from fedad.results.report import factors
from fedad.results.report.configuration import Configuration
from fedad.results.report.effects import BACKBONE, Level
from fedad.results.report.figure import (
    COLOURS,
    GUIDE,
    MOST_NAMED,
    Canvas,
    Figure,
    error_bars,
    heatmap,
    short,
    slant,
)
from fedad.results.report.study import Study
from fedad.results.report.table import Estimate
from fedad.results.wording import count, natural

_MOST_ROWS = 40
_MOST_PANELS = 6
_MOST_LEVELS = 12


def overview(study: Study) -> Figure:
    members = study.top(_MOST_ROWS)
    names = study.scorer.brief[:3]
    canvas = Canvas(study, len(names), 0.55 + 0.155 * max(len(members), 3))
    leading = [one.settings.get(key) for one in members for key in study.factors[:1] or [""]]
    shades = {value: COLOURS[n % len(COLOURS)] for n, value in enumerate(dict.fromkeys(leading))}
    colours = [shades[value] for value in leading]
    rows = np.arange(len(members))
    for axes, name in zip(canvas.axes, names, strict=True):
        error_bars(axes, rows.tolist(), [Estimate.of(one.main, name) for one in members], colours)
        for kind, colour in (("constant", "#999"), ("site", "#A33A00"), ("client", "#A33A00")):
            values = [one.baseline(kind, name) for one in members]
            axes.vlines(values, rows - 0.5, rows + 0.5, colour, lw=1)
        axes.set(xlabel=study.scorer.title(name), ylim=(len(members) - 0.4, -0.6), yticks=[])
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        axes.grid(axis="x", color="#EEEEEE")
        axes.set_axisbelow(True)
        axes.spines["left"].set_visible(False)
        axes.tick_params(axis="y", length=0)
    canvas.axes[0].set_yticks(rows, [canvas.label(one) for one in members], size=7)
    caption = (
        f"Test scores with 95 % intervals. The {study.scorer.baseline_title.lower()} baseline is "
        "grey, and any site-only or client-only baseline is brown."
    )
    if len(members) < len(study.configurations):
        caption += f" Shown are the {len(members)} with the {study.criterion}."
    return canvas.finish("overview", caption)


def effects(study: Study, found: Mapping[str, Sequence[Level]]) -> Figure | None:
    panels = [
        levels for levels in found.values() if len({lv.value for lv in levels}) <= _MOST_LEVELS
    ]
    # Where the backbones are the series, a panel of their own would say nothing new.
    panels = [levels for levels in panels if levels[0].factor != BACKBONE] or panels
    if not (panels := panels[:_MOST_PANELS]):
        return None
    canvas, name = Canvas(study, len(panels), 2.1), study.scorer.headline
    series: dict[object, list[Configuration]] = {}
    for level in (level for levels in panels for level in levels):
        series.setdefault(level.backbone, []).extend(level.side.members)
    for axes, levels in zip(canvas.axes, panels, strict=True):
        factor = levels[0].factor
        values = sorted({level.value for level in levels}, key=factors.order)
        for place, backbone in enumerate(series):
            own = [level for level in levels if level.backbone == backbone]
            shift = (place - (len(series) - 1) / 2) * 0.3 / len(series)
            x = [values.index(level.value) + shift for level in own]
            y = [Estimate.of(level.side.estimates("main"), name) for level in own]
            error_bars(axes, x, y, COLOURS[place % len(COLOURS)], upright=True)
        labels = [
            canvas.marked(
                factors.shown(factor, value),
                [one for level in levels if level.value == value for one in level.side.members],
            )
            for value in values
        ]
        axes.set_xticks(range(len(values)), labels, **slant(labels, 27 if len(panels) > 1 else 45))
        axes.set(xlabel=factors.title(factor), xlim=(-0.5, len(values) - 0.5))
        axes.axhline(study.configurations[0].baseline("constant", name), **GUIDE)
    limits = [limit for axes in canvas.axes for limit in axes.get_ylim()]
    for axes in canvas.axes:
        axes.set_ylim(min(limits), max(limits))
    for axes in canvas.axes[::3]:
        axes.set_ylabel(study.scorer.title(name))
    if len(series) > 1:
        names = [canvas.marked(factors.shown(BACKBONE, key), own) for key, own in series.items()]
        canvas.legend(names, marker="o", linewidth=0)
    caption = (
        f"Test {study.scorer.noun(name)} by each factor, averaged over the others, with 95 % "
        f"intervals. The dashed line is the {study.scorer.baseline_title.lower()} baseline."
    )
    return canvas.finish("effects", caption)


def learning_curves(study: Study) -> Figure | None:
    if not any(run.histories for run in study.runs):
        return None
    canvas = Canvas(study, 3, 2.1)
    titles = {
        "train_loss": "Training loss",
        "val_loss": "Validation loss",
        f"val_{study.scorer.headline}": f"Validation {study.scorer.noun(study.scorer.headline)}",
    }
    for axes, (column, title) in zip(canvas.axes, titles.items(), strict=True):
        others = [one for one in study.configurations if one not in study.featured]
        faint = [line for one in others for line in _lines(one, column)]
        # A diverging run among the rest must not squash the curves that are named.
        axes.add_collection(LineCollection(faint, colors="#DDDDDD", lw=0.5), autolim=False)
        for one, colour in zip(study.featured, COLOURS, strict=False):
            if lines := _lines(one, column):
                if len(lines) > 1:
                    axes.add_collection(LineCollection(lines, colors=colour, lw=0.4, alpha=0.2))
                shared = min(map(len, lines))
                mean = np.mean([line[:shared] for line in lines], axis=0)
                axes.plot(*mean.T, color=colour, marker="o" if shared == 1 else None)
        axes.set(xlabel="Round", ylabel=title)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    canvas.legend([canvas.label(one) for one in study.featured])
    caption = "Learning curves."
    if any(len(_lines(one, "round")) > 1 for one in study.featured):
        caption += " Thin lines are single runs or clients; thick ones their mean, until one stops."
    if len(study.featured) < len(study.configurations):
        caption += f" Those with the {study.criterion} are in colour, the rest in grey."
    return canvas.finish("learning-curves", caption)


def cross_site(
    study: Study, members: Sequence[Configuration], name: str = "cross-site"
) -> Figure | None:
    if not members:
        return None
    canvas = Canvas(study, len(members), 2.45)
    for axes, one in zip(canvas.axes, members, strict=True):
        assert one.cross_site is not None
        matrix = one.cross_site.iloc[:, 0].unstack()
        matrix = matrix.loc[sorted(matrix.index, key=natural), sorted(matrix.columns, key=natural)]
        values = matrix.to_numpy()
        texts = ["" if np.isnan(value) else f"{value:.2f}" for value in values.flat]
        heatmap(axes, values, texts, list(matrix.index), list(matrix.columns))
        axes.set(title=canvas.label(one, 30), xlabel="Tested on", ylabel="Trained on")
    title = study.scorer.title(study.scorer.main[0])
    caption = f"{title} of each client's own model on each client's test scans, averaged over runs."
    return canvas.finish(name, caption)


def class_shares(study: Study) -> Figure | None:
    partitions: dict[str, pd.DataFrame] = {}
    for one in study.configurations:
        cohort = one.runs[0].run.cohort
        if cohort is not None and study.facts.classes and one.clients > 1:
            name = factors.shown("partition.name", one.settings.get("partition.name"))
            alpha = one.settings.get("partition.alpha")
            title = f"{name}{f' ({alpha})' if alpha else ''}, {count(one.clients, 'client')}"
            partitions.setdefault(title, cohort)
    if not (titles := sorted(partitions, key=natural)[:_MOST_PANELS]):
        return None
    canvas = Canvas(study, len(titles), 2.0)
    for axes, title in zip(canvas.axes, titles, strict=True):
        training = partitions[title][partitions[title]["role"] == "train"]
        counts = training.value_counts(["client", "label"]).unstack(fill_value=0)
        counts = counts.reindex(columns=list(study.facts.classes), fill_value=0)
        counts = counts.loc[sorted(counts.index, key=natural)]
        totals = counts.sum(axis=1).to_numpy()
        shares = counts.to_numpy() / totals[:, None]
        rows, named = np.arange(len(counts)), len(counts) <= MOST_NAMED
        for code, (own, end) in enumerate(zip(shares.T, shares.cumsum(axis=1).T, strict=True)):
            colour = COLOURS[code % len(COLOURS)]
            axes.barh(rows, own, 0.8 if named else 1, end - own, color=colour)
        labels = [f"{short(name)} ({n})" for name, n in zip(counts.index, totals, strict=True)]
        axes.set_yticks(*((rows, labels) if named else ([],)))
        axes.set(title=title, xlabel="Share of training scans", xlim=(0, 1))
        axes.invert_yaxis()
    canvas.legend([short(name) for name in study.facts.classes], linewidth=5)
    caption = (
        "Each client's classes before oversampling, for the first seed and fold. Its number of "
        "training scans is in parentheses."
    )
    return canvas.finish("class-shares", caption)


def _lines(one: Configuration, column: str) -> list[np.ndarray]:
    curves = (curve for run in one.runs for curve in run.histories)
    return [np.column_stack([curve["round"], curve[column]]) for curve in curves]
