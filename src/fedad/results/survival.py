"""Survival metrics, equal to scikit-survival's, in O(n log n) for many resamples at once."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedad.results import metrics
from fedad.results.bootstrap import Draws, Resamples, share
from fedad.results.scorers import Scorer

CALIBRATION = ("predicted_risk", "observed_risk", "observed_over_predicted", "calibration_slope")
_TITLES = {"c_index": "C-index", "brier": "Brier score"}
_TITLES |= {"observed_over_predicted": "Observed / predicted"}
_FEWEST_FOR_SLOPE = 30  # events by the horizon, and people without; with fewer it has no interval


@dataclass(frozen=True)
class SurvivalScorer(Scorer):
    """The columns time, event and horizon, against the risk score and the risk by the horizon."""

    horizon: float

    headline = "c_index"
    tested = ("c_index",)
    lower_is_better = frozenset({"loss", "brier"})
    baseline_title = "Kaplan-Meier"

    @property
    def main(self) -> tuple[str, ...]:
        return ("c_index", "brier")

    @property
    def chance(self) -> dict[str, float]:
        return {"c_index": 0.5}

    @property
    def definition(self) -> str:
        return (
            "Each person's cumulative hazard was modelled as a multiple and a power of the "
            "training people's. The C-index is Harrell's. The Brier score and the calibration of "
            "the risk at the horizon were weighted by the inverse probability of censoring."
        )

    def title(self, metric: str) -> str:
        return _TITLES.get(metric, metric.replace("_", " ").capitalize())

    def noun(self, metric: str) -> str:
        return self.title(metric) if metric == "c_index" else super().noun(metric)

    def remarks(self, scores: Mapping[str, float | None]) -> list[str]:
        predicted, observed = scores.get("predicted_risk"), scores.get("observed_risk")
        if predicted is None or observed is None:
            return [f"Too few test people were followed until the horizon, {self.horizon:g}."]
        return [
            f"By the horizon, time {self.horizon:g}, the mean predicted risk is {predicted:.3f} "
            f"and the observed risk {observed:.3f}."
        ]

    def arrays(self, predictions: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        truth = np.column_stack([*_outcomes(predictions), predictions["horizon"]]).astype(float)
        return truth, predictions[["risk_score", "risk"]].to_numpy(dtype=float)

    def measure(self, truth: np.ndarray, output: np.ndarray, resamples: Resamples) -> Draws:
        known, case = known_at_horizon(truth)
        sums = horizon_sums(known, case, output[:, 1], resamples.weights)
        ranked = self.within(truth, output, np.zeros(len(truth), int), resamples)
        return ranked | {"brier": from_horizon_sums(sums, resamples.unseen)["brier"]}

    def details(self, truth: np.ndarray, output: np.ndarray, resamples: Resamples) -> Draws:
        (known, case), weights = known_at_horizon(truth), resamples.weights
        draws = from_horizon_sums(
            horizon_sums(known, case, output[:, 1], weights), resamples.unseen
        )
        del draws["brier"]
        rows, slope = known > 0, np.full(weights.shape[1], np.nan)
        people = np.bincount(case[rows], 1 / resamples.scans[rows], minlength=2)
        if people.min() >= (_FEWEST_FOR_SLOPE if resamples.extra.any() else 1):
            slope = metrics.calibration_slope(
                output[rows, 1], case[rows], weights[rows], known[rows]
            )
        return draws | {"calibration_slope": slope[None]}

    def within(
        self, truth: np.ndarray, output: np.ndarray, strata: np.ndarray, resamples: Resamples
    ) -> Draws:
        terms = pair_terms(truth, output[:, 0], strata)
        sums = terms.astype(resamples.weights.dtype) @ resamples.weights
        return {"c_index": c_index(sums, terms.sum(axis=1), resamples.unseen)}

    def constant_output(self, training: pd.DataFrame) -> np.ndarray:
        """The logarithm of the rate of events, and the Kaplan-Meier risk."""
        time, event = _outcomes(training)
        times, survival = kaplan_meier(time, event)
        rate = (event.sum() + 0.5) / (time.sum() + self.horizon / 2)
        return np.array([np.log(rate), 1 - survival[times.searchsorted(self.horizon, "right")]])

    def baseline(self, truth: np.ndarray, training: pd.DataFrame | None) -> metrics.Scores:
        answer = np.zeros(2) if training is None else self.constant_output(training)
        scores = self.scores(truth, np.tile(answer, (len(truth), 1)))
        return scores | {"brier": None} if training is None else scores

    def facts(self, truth: np.ndarray, output: np.ndarray) -> dict[str, int]:
        return {"events": int(truth[:, 1].sum())}


def kaplan_meier(time: np.ndarray, event: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct times, and the share free of the event before the first and after each."""
    times, place, leaving = np.unique(time, return_inverse=True, return_counts=True)
    at_risk = leaving[::-1].cumsum()[::-1]
    return times, np.r_[1, (1 - np.bincount(place, event) / at_risk).cumprod()]


def by_horizon(truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Whether each scan was followed until the horizon, and whether it has an event by then."""
    time, event, horizon = truth.T
    return time >= horizon, (event > 0) & (time <= horizon)


def censoring_weights(others: np.ndarray, cases: np.ndarray) -> np.ndarray:
    """One over the chance of being uncensored just before each time, from the counts at each.

    The last count is of those who reach the horizon. At one time, events come before censoring.
    All weights are 0 if follow-up ends before the horizon, where the risk is then unknown.
    """
    at_risk = (others + cases)[::-1].cumsum()[::-1] - cases
    chance = np.r_[1, (1 - others / np.maximum(at_risk, 1)).cumprod()][:-1]
    return 1 / chance if chance[-1] > 0 else np.zeros(len(chance))


def known_at_horizon(truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each scan's weight at the horizon (0 if censored before), and whether it is a case."""
    reached, case = by_horizon(truth)
    shares = truth[:, 0] / truth[:, 2]  # pooled runs may differ in their horizon
    times = np.unique(shares[~reached])
    place = times.searchsorted(shares)
    counts = (np.bincount(place, own, len(times) + 1) for own in (~case, case))
    return (reached | case) * censoring_weights(*counts)[place], case


def horizon_sums(
    known: np.ndarray, case: np.ndarray, risk: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """The weighted sums behind the metrics at the horizon, shaped (5, resamples)."""
    terms = [known, known * case, known * (case - risk) ** 2, np.ones(len(risk)), risk]
    return np.stack(terms).astype(weights.dtype) @ weights


@np.errstate(invalid="ignore", divide="ignore")
def from_horizon_sums(sums: np.ndarray, unseen: np.ndarray) -> Draws:
    """The metrics of `horizon_sums`. The observed risk is the Kaplan-Meier one."""
    known, cases, errors, total, risks = sums
    observed, predicted = share(cases, known, unseen), (risks / total)[None]
    return {
        "brier": share(errors, known, unseen)[::-1],
        "predicted_risk": predicted,
        "observed_risk": observed,
        "observed_over_predicted": np.where(predicted > 0, observed / predicted, np.nan),
    }


def pair_terms(truth: np.ndarray, score: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """For each scan: its pairs in order, its comparable pairs, and if it is the event of any.

    A pair is comparable if it shares a stratum and one has an event that the other outlived, or
    was censored at. Equal scores count half.
    """
    event = truth[:, 1] > 0
    start = np.unique(strata, return_inverse=True)[1] * 2 * len(truth)
    key = start + 2 * np.unique(truth[:, 0], return_inverse=True)[1] + ~event
    order, rank = key.argsort(), np.unique(score, return_inverse=True)[1]
    everybody, events = key[order], key[order][event[order]]
    later = everybody.searchsorted(key, "right"), everybody.searchsorted(start + 2 * len(truth))
    earlier = events.searchsorted(start), events.searchsorted(key)
    outlived_by, outlived = event * (later[1] - later[0]), earlier[1] - earlier[0]
    in_order = event * _count_lower(rank[order], *later, rank)
    in_order += outlived - _count_lower(rank[order][event[order]], *earlier, rank)
    return np.stack([in_order, outlived_by + outlived, outlived_by > 0])


@np.errstate(invalid="ignore", divide="ignore")
def c_index(sums: np.ndarray, observed: np.ndarray, unseen: np.ndarray) -> np.ndarray:
    """From the weighted sums of `pair_terms`, and their plain sums.

    A resample's value is the first-order change, as in DeLong's method. Both ends of a pair
    have a weight, so that is twice the change in the ratio.
    """
    in_order, pairs, events = sums
    value = (2 * in_order / pairs - observed[0] / observed[1]).clip(0, 1)
    return share(value * events, events, unseen)


def _count_lower(
    values: np.ndarray, start: np.ndarray, stop: np.ndarray, query: np.ndarray
) -> np.ndarray:
    """How many of values[start:stop] are below each query, with equal ones counting half.

    This is a wavelet matrix: it sorts the values bit by bit, and follows each range along.
    """
    lower = np.zeros(len(query))
    for bit in reversed(range(int(query.max(initial=0)).bit_length())):
        is_low, is_high_query = values >> bit & 1 == 0, query >> bit & 1 == 1
        lows = np.r_[0, is_low.cumsum()]
        lower += is_high_query * (lows[stop] - lows[start])
        start, stop = (
            np.where(is_high_query, lows[-1] + end - lows[end], lows[end]) for end in (start, stop)
        )
        values = np.r_[values[is_low], values[~is_low]]
    return lower + (stop - start) / 2


def _outcomes(rows: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    return rows["time"].to_numpy(dtype=float), (rows["label"] == "event").to_numpy(dtype=bool)
