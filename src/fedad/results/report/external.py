"""Leave-one-site-out: scores at sites that a model never saw, beside its internal scores."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fedad.results.estimates import Estimates
from fedad.results.report import tables
from fedad.results.report.configuration import Configuration
from fedad.results.report.figure import COLOURS, GUIDE, Canvas, Figure, error_bars, short
from fedad.results.report.runs import UNSEEN_SITE
from fedad.results.report.study import Study
from fedad.results.report.table import Estimate, Number, ReportTable, Row
from fedad.results.wording import count

POOLED = "All sites"
_MOST_DRAWN = 3


class SiteScores(NamedTuple):
    site: str
    unseen: Estimates
    internal: Estimates | None  # of models that trained at every site
    validation: float  # of the first tested metric, on people of the training sites


def left_out(study: Study) -> list[Configuration]:
    """The configurations that were tested at sites which they never saw, by rank."""
    found = [one for one in study.configurations if one.settings["evaluation"] == UNSEEN_SITE]
    return sorted(found, key=study.rank, reverse=True)


def internal(study: Study, one: Configuration) -> Configuration | None:
    """The same settings without `test_site`, if they were run."""

    def rest(other: Configuration) -> dict:
        return {k: v for k, v in other.settings.items() if k not in ("evaluation", "folds")}

    matching = [
        other for other in study.configurations if other is not one and rest(other) == rest(one)
    ]
    return max(matching, key=lambda other: other.main.people, default=None)


def site_scores(study: Study, one: Configuration) -> Iterator[SiteScores]:
    twin, name = internal(study, one), study.scorer.tested[0]
    sites = list(dict.fromkeys(str(run.test_site) for run in one.runs))
    for site in sites:
        own = Configuration([run for run in one.runs if run.test_site == site])
        seen = twin.sites[site].main if twin and site in twin.sites else None
        yield SiteScores(site, own.main, seen, own.validation(name))
    if len(sites) > 1:
        yield SiteScores(POOLED, one.main, twin.main if twin else None, one.validation(name))


def table(study: Study, scores: dict[Configuration, list[SiteScores]]) -> ReportTable:
    scorer, rows = study.scorer, []
    name = scorer.tested[0]
    for one, sites in scores.items():
        for site, unseen, seen, validation in sites:
            cells: Row = {"Unseen site": site, "People": unseen.people or None}
            cells |= tables.scores(study, unseen)
            cells[f"Internal {scorer.noun(name)}"] = Estimate.of(seen, name) if seen else None
            cells[f"Validation {scorer.noun(name)}"] = (
                None if np.isnan(validation) else Number(validation)
            )
            rows.append(study.row(one, cells))
    caption = (
        "Leave-one-site-out: each site is scored by models that never saw it. The internal score "
        "is from the same settings without test_site, and the validation score from the other "
        f"sites' people who chose the round. {tables.INTERVALS}"
    )
    return study.table("unseen-sites", caption, rows)


def forest(study: Study, scores: dict[Configuration, list[SiteScores]]) -> Figure | None:
    if not (drawn := list(scores)[:_MOST_DRAWN]):
        return None
    name = study.scorer.tested[0]
    names = [own.site for one in drawn for own in scores[one]]
    sites = sorted(dict.fromkeys(names), key=lambda site: site == POOLED)
    canvas = Canvas(study, len(drawn), 0.9 + 0.22 * len(sites))
    for axes in canvas.axes[1:]:
        axes.sharex(canvas.axes[0])
    for axes, one in zip(canvas.axes, drawn, strict=True):
        for own in scores[one]:
            row = sites.index(own.site)
            inside = (
                Estimate.of(own.internal, name) if own.internal else Estimate(own.validation, None)
            )
            marker = "D" if own.site == POOLED else "o"
            error_bars(axes, [row - 0.13], [Estimate.of(own.unseen, name)], COLOURS[0], marker)
            error_bars(axes, [row + 0.13], [inside], COLOURS[1], marker)
        axes.axvline(study.scorer.chance[name], **GUIDE)
        axes.set(xlabel=study.scorer.title(name), ylim=(len(sites) - 0.5, -0.5), yticks=[])
        axes.set_title(canvas.label(one, 34))
    canvas.axes[0].set_yticks(range(len(sites)), [short(site) for site in sites])
    canvas.legend(["Site left out of training", "Internal"], marker="o")
    caption = (
        "Each site's score when it was left out of training, with 95 % intervals. An internal "
        "score without an interval is on validation data. The dashed line is chance."
    )
    return canvas.finish("forest", caption)


def finding(study: Study, scores: dict[Configuration, list[SiteScores]]) -> str:
    if not scores:
        return ""
    one, sites = next(iter(scores.items()))
    name, total = study.scorer.tested[0], sites[-1]
    noun, tested = study.scorer.noun(name), len({run.test_site for run in one.runs})
    where = count(tested, "unseen site") if tested > 1 else f"the unseen site {total.site}"
    text = f"At {where}, {noun} is {Estimate.of(total.unseen, name)}"
    if tested > 1:  # pooling also compares the outputs of different models, whose levels differ
        text += f" pooled, and {Estimate.of(one.within, name)} within a site"
    each = {own.site: own.unseen.scores[name] for own in sites[:-1]}
    if each := {site: value for site, value in each.items() if not np.isnan(value)}:
        low, high = min(each, key=each.__getitem__), max(each, key=each.__getitem__)
        text += f", from {each[low]:.3f} at {low} to {each[high]:.3f} at {high}"
    text += f" ({study.described(one)})" if len(scores) > 1 else ""
    if total.internal:
        return f"{text}. The internal {noun} is {Estimate.of(total.internal, name)}."
    return f"{text}. The internal {noun}, on validation data, is {Number(total.validation)}."
