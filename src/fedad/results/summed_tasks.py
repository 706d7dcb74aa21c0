"""`summed`'s steps for regression and survival: what each site adds, and the scores from that."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from fedad.errors import RunError
from fedad.results import bootstrap, regression, survival
from fedad.results.bootstrap import Draws
from fedad.results.estimates import Estimates, Predictions, chance_p
from fedad.results.scorers import Scorer, scorer_for
from fedad.results.summed_steps import BINS, NOBODY_REPORTS, Arrays, Ask, fit_bins, secret_weights

Measure = Callable[[Arrays, np.ndarray], Draws]  # from some columns of the sums, and `unseen`

_JOINT_BINS = 512


def site_sums(
    step: str, given: Arrays, task: Mapping[str, Any], test: pd.DataFrame, training: pd.DataFrame
) -> Arrays:
    """As `summed.site_sums`."""
    scorer = scorer_for(task)
    predictions, training = Predictions.of(scorer, test), scorer.distinct(training)
    people, person = np.unique(predictions.subjects, return_inverse=True)
    if step == "people":
        counts = [len(people), len(people) > 0, len(person), np.bincount(person)[person].sum()]
        return {"counts": np.array(counts)}
    weights = secret_weights(len(people))[person]
    own = scorer.constant_output(training) if len(training) else None
    if task["task"] == "regression":
        return _regression_sums(step, given, predictions, weights, own, len(training))
    return _survival_sums(step, given, predictions, weights, own)


def score(result: Mapping[str, Any], ask: Ask) -> dict[str, Any]:
    """As `summed.score`."""
    people, sites, scans, scans_of_person = ask("people", {})["counts"].round().astype(int).tolist()
    if not people:
        raise RunError(NOBODY_REPORTS)
    scorer = scorer_for(result)
    total, main, within, others = (_regression if result["task"] == "regression" else _survival)(
        result, ask
    )
    unseen = bootstrap.extra_weight(bootstrap.RESAMPLES) * scans_of_person / scans

    def estimates(measure: Measure) -> Estimates:
        observed = measure({name: sums[:, :1] for name, sums in total.items()}, np.zeros(1))
        drawn = {name: sums[:, 1:] for name, sums in total.items()}
        return Estimates(_observed(observed), people, lambda: measure(drawn, unseen))

    compared = estimates(within if sites > 1 else _tested(scorer, main))
    verdict = {"by": "site" if sites > 1 else "", "p": chance_p(scorer, compared)}
    scored = {"people": people, "scans": scans, **estimates(main).stored(), **others}
    return scored | {"within": compared.stored() | verdict}


def _regression(result: Mapping[str, Any], ask: Ask) -> tuple[Arrays, Measure, Measure, dict]:
    count, summed = ask("training", {})["training"]
    total = ask("sums", {"mean": np.array(summed / count)})
    baselines = {
        name: Estimates(_observed(regression.from_moments(total.pop(name), np.zeros(1))), 0).overall
        for name in ("baseline", "site_baseline")
    }
    return (
        total,
        lambda sums, unseen: regression.from_moments(sums["moments"], unseen),
        lambda sums, unseen: regression.within_from_sums(sums["within"], unseen),
        baselines,
    )


def _regression_sums(
    step: str,
    given: Arrays,
    predictions: Predictions,
    weights: np.ndarray,
    own_mean: np.ndarray | None,
    training_rows: int,
) -> Arrays:
    if step == "training":
        return {"training": training_rows * np.array([1, own_mean or 0])}
    truth, output = predictions.truth - given["mean"], predictions.output - given["mean"]
    lead = 0 if own_mean is None else own_mean - given["mean"]
    return {
        "moments": regression.moments(truth, output, weights),
        "within": regression.within_sums(truth, output, predictions.strata, weights),
        "baseline": regression.moments(truth, 0 * truth, weights[:, :1]),
        "site_baseline": regression.moments(truth, 0 * truth + lead, weights[:, :1]),
    }


def _survival(result: Mapping[str, Any], ask: Ask) -> tuple[Arrays, Measure, Measure, dict]:
    """Pairs across sites are counted in a table of time by risk score.

    It is exact for up to `_JOINT_BINS` distinct values of each, and close beyond.
    """
    edges, counts = fit_bins(2, ask)
    given = {"edges": edges, "merged": np.stack([_merged(own) for own in counts])}
    found = ask("tables", given)
    constant = -np.expm1(-result["horizon_hazard"])
    given |= {"pairs": _pairs(found["joint"]), "constant": np.array(constant)}
    total = ask("sums", given | {"weights": survival.censoring_weights(*found["censoring"])})

    def baseline(name: str, c_index: float | None) -> dict[str, float | None]:
        brier = survival.from_horizon_sums(total.pop(name), np.zeros(1))["brier"]
        return {"c_index": c_index} | Estimates(_observed({"brier": brier}), 0).overall

    def ranked(name: str) -> Measure:
        observed = total[name][:, 0]
        return lambda sums, unseen: {"c_index": survival.c_index(sums[name], observed, unseen)}

    def main(sums: Arrays, unseen: np.ndarray) -> Draws:
        return ranked("pairs")(sums, unseen) | survival.from_horizon_sums(sums["horizon"], unseen)

    # The site-only C-index would need each site's own rate of events.
    others = {"baseline": baseline("baseline", 0.5), "site_baseline": baseline("site_only", None)}
    return total, main, ranked("within"), others | {"events": round(found["joint"][1].sum())}


def _survival_sums(
    step: str, given: Arrays, predictions: Predictions, weights: np.ndarray, own: np.ndarray | None
) -> Arrays:
    truth, (score, risk) = predictions.truth, predictions.output.T
    axes = zip(given["edges"], (np.log(truth[:, 0].clip(1e-15)), score), strict=True)
    bins = [np.searchsorted(edges[1:-1], values) for edges, values in axes]
    if step == "histograms":
        return {"histograms": np.stack([np.bincount(own, minlength=BINS) for own in bins])}
    merged = given["merged"].astype(int)
    cells = (truth[:, 1].astype(int), merged[0, bins[0]], merged[1, bins[1]])
    reached, case = survival.by_horizon(truth)
    place = np.where(reached, BINS, bins[0])
    if step == "tables":
        joint, censoring = np.zeros((2, *merged.max(axis=1) + 1)), np.zeros((2, BINS + 1))
        np.add.at(joint, cells, 1)
        np.add.at(censoring, (case.astype(int), place), 1)
        return {"joint": joint, "censoring": censoring}
    known, constant = (reached | case) * given["weights"][place], given["constant"]
    answers = {"baseline": constant, "site_only": constant if own is None else own[1]}
    return {
        "pairs": given["pairs"][:, *cells] @ weights,
        "within": survival.pair_terms(truth, score, predictions.strata) @ weights,
        "horizon": survival.horizon_sums(known, case, risk, weights),
        **{
            name: survival.horizon_sums(known, case, 0 * risk + answer, weights[:, :1])
            for name, answer in answers.items()
        },
    }


def _merged(counts: np.ndarray) -> np.ndarray:
    """Each bin's place among at most `_JOINT_BINS`, which hold about equally many scans."""
    if np.count_nonzero(counts) <= _JOINT_BINS:
        return ((counts > 0).cumsum() - 1).clip(0)
    return ((counts.cumsum() - counts) * _JOINT_BINS // counts.sum()).clip(max=_JOINT_BINS - 1)


def _pairs(joint: np.ndarray) -> np.ndarray:
    """`survival.pair_terms` for a scan in each cell of the counts (event, time, score)."""
    censored, events = joint
    everybody, up_to = censored + events, events.cumsum(axis=0)
    later = everybody.sum(axis=0) - everybody.cumsum(axis=0) + censored
    terms = np.zeros((3, *joint.shape))
    for event, earlier in enumerate((up_to, up_to - events)):
        outlived, outlived_by = earlier.sum(axis=1)[:, None], event * later.sum(axis=1)[:, None]
        terms[0, event] = outlived - earlier.cumsum(axis=1) + earlier / 2
        terms[0, event] += event * (later.cumsum(axis=1) - later / 2)
        terms[1, event], terms[2, event] = outlived + outlived_by, outlived_by > 0
    return terms


def _tested(scorer: Scorer, main: Measure) -> Measure:
    return lambda *given: {n: v for n, v in main(*given).items() if n in scorer.tested}


def _observed(draws: Draws) -> dict[str, float]:
    return {name: float(values[0, 0]) for name, values in draws.items()}
