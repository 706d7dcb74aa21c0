"""The tables and figures that are particular to survival."""

import numpy as np

from fedad.results.estimates import Estimates, Predictions
from fedad.results.report import tables
from fedad.results.report.configuration import Configuration
from fedad.results.report.figure import COLOURS, GUIDE, Canvas, Figure
from fedad.results.report.study import Study
from fedad.results.report.table import ReportTable, Row
from fedad.results.survival import CALIBRATION, kaplan_meier, known_at_horizon
from fedad.results.wording import series

_GROUPS = ("Low", "Medium", "High")
_MOST_STEPS = 1000  # of a curve


def own_tables(study: Study) -> list[ReportTable]:
    return [at_horizon(study)]


def own_figures(study: Study) -> list[Figure | None]:
    members = [one for one in study.featured if one.repeats]
    return [risk_groups(study, members), calibration(study, members)] if members else []


def at_horizon(study: Study) -> ReportTable:
    rows = []
    for one in study.configurations:
        found: Estimates = one.details if one.repeats else one.main
        cells: Row = {"Horizon": _horizons([one])}
        cells |= tables.scores(study, found, [name for name in CALIBRATION if name in found.scores])
        rows.append(study.row(one, cells))
    caption = (
        "The risk of the event by the horizon, on test data. The observed risk is the Kaplan-Meier "
        f"estimate, and perfect calibration has a ratio and a slope of 1. {tables.INTERVALS}"
    )
    if len({run.run.result["horizon"] for run in study.runs}) > 1:
        caption += " The runs differ in their horizon, so their Brier scores do not compare."
    return study.table("horizon", caption, rows)


def risk_groups(study: Study, members: list[Configuration]) -> Figure:
    canvas = Canvas(study, len(members), 2.6 if len(members) > 1 else 3.2)
    for axes, one in zip(canvas.axes, members, strict=True):
        scored = one.repeats[0][0]
        (time, event, _), group = scored.truth.T, _groups(scored.output[:, 0], len(_GROUPS))
        ticks = np.array(axes.xaxis.get_major_locator().tick_values(0, time.max()))
        ticks = ticks[:: 1 + len(ticks) // 7]
        ticks, at_risk = ticks[(ticks >= 0) & (ticks <= time.max())], []
        for number, colour in enumerate(COLOURS[: len(_GROUPS)]):
            own = group == number
            at_risk.append((time[own, None] >= ticks).sum(axis=0))
            if own.any():
                times, free = kaplan_meier(time[own], event[own])
                kept = np.unique(np.linspace(0, len(times), _MOST_STEPS).astype(int))
                axes.step(np.r_[0, times][kept], free[kept], where="post", color=colour)
        counts = zip(ticks, *at_risk, strict=True)
        axes.set_xticks(ticks, ["{:g}\n\n{}\n{}\n{}".format(*column) for column in counts])
        axes.set(title=canvas.label(one, 30), ylim=(-0.02, 1.02), ylabel="Share free of the event")
        axes.set_xlabel("Time, and scans at risk")
    canvas.legend([f"{name} risk" for name in _GROUPS])
    seed = ", for the first seed" if any(len(one.repeats) > 1 for one in members) else ""
    caption = (
        f"Kaplan-Meier curves of the test scans by third of the predicted risk{seed}. The rows of "
        "numbers are the scans still at risk, from low to high risk."
    )
    return canvas.finish("kaplan-meier", caption)


def calibration(study: Study, members: list[Configuration]) -> Figure:
    canvas, top = Canvas(study, 1, 3.2), 0.05
    for one, colour in zip(members, COLOURS, strict=False):
        scored = Predictions.join([scored for scored, _ in one.repeats])
        points = reliability(scored, int(np.clip(one.main.people // 40, 3, 10)))
        canvas.axes[0].plot(*points, "o-", color=colour, linewidth=1)
        top = max(top, 1.08 * np.nanmax(points))
    canvas.axes[0].plot([0, top], [0, top], **GUIDE)
    canvas.axes[0].set(
        xlabel=f"Predicted risk by time {_horizons(members)}", ylabel="Observed risk"
    )
    canvas.legend([canvas.label(one) for one in members])
    caption = (
        "Calibration on test data, in bins of equally many scans, against each bin's Kaplan-Meier "
        "estimate. The diagonal is perfect."
    )
    return canvas.finish("calibration", caption)


def reliability(scored: Predictions, bins: int) -> np.ndarray:
    """Each bin's mean predicted risk, and its observed one: NaN if it was not followed so long."""
    group, points = _groups(scored.output[:, 1], bins), []
    for own in (group == number for number in np.unique(group)):
        known, case = known_at_horizon(scored.truth[own])
        points.append(
            (scored.output[own, 1].mean(), (known * case).mean() if known.any() else np.nan)
        )
    return np.transpose(points)


def _groups(values: np.ndarray, count: int) -> np.ndarray:
    return np.quantile(values, np.arange(1, count) / count).searchsorted(values)


def _horizons(members: list[Configuration]) -> str:
    found = {run.run.result["horizon"] or 0 for one in members for run in one.runs}
    return series([f"{horizon:g}" for horizon in sorted(found)], "or")
