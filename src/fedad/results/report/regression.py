"""The tables and figures that are particular to regression."""

import numpy as np

from fedad.results.estimates import Predictions
from fedad.results.report import tables
from fedad.results.report.figure import COLOURS, GUIDE, Canvas, Figure
from fedad.results.report.study import Study
from fedad.results.report.table import Estimate, ReportTable

_OPAQUE_DOTS = 300  # with more, each is fainter


def own_tables(study: Study) -> list[ReportTable]:
    rows = [
        study.row(one, tables.scores(study, one.main, ("bias", "r")))
        for one in study.configurations
        if "bias" in one.main.scores  # a private deployment does not release it
    ]
    caption = (
        "How predictions agree with the true values on test data. The mean error is positive if "
        f"they are too high. {tables.INTERVALS}"
    )
    return [study.table("agreement", caption, rows)]


def own_figures(study: Study) -> list[Figure | None]:
    return [predicted_against_true(study)]


def predicted_against_true(study: Study) -> Figure | None:
    if not (members := [one for one in study.featured if one.repeats]):
        return None
    canvas = Canvas(study, len(members), 2.4 if len(members) > 1 else 3.2)
    joined = [Predictions.join([scored for scored, _ in one.repeats]) for one in members]
    values = np.concatenate([np.r_[scored.truth, scored.output] for scored in joined])
    margin = 0.03 * np.ptp(values) or 1
    ends = (values.min() - margin, values.max() + margin)
    for axes, one, scored, colour in zip(canvas.axes, members, joined, COLOURS, strict=False):
        opacity = float(np.clip(_OPAQUE_DOTS / len(scored.truth), 0.05, 0.7))
        axes.scatter(scored.truth, scored.output, 7, colour, alpha=opacity, lw=0, rasterized=True)
        axes.plot(ends, ends, **GUIDE)
        error = f"MAE {Estimate.of(one.main, 'mae', '.3g')}"
        axes.text(0.03, 0.97, error, transform=axes.transAxes, va="top", size=6.5)
        axes.set(title=canvas.label(one, 30), xlabel="True", ylabel="Predicted")
        axes.set(xlim=ends, ylim=ends)
    caption = "Predicted against true values, with a dot for each test scan of each run."
    return canvas.finish("predicted-against-true", f"{caption} The diagonal is perfect.")
