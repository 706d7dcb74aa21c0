"""Regression metrics, equal to scikit-learn's, from weighted sums that add up over sites."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedad.results.bootstrap import WRONG_OR_RIGHT, Draws, Resamples, share
from fedad.results.metrics import Scores
from fedad.results.scorers import Scorer

_TITLES = {"mae": "MAE", "rmse": "RMSE", "r2": "R²", "r": "Correlation", "bias": "Mean error"}
_UNSEEN_ERROR = 2.5  # of the unseen person when wrong, in root mean squared errors
_UNSEEN_LEVERAGE = 2.0  # how many people the unseen one counts for in a correlation
_ROUNDING = 1e-12  # a variance below this share of the mean square is none


@dataclass(frozen=True)
class RegressionScorer(Scorer):
    """True numbers against predicted ones."""

    headline = "mae"
    tested = ("r", "mae")
    lower_is_better = frozenset({"loss", "mae", "rmse"})
    baseline_title = "Mean"

    @property
    def main(self) -> tuple[str, ...]:
        return ("mae", "rmse", "r2")

    @property
    def chance(self) -> dict[str, float]:
        return {"r": 0.0}

    @property
    def subgroup(self) -> tuple[str, ...]:
        return ("mae", "rmse", "bias")

    @property
    def definition(self) -> str:
        return (
            "The target was standardised by its training mean and deviation. MAE is the mean "
            "absolute error, RMSE the root mean squared error, and the correlation Pearson's. "
            "Within sites, each site's mean was first subtracted from targets and predictions."
        )

    def title(self, metric: str) -> str:
        return _TITLES.get(metric, metric.capitalize())

    def arrays(self, predictions: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        truth, output = predictions[["label", "predicted"]].to_numpy().astype(float).T
        return truth, output

    def measure(self, truth: np.ndarray, output: np.ndarray, resamples: Resamples) -> Draws:
        sums = moments(truth - truth[0], output - truth[0], resamples.weights)
        return from_moments(sums, resamples.unseen)

    def within(
        self, truth: np.ndarray, output: np.ndarray, strata: np.ndarray, resamples: Resamples
    ) -> Draws:
        if np.ptp(strata) == 0:
            overall = self.measure(truth, output, resamples)
            return {name: overall[name] for name in self.tested}
        return within_from_sums(
            within_sums(truth, output, strata, resamples.weights), resamples.unseen
        )

    def constant_output(self, training: pd.DataFrame) -> np.ndarray:
        return training["label"].to_numpy().astype(float).mean()

    def baseline(self, truth: np.ndarray, training: pd.DataFrame | None) -> Scores:
        if training is None:
            return dict.fromkeys(_TITLES)
        return self.scores(
            truth, np.full(len(truth), self.constant_output(self.distinct(training)))
        )

    def warnings(self, scores: Mapping[str, float | None]) -> list[str]:
        r2 = scores.get("r2")
        return ["errs more than the test people's mean would"] if r2 and r2 < 0 else []


def moments(truth: np.ndarray, output: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weighted sums behind every metric, shaped (8, resamples).

    Subtract a typical target from `truth` and `output` first, or their squares lose precision.
    """
    error = output - truth
    terms = [np.ones(len(truth)), abs(error), error**2, truth, output, truth**2, output**2]
    return np.stack([*terms, truth * output]) @ weights


@np.errstate(invalid="ignore", divide="ignore")
def from_moments(sums: np.ndarray, unseen: np.ndarray) -> Draws:
    """The metrics of `moments`. `unseen` is the unseen person's weight in each resample."""
    total, absolute, squared, truth, output = sums[:5]
    spreads = _centred(sums)
    mse = _mean_error(squared, total, unseen, _UNSEEN_ERROR**2 * squared / total)
    typical = np.sqrt(squared / total)
    return {
        "mae": _mean_error(absolute, total, unseen, _UNSEEN_ERROR * typical),
        "rmse": np.sqrt(mse),
        "r2": np.where(spreads[0] > 0, 1 - mse * total / spreads[0], np.nan),
        "r": _correlation(spreads, total, unseen),
        "bias": (output - truth + unseen * _UNSEEN_ERROR * typical * (2 * WRONG_OR_RIGHT - 1))
        / (total + unseen),
    }


def within_sums(
    truth: np.ndarray, output: np.ndarray, strata: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """The terms of the metrics about each stratum's own means, which add up over strata."""
    sums = np.zeros((6, weights.shape[1]))
    for rows in pd.Series(strata).groupby(strata).indices.values():
        if len(rows) > 1:
            own, (y, p) = weights[rows], (v[rows] - v[rows[0]] for v in (truth, output))
            found = moments(y, p, own)
            errors = np.subtract.outer(p - y, (found[4] - found[3]) / found[0])
            absolute = np.einsum("sr,sr->r", np.abs(errors, out=errors), own)
            # The stratum's mean uses up one scan's worth of its weight.
            sums += [found[0], found[0] * (1 - 1 / len(rows)), absolute, *_centred(found)]
    return sums


@np.errstate(invalid="ignore", divide="ignore")
def within_from_sums(sums: np.ndarray, unseen: np.ndarray) -> Draws:
    """The correlation and the MAE of `within_sums`."""
    total, free, absolute, *spreads = sums
    typical = np.sqrt((spreads[0] + spreads[1] - 2 * spreads[2]).clip(0) / total)
    return {
        "r": _correlation(np.array(spreads), free, unseen),
        "mae": _mean_error(absolute, total, unseen, _UNSEEN_ERROR * typical),
    }


def _centred(sums: np.ndarray) -> np.ndarray:
    """The summed squares of truth and of output about their means, and their summed product."""
    total, _, _, truth, output, *products = sums
    centred = np.array(products) - np.array([truth**2, output**2, truth * output]) / total
    centred[:2] *= centred[:2] > _ROUNDING * np.array(products[:2])
    return centred


def _correlation(spreads: np.ndarray, total: np.ndarray, unseen: np.ndarray) -> np.ndarray:
    """0 for a constant output, and undefined for a constant truth."""
    truth, output, product = spreads
    r = np.where(output > 0, product / np.sqrt(truth * output), 0).clip(-1, 1)
    rescaled = share((1 + r) / 2 * total, total, _UNSEEN_LEVERAGE * unseen)
    return np.where(truth > 0, 2 * rescaled - 1, np.nan)


def _mean_error(
    summed: np.ndarray, total: np.ndarray, unseen: np.ndarray, wrong: np.ndarray
) -> np.ndarray:
    return np.where(
        total > 0, (summed + unseen * wrong * (1 - WRONG_OR_RIGHT)) / (total + unseen), np.nan
    )
