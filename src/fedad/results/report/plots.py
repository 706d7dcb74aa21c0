"""Figures that compare configurations."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.ticker import MaxNLocator

from fedad.results.metrics import NAMES
from fedad.results.report import factors
from fedad.results.report.effects import BACKBONE, Level
from fedad.results.report.figure import COLOURS, GUIDE, Figure, Sheet, short, slant
from fedad.results.report.group import Group
from fedad.results.report.study import Study
from fedad.results.report.table import Estimate
from fedad.results.report.tables import chance
from fedad.results.report.trial import Scored

_MOST_ROWS = 40
_MOST_PANELS = 6
_MOST_LEVELS = 12


def overview(study: Study) -> Figure:
    groups = study.best(_MOST_ROWS)
    sheet = Sheet(study, 3, 0.55 + 0.155 * max(len(groups), 3))
    leading = [group.settings.get(key) for group in groups for key in study.factors[:1] or [""]]
    shades = {value: COLOURS[n % len(COLOURS)] for n, value in enumerate(dict.fromkeys(leading))}
    colours = [shades[value] for value in leading]
    rows = np.arange(len(groups))
    for axes, name in zip(sheet.axes, ("accuracy", "balanced_accuracy", "auc"), strict=True):
        values, lows, highs = _ends([group.evidence.estimate(name) for group in groups])
        axes.hlines(rows, lows, highs, colors=colours, linewidth=1)
        axes.scatter(values, rows, s=10, c=colours, zorder=3)
        axes.vlines([chance(group, name) for group in groups], rows - 0.5, rows + 0.5, "#999", lw=1)
        axes.set(xlabel=NAMES[name], ylim=(len(groups) - 0.4, -0.6), yticks=[])
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        axes.grid(axis="x", color="#EEEEEE")
        axes.set_axisbelow(True)
        axes.spines["left"].set_visible(False)
        axes.tick_params(axis="y", length=0)
    sheet.axes[0].set_yticks(rows, [sheet.label(group) for group in groups], size=7)
    which = f" The {len(groups)} best on validation data." * (len(groups) < len(study.groups))
    caption = "Test scores with 95 % intervals. The grey line is the majority baseline."
    return sheet.finish("overview", caption + which)


def effects(study: Study, found: Mapping[str, Sequence[Level]]) -> Figure | None:
    panels = [
        levels for levels in found.values() if len({lv.value for lv in levels}) <= _MOST_LEVELS
    ]
    # Where the backbones are the series, a panel of their own would say nothing new.
    panels = [levels for levels in panels if levels[0].factor != BACKBONE] or panels
    if not (panels := panels[:_MOST_PANELS]):
        return None
    sheet = Sheet(study, len(panels), 2.1)
    series: dict[object, list[Group]] = {}
    for level in (level for levels in panels for level in levels):
        series.setdefault(level.backbone, []).extend(level.groups)
    for axes, levels in zip(sheet.axes, panels, strict=True):
        factor = levels[0].factor
        values = sorted({level.value for level in levels}, key=factors.order)
        for place, backbone in enumerate(series):
            own = [level for level in levels if level.backbone == backbone]
            shift = (place - (len(series) - 1) / 2) * 0.3 / len(series)
            x = [values.index(level.value) + shift for level in own]
            y, lows, highs = _ends([level.evidence.estimate("balanced_accuracy") for level in own])
            colour = COLOURS[place % len(COLOURS)]
            axes.vlines(x, lows, highs, colour, linewidth=1)
            axes.plot(x, y, "o", color=colour)
        labels = [
            sheet.marked(
                factors.shown(factor, value),
                [group for level in levels if level.value == value for group in level.groups],
            )
            for value in values
        ]
        axes.set_xticks(range(len(values)), labels, **slant(labels, 27 if len(panels) > 1 else 45))
        axes.set(xlabel=factors.title(factor), xlim=(-0.5, len(values) - 0.5))
        axes.axhline(1 / len(study.facts.classes), **GUIDE)
    limits = [limit for axes in sheet.axes for limit in axes.get_ylim()]
    for axes in sheet.axes:
        axes.set_ylim(min(limits), max(limits))
    for axes in sheet.axes[::3]:
        axes.set_ylabel(NAMES["balanced_accuracy"])
    if len(series) > 1:
        names = [sheet.marked(factors.shown(BACKBONE, key), own) for key, own in series.items()]
        sheet.legend(names, marker="o", linewidth=0)
    caption = (
        "Test balanced accuracy by each factor, averaged over the others, with 95 % intervals. "
        "The dashed line is chance."
    )
    return sheet.finish("effects", caption)


def learning_curves(study: Study) -> Figure | None:
    if not any(trial.curves for trial in study.trials):
        return None
    sheet = Sheet(study, 3, 2.1)
    titles = {
        "train_loss": "Training loss",
        "val_loss": "Validation loss",
        "val_balanced_accuracy": "Validation balanced accuracy",
    }
    for axes, (column, title) in zip(sheet.axes, titles.items(), strict=True):
        others = [group for group in study.groups if group not in study.featured]
        faint = [line for group in others for line in _lines(group, column)]
        # A diverging run among the rest must not squash the curves that are named.
        axes.add_collection(LineCollection(faint, colors="#DDDDDD", lw=0.5), autolim=False)
        for group, colour in zip(study.featured, COLOURS, strict=False):
            if lines := _lines(group, column):
                if len(lines) > 1:
                    axes.add_collection(LineCollection(lines, colors=colour, lw=0.4, alpha=0.2))
                shared = min(map(len, lines))
                mean = np.mean([line[:shared] for line in lines], axis=0)
                axes.plot(*mean.T, color=colour, marker="o" if shared == 1 else None)
        axes.set(xlabel="Round", ylabel=title)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    sheet.legend([sheet.label(group) for group in study.featured])
    caption = "Learning curves."
    if any(len(_lines(group, "round")) > 1 for group in study.featured):
        caption += " Thin lines are single runs or clients; thick ones their mean, until one stops."
    if len(study.featured) < len(study.groups):
        caption += " The best configurations on validation data are in colour, the rest in grey."
    return sheet.finish("learning-curves", caption)


def roc(study: Study) -> Figure | None:
    if not (groups := [group for group in study.featured if group.repeats]):
        return None
    classes = study.facts.classes
    codes = [1] if len(classes) == 2 else range(len(classes))[:_MOST_PANELS]
    sheet = Sheet(study, len(codes), 2.4 if len(codes) > 1 else 3.2)
    grid = np.linspace(0, 1, 501)
    for axes, code in zip(sheet.axes, codes, strict=True):
        for group, colour in zip(groups, COLOURS, strict=False):
            curves = [roc_curve(scored, code, grid) for scored, _ in group.repeats]
            axes.plot([0, *grid], [0, *np.mean(curves, axis=0)], color=colour, linewidth=1)
        _unit_square(axes, "1 - specificity", "Sensitivity")
        axes.set_title(f"{short(classes[code])} vs {short(classes[0]) if codes == [1] else 'rest'}")
    sheet.legend([sheet.label(group) for group in groups])
    some = f", for the first {_MOST_PANELS} classes" * (len(classes) > _MOST_PANELS)
    return sheet.finish("roc", f"ROC curves on test data{some}.{study.pooling}")


def calibration(study: Study) -> Figure | None:
    if not (groups := [group for group in study.featured if group.repeats]):
        return None
    classes = study.facts.classes
    sheet = Sheet(study, 1, 3.2)
    for group, colour in zip(groups, COLOURS, strict=False):
        scored = Scored.join([scored for scored, _ in group.repeats])
        bins = int(np.clip((group.people or 0) // 20, 3, 10))
        sheet.axes[0].plot(*reliability(scored, bins), "o-", color=colour, linewidth=1)
    if len(classes) == 2:
        _unit_square(
            sheet.axes[0], f"Predicted probability of {short(classes[1])}", "Observed share"
        )
    else:
        _unit_square(sheet.axes[0], "Probability of the predicted class", "Share correct")
    sheet.legend([sheet.label(group) for group in groups])
    caption = "Calibration on test data, in bins of equally many scans. The diagonal is perfect."
    return sheet.finish("calibration", caption)


def roc_curve(scored: Scored, code: int, grid: np.ndarray) -> np.ndarray:
    """The true positive rate at each false positive rate, for one class against the rest."""
    positive = scored.labels == code
    if positive.all() or not positive.any():
        return np.full(len(grid), np.nan)
    _, rank = np.unique(-scored.probabilities[:, code], return_inverse=True)
    false, true = (np.r_[0, np.bincount(rank, kind).cumsum()] for kind in (~positive, positive))
    return np.interp(grid, false / false[-1], true / true[-1])


def reliability(scored: Scored, bins: int) -> tuple[np.ndarray, np.ndarray]:
    """Each bin's mean stated probability, and how often that came true."""
    labels, probabilities = scored.labels, scored.probabilities
    claim = np.ones_like(labels) if probabilities.shape[1] == 2 else probabilities.argmax(axis=1)
    stated = probabilities[np.arange(len(labels)), claim]
    edges = np.quantile(stated, np.arange(1, bins) / bins)
    _, which, sizes = np.unique(edges.searchsorted(stated), return_inverse=True, return_counts=True)
    return np.bincount(which, stated) / sizes, np.bincount(which, labels == claim) / sizes


def _lines(group: Group, column: str) -> list[np.ndarray]:
    curves = (curve for trial in group.trials for curve in trial.curves)
    return [np.column_stack([curve["round"], curve[column]]) for curve in curves]


def _ends(estimates: Sequence[Estimate]) -> np.ndarray:
    """Values, lows and highs. A backbone has none for a factor that it never varied."""
    ends = [(e.value, *(e.interval or (e.value, e.value))) for e in estimates]
    return np.reshape(ends, (-1, 3)).T


def _unit_square(axes: Axes, xlabel: str, ylabel: str) -> None:
    axes.plot([0, 1], [0, 1], **GUIDE)
    axes.set(xlabel=xlabel, ylabel=ylabel, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
