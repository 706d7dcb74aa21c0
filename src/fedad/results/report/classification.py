"""The tables and figures that are particular to classification."""

import numpy as np
from matplotlib.axes import Axes

from fedad.results.estimates import Predictions
from fedad.results.metrics import CALIBRATION, RATES
from fedad.results.report import tables
from fedad.results.report.figure import COLOURS, GUIDE, Canvas, Figure, heatmap, short
from fedad.results.report.study import Study
from fedad.results.report.table import Estimate, ReportTable, Row

_MOST_PANELS = 6


def own_tables(study: Study) -> list[ReportTable]:
    return [per_class(study), probabilities(study)]


def own_figures(study: Study) -> list[Figure | None]:
    return [roc(study), confusion(study), calibration(study)]


def per_class(study: Study) -> ReportTable:
    rows = []
    for one in study.configurations:
        for code, name in enumerate(study.facts.classes):
            rates = {study.scorer.title(n): Estimate.of(one.main, f"{n}/{code}") for n in RATES}
            rows.append(study.row(one, Row(Class=name) | rates))
    caption = (
        "Each class against the rest, on test data. PPV and NPV are the positive and negative "
        f"predictive values at this cohort's prevalence. {tables.INTERVALS}"
    )
    return study.table("classes", caption, rows)


def probabilities(study: Study) -> ReportTable:
    rows = [
        study.row(
            one,
            tables.scores(study, one.main, ("auprc", "brier"))
            | tables.scores(study, one.details, CALIBRATION),
        )
        for one in study.configurations
        if one.repeats
    ]
    caption = (
        "The quality of the predicted probabilities on test data. Perfect calibration has slope 1 "
        "and intercept 0; calibration in the large is the intercept with the slope held at 1. "
        f"{tables.INTERVALS}"
    )
    return study.table("probabilities", caption, rows)


def confusion(study: Study) -> Figure | None:
    if not all(run.facts.confusion for one in study.featured for run in one.runs):
        return None  # a private deployment has only noisy scores
    classes = study.facts.classes
    canvas = Canvas(study, len(study.featured), 2.1)
    for axes, one in zip(canvas.axes, study.featured, strict=True):
        counts = np.sum([run.facts.confusion for run in one.runs], axis=0)
        shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        texts = [
            f"{share:.0%}\n({amount:,})" if len(classes) <= 4 else f"{share:.0%}"
            for share, amount in zip(shares.flat, counts.flat, strict=True)
        ]
        heatmap(axes, shares, texts, classes, classes)
        axes.set(title=canvas.label(one, 30), xlabel="Predicted", ylabel="True")
    caption = "Confusion matrices on test data: the share of each true class, and its scans."
    summed = (
        " Counts are summed over the runs." if len(study.runs) > len(study.configurations) else ""
    )
    return canvas.finish("confusion", caption + summed)


def roc(study: Study) -> Figure | None:
    if not (members := [one for one in study.featured if one.repeats]):
        return None
    classes = study.facts.classes
    codes = [1] if len(classes) == 2 else range(len(classes))[:_MOST_PANELS]
    canvas = Canvas(study, len(codes), 2.4 if len(codes) > 1 else 3.2)
    grid = np.linspace(0, 1, 501)
    for axes, code in zip(canvas.axes, codes, strict=True):
        for one, colour in zip(members, COLOURS, strict=False):
            curves = [roc_curve(scored, code, grid) for scored, _ in one.repeats]
            area = f"AUC {Estimate.of(one.main, f'auc/{code}', '.2f')}"
            axes.plot([0, *grid], [0, *np.mean(curves, axis=0)], color=colour, lw=1, label=area)
        axes.legend(loc="lower right", fontsize=6, handlelength=1, labelspacing=0.2, borderpad=0)
        _unit_square(axes, "1 - specificity", "Sensitivity")
        axes.set_title(f"{short(classes[code])} vs {short(classes[0]) if codes == [1] else 'rest'}")
    canvas.legend([canvas.label(one) for one in members])
    some = f", for the first {_MOST_PANELS} classes" if len(classes) > _MOST_PANELS else ""
    return canvas.finish("roc", f"ROC curves on test data{some}.{study.pooling}")


def calibration(study: Study) -> Figure | None:
    if not (members := [one for one in study.featured if one.repeats]):
        return None
    classes = study.facts.classes
    canvas = Canvas(study, 1, 3.2)
    for one, colour in zip(members, COLOURS, strict=False):
        scored = Predictions.join([scored for scored, _ in one.repeats])
        scored = scored._replace(output=scored.output[:, : len(classes)])  # less any threshold
        bins = int(np.clip(one.main.people // 20, 3, 10))
        canvas.axes[0].plot(*reliability(scored, bins), "o-", color=colour, linewidth=1)
    if len(classes) == 2:
        _unit_square(
            canvas.axes[0], f"Predicted probability of {short(classes[1])}", "Observed share"
        )
    else:
        _unit_square(canvas.axes[0], "Probability of the predicted class", "Share correct")
    canvas.legend([canvas.label(one) for one in members])
    caption = "Calibration on test data, in bins of equally many scans. The diagonal is perfect."
    return canvas.finish("calibration", caption)


def roc_curve(scored: Predictions, code: int, grid: np.ndarray) -> np.ndarray:
    """The true positive rate at each false positive rate, for one class against the rest."""
    positive = scored.truth == code
    if positive.all() or not positive.any():
        return np.full(len(grid), np.nan)
    _, rank = np.unique(-scored.output[:, code], return_inverse=True)
    false, true = (np.r_[0, np.bincount(rank, kind).cumsum()] for kind in (~positive, positive))
    return np.interp(grid, false / false[-1], true / true[-1])


def reliability(scored: Predictions, bins: int) -> tuple[np.ndarray, np.ndarray]:
    """Each bin's mean stated probability, and how often that came true."""
    labels, probabilities = scored.truth, scored.output
    claim = np.ones_like(labels) if probabilities.shape[1] == 2 else probabilities.argmax(axis=1)
    stated = probabilities[np.arange(len(labels)), claim]
    edges = np.quantile(stated, np.arange(1, bins) / bins)
    _, which, sizes = np.unique(edges.searchsorted(stated), return_inverse=True, return_counts=True)
    return np.bincount(which, stated) / sizes, np.bincount(which, labels == claim) / sizes


def _unit_square(axes: Axes, xlabel: str, ylabel: str) -> None:
    axes.plot([0, 1], [0, 1], **GUIDE)
    axes.set(xlabel=xlabel, ylabel=ylabel, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
