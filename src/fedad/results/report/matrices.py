"""Figures of counts and scores by class and by client."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from fedad.results.report import factors
from fedad.results.report.figure import COLOURS, Figure, Sheet, short, slant
from fedad.results.report.group import Group
from fedad.results.report.study import Study
from fedad.results.report.trial import Trial
from fedad.results.wording import count, natural

_MOST_PANELS = 6
_MOST_WRITTEN = 8  # cells a side that have room for their numbers
_MOST_NAMED = 16


def confusion(study: Study) -> Figure:
    classes = study.facts.classes
    sheet = Sheet(study, len(study.featured), 2.1)
    for axes, group in zip(sheet.axes, study.featured, strict=True):
        counts = np.sum([trial.facts.confusion for trial in group.trials], axis=0) / len(
            group.seeds
        )
        shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1e-9)
        detailed = len(classes) <= 4
        texts = [
            f"{share:.0%}" + f"\n({round(amount, 1):g})" * detailed
            for share, amount in zip(shares.flat, counts.flat, strict=True)
        ]
        _heat(axes, shares, texts, classes, classes)
        axes.set(title=sheet.label(group, 30), xlabel="Predicted", ylabel="True")
    caption = "Confusion matrices on test data: the share of each true class, and its scans."
    return sheet.finish("confusion", caption + study.pooling)


def cross_site(study: Study, groups: Sequence[Group], name: str = "cross-site") -> Figure | None:
    if not groups:
        return None
    sheet = Sheet(study, len(groups), 2.45)
    for axes, group in zip(sheet.axes, groups, strict=True):
        assert group.cross_site is not None
        matrix = group.cross_site["accuracy"].unstack()
        matrix = matrix.loc[sorted(matrix.index, key=natural), sorted(matrix.columns, key=natural)]
        values = matrix.to_numpy()
        texts = ["" if np.isnan(value) else f"{value:.2f}" for value in values.flat]
        _heat(axes, values, texts, list(matrix.index), list(matrix.columns))
        axes.set(title=sheet.label(group, 30), xlabel="Tested on", ylabel="Trained on")
    caption = "Accuracy of each client's own model on each client's test scans, averaged over runs."
    return sheet.finish(name, caption)


def class_shares(study: Study) -> Figure | None:
    partitions: dict[str, Trial] = {}
    for group in study.groups:
        if group.trials[0].shares is not None and group.clients > 1:
            name = factors.shown("partition.name", group.settings.get("partition.name"))
            alpha = group.settings.get("partition.alpha")
            title = f"{name}{f' ({alpha})' if alpha else ''}, {count(group.clients, 'client')}"
            partitions.setdefault(title, group.trials[0])
    if not (titles := sorted(partitions, key=natural)[:_MOST_PANELS]):
        return None
    sheet = Sheet(study, len(titles), 2.0)
    for axes, title in zip(sheet.axes, titles, strict=True):
        counts = partitions[title].shares
        assert counts is not None
        counts = counts.loc[sorted(counts.index, key=natural)]
        totals = counts.sum(axis=1).to_numpy()
        shares = counts.to_numpy() / totals[:, None]
        rows, named = np.arange(len(counts)), len(counts) <= _MOST_NAMED
        for code, (own, end) in enumerate(zip(shares.T, shares.cumsum(axis=1).T, strict=True)):
            colour = COLOURS[code % len(COLOURS)]
            axes.barh(rows, own, 0.8 if named else 1, end - own, color=colour)
        labels = [f"{short(name)} ({n})" for name, n in zip(counts.index, totals, strict=True)]
        axes.set_yticks(*((rows, labels) if named else ([],)))
        axes.set(title=title, xlabel="Share of training scans", xlim=(0, 1))
        axes.invert_yaxis()
    sheet.legend([short(name) for name in study.facts.classes], linewidth=5)
    caption = (
        "Each client's classes before oversampling, for the first seed and fold. Its number of "
        "training scans is in parentheses."
    )
    return sheet.finish("class-shares", caption)


def _heat(
    axes: Axes, values: np.ndarray, texts: list[str], rows: Sequence[str], columns: Sequence[str]
) -> None:
    edges = (np.arange(len(names) + 1) - 0.5 for names in (columns, rows))
    mesh = axes.pcolormesh(*edges, values, cmap="Blues", vmin=0, vmax=1)
    axes.invert_yaxis()
    if max(values.shape) <= _MOST_WRITTEN:
        size = 7 if max(values.shape) <= 6 else 5.5
        for ((row, column), value), text in zip(np.ndenumerate(values), texts, strict=True):
            colour = "white" if value > 0.6 else "black"
            axes.text(
                column, row, text, ha="center", va="center", c=colour, size=size, in_layout=False
            )
    else:
        axes.figure.colorbar(mesh, ax=axes)
    across, down = (
        [short(name) for name in names] if len(names) <= _MOST_NAMED else []
        for names in (columns, rows)
    )
    axes.set_xticks(range(len(across)), across, **slant(across))
    axes.set_yticks(range(len(down)), down)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
