"""Survival: each person's cumulative hazard, relative to that of all the training people.

With H0 from the training sums and a head's two outputs, a person's cumulative hazard is

    H(t) = H0(horizon) * exp(risk_score) * (H0(t) / H0(horizon)) ** shape

This is a Weibull model on the cohort's own time scale. Unlike Cox's partial likelihood, its
likelihood needs nobody else's row. Outputs of zero give everybody the Kaplan-Meier curve.
"""

import math
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedad.data.manifest import Manifest
from fedad.errors import ConfigError, DataError
from fedad.objectives.base import HeldOutMoments, Objective, Statistics

# Sites count their times on this grid: 0, and the numbers of two significant digits up to 1e12.
_GRID = np.array([0, *(float(f"{n}e{power}") for power in range(-7, 11) for n in range(10, 100))])
_INTERVALS = 32  # of time, each with about as many training events
_RISK_BINS = 512  # of the validation C-index, which must come from counts
_NO_HAZARD = -60.0  # stands for the logarithm of 0
_LARGEST_LOG_HAZARD = 3.0  # beyond it the loss grows linearly, so no outlier swamps a batch
_SHAPE_RATE, _LARGEST_LOG_SHAPE = 0.1, 2.0  # the shape learns slowly, since few events inform it
_FLATTEST = 0.01  # the spread of the risk scores of a ridge fit that predicts nothing
# Under noise, a few wide bins say more: of time, and between these risk scores.
_PRIVATE_PERIODS, _PRIVATE_EDGES, _LOSS_CAP = 4, (-0.9, -0.4, 0.0, 0.5), 10.0
_CELL_WEIGHT, _LOSS_WEIGHT = math.sqrt(0.75), math.sqrt(0.25)


class Survival(Objective, frozen=True):
    """The likelihood of an event within its interval of time, or of survival until censoring.

    The columns of `targets` are the time, the event (1 or 0), and the logarithm of
    H0 / H0(horizon) at the last moment known to be free of the event and at the interval's end.
    """

    horizon: float | None = None  # None lets `fit` choose it
    horizon_hazard: float = 1.0  # H0(horizon)
    ends: tuple[float, ...] = ()  # of the intervals; empty until fitted
    hazards: tuple[float, ...] = ()  # H0 at each end
    events: tuple[float, ...] = ()  # the share of the training scans with an event in each

    higher_is_better: ClassVar[dict[str, bool]] = {"loss": False, "c_index": True}
    headline: ClassVar[str] = "c_index"
    scaled: ClassVar[tuple[str, ...]] = ("root of the time", "event")
    # `calibrate` takes the scores for normal. Skewed ones, as from rare categories, need less.
    ridge_shrinkages: ClassVar[tuple[float, ...]] = (1.0, 0.8, 0.65, 0.5)

    @property
    def width(self) -> int:
        return 2

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"horizon": self.horizon}

    def targets(self, manifest: Manifest) -> np.ndarray:
        observed = manifest.targets
        if not self.ends:
            return observed
        time, (interval, event) = observed[:, 0], self._intervals(observed)
        hazards = np.array([0, *self.hazards, self.hazards[-1]])
        censored = np.interp(time, [-1e-12, *self.ends], hazards[:-1])
        with np.errstate(divide="ignore"):
            survived = np.log(np.where(event, hazards[interval], censored) / self.horizon_hazard)
        survived = survived.clip(_NO_HAZARD)
        failed = np.where(event, np.log(hazards[interval + 1] / self.horizon_hazard), survived)
        return np.column_stack([observed, survived, failed])

    def describe(self, targets: np.ndarray) -> Statistics:
        cells = _GRID[:-1].searchsorted(targets[:, 0]) + len(_GRID) * targets[:, 1].astype(int)
        return {"counts": np.bincount(cells, minlength=2 * len(_GRID)).reshape(2, -1)}

    def fit(self, training: Statistics) -> Self:
        """A fitted objective stays as it is, so that the risks of isolated clients compare."""
        if self.ends:
            return self
        events, leaving = training["counts"][1], training["counts"].sum(axis=0)
        if not events.any():
            raise DataError("No training row has an event, so there is nothing to learn.")
        # Half a person more keeps the hazard finite if the last one at risk has an event.
        hazard = -np.log1p(-events / (leaving[::-1].cumsum()[::-1] + 0.5)).cumsum()
        reached = events.cumsum()
        ends = np.unique(reached.searchsorted(np.linspace(0, reached[-1], _INTERVALS + 1)[1:]))
        first, longest = _GRID[events > 0][0], _GRID[leaving > 0][-1]
        median = _GRID[reached.searchsorted(reached[-1] / 2)]
        horizon = self.horizon or _round_time(median or longest, first, longest)
        if not first <= horizon <= longest:
            raise ConfigError(
                f"horizon={horizon:g} lies outside the training data, whose first event is at "
                f"about {first:g} and whose follow-up ends at about {longest:g}. It has the unit "
                "of data.columns.time."
            )
        return type(self)(
            horizon=float(horizon),
            horizon_hazard=float(np.interp(horizon, _GRID, hazard)),
            ends=tuple(_GRID[ends].tolist()),
            hazards=tuple(hazard[ends].tolist()),
            events=tuple((np.diff(reached[ends], prepend=0) / leaving.sum()).tolist()),
        )

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        survived, failed = targets[:, 2:].to(outputs.dtype).unbind(dim=1)
        shape = (_LARGEST_LOG_SHAPE * (outputs[:, 1] * _SHAPE_RATE).tanh()).exp()
        level = outputs[:, 0] + math.log(self.horizon_hazard)
        before = level + shape * survived
        survival = before.clamp(max=_LARGEST_LOG_HAZARD).exp()
        survival = survival * (1 + (before - _LARGEST_LOG_HAZARD).relu())
        # The logarithm of the hazard within the event's interval, and then of its probability.
        width = (failed - survived).clamp(min=1e-6)
        within = level + shape * failed + (-(-shape * width).expm1()).log()
        bounded = within.clamp(-20, _LARGEST_LOG_HAZARD)
        event = (-(-bounded.exp()).expm1()).log() - (bounded - within).relu()
        return survival - event * (failed > survived)

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs

    def statistics(self, predictions: np.ndarray, targets: np.ndarray) -> Statistics:
        event, outlived = self._outlived(targets)
        # The bins are narrowest near zero, where the scores of a young model lie.
        spread = np.arcsinh(10 * predictions[:, 0]) / 5
        bins = ((spread + 1) * _RISK_BINS / 2).clip(0, _RISK_BINS - 1).astype(int)
        counts = np.zeros((2, len(self.ends) + 1, _RISK_BINS))
        np.add.at(counts, (event, outlived, bins), 1)
        loss = self.loss(torch.from_numpy(predictions), torch.from_numpy(targets))
        return {"loss": loss.sum().numpy(), "counts": counts}

    def scores(self, statistics: Statistics) -> dict[str, float | None]:
        counts = statistics["counts"]
        return {"loss": float(statistics["loss"] / counts.sum()), "c_index": _c_index(counts)}

    def numbers(self, targets: np.ndarray) -> np.ndarray:
        return np.column_stack([np.sqrt(targets[:, 0]), targets[:, 1]])

    def fit_scales(self, centres: np.ndarray, spreads: np.ndarray) -> Self:
        """Without counts by time, H0 has a constant rate, which the head's outputs then bend."""
        root, spread, share = abs(centres[0]), spreads[0], np.clip(centres[1], 0.02, 1)
        mean = root**2 + spread**2
        ends = np.linspace(0, root + 3.5 * spread, _INTERVALS + 1) ** 2
        horizon, hazards = self.horizon or _round_time(mean, 0, math.inf), share / mean * ends
        followed = -np.diff(np.exp(-ends / mean))
        return type(self)(
            horizon=float(horizon),
            horizon_hazard=float(share / mean * horizon),
            ends=tuple(ends[1:].tolist()),
            hazards=tuple(hazards[1:].tolist()),
            events=tuple((share * followed).tolist()),
        )

    def bounded_statistics(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """A scan's cell in a coarse table of event, time and risk score, and its capped loss."""
        event, outlived = self._outlived(targets)
        # Few are followed through the last intervals, so the last period takes them all.
        period = (outlived * 2 * _PRIVATE_PERIODS // len(self.ends) - 1).clip(
            0, _PRIVATE_PERIODS - 1
        )
        shape = (2, _PRIVATE_PERIODS, len(_PRIVATE_EDGES) + 1)
        bins = np.searchsorted(_PRIVATE_EDGES, predictions[:, 0])
        cells = np.eye(math.prod(shape))[np.ravel_multi_index((event, period, bins), shape)]
        loss = self.loss(torch.from_numpy(predictions), torch.from_numpy(targets)).numpy()
        return np.c_[_CELL_WEIGHT * cells, _LOSS_WEIGHT * (loss / _LOSS_CAP).clip(0, 1)]

    def noisy_scores(self, total: np.ndarray) -> dict[str, float | None]:
        counts = total[:-1].reshape(2, _PRIVATE_PERIODS, -1) / _CELL_WEIGHT
        loss = np.clip(total[-1] / _LOSS_WEIGHT / max(counts.sum(), 1), 0, 1)
        ranked = _c_index(counts)
        return {"loss": float(_LOSS_CAP * loss), "c_index": 0.5 if ranked is None else ranked}

    def columns(self, predictions: np.ndarray) -> dict[str, np.ndarray]:
        score = predictions[:, 0]
        risk = -np.expm1(-self.horizon_hazard * np.exp(score.clip(max=100)))
        return {"risk_score": score, "risk": risk, "horizon": np.full(len(score), self.horizon)}

    def explain(self, case: pd.Series) -> tuple[np.ndarray, str]:
        sign, side = (1, "high") if case["risk_score"] >= 0 else (-1, "low")
        return np.array([sign, 0]), f"{side} risk, {case['risk']:.2f} by time {self.horizon:g}"

    def ridge_targets(self, targets: np.ndarray) -> np.ndarray:
        """Martingale residuals. Least squares on them is about a first step of Cox regression."""
        survived, failed = self.horizon_hazard * np.exp(targets[:, 2:].T)
        return ((failed > survived) - (survived + failed) / 2)[:, None]

    def calibrate(self, moments: HeldOutMoments) -> tuple[np.ndarray, np.ndarray]:
        """The proportional hazards under which normal scores go with the residuals as these do."""
        deviation = math.sqrt(max(moments.score_covariance.item(), 0))
        if deviation < 1e-10:
            return np.zeros((1, 2)), np.zeros(2)
        slopes = np.geomspace(_FLATTEST, 3, 60)
        expected = [self._proportional_hazards(slope)[0] for slope in slopes]
        found = moments.cross_covariance.item() / deviation
        slope = float(np.interp(found, np.maximum.accumulate(expected), slopes))
        marginal = np.log(np.array(self.hazards) / self.horizon_hazard)
        baseline = np.log(self._proportional_hazards(slope)[1] / self.horizon_hazard)
        shape = np.polyfit(marginal, baseline, 1)[0] if len(marginal) > 1 else 1.0
        level = np.interp(0, marginal, baseline - marginal)
        stretch = np.arctanh(min(math.log(shape) / _LARGEST_LOG_SHAPE, 0.99)) / _SHAPE_RATE
        return np.array([[slope / deviation, 0]]), np.array([level, stretch])

    def _proportional_hazards(self, slope: float) -> tuple[float, np.ndarray]:
        """For log hazard ratios of `slope` times a standard normal score: that score's covariance
        with the residuals, and the baseline hazard at each end that gives the cohort's survival.
        """
        score, share = np.polynomial.hermite_e.hermegauss(40)
        share, ratios = share / share.sum(), np.exp(slope * score)
        tried, survival = np.linspace(-25, 25, 500), np.exp(-np.array(self.hazards))
        reached = np.exp(-np.outer(np.exp(tried), ratios)) @ share
        baseline = np.exp(np.interp(-survival, -reached, tried))
        free = np.exp(-np.outer([0, *baseline], ratios)) * share
        failing, at_risk = free[:-1] - free[1:], (free[:-1] + free[1:]) / 2
        lead = failing @ score / failing.sum(axis=1) - at_risk @ score / at_risk.sum(axis=1)
        return float(lead @ self.events), baseline

    def _outlived(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Whether each row is an event, and how many intervals' events it outlived.

        Whoever is censored in an interval's first half is not compared with its events.
        """
        interval, event = self._intervals(targets)
        middles = (np.array(self.ends) + np.array([0, *self.ends[:-1]])) / 2
        outlived = np.where(event, interval, middles.searchsorted(targets[:, 0], "right"))
        return event.astype(int), outlived

    def _intervals(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each time's interval, and whether it is an event. One past the last end is censored."""
        interval = np.searchsorted(self.ends, targets[:, 0])
        return interval, (targets[:, 1] > 0) & (interval < len(self.ends))


def _c_index(counts: np.ndarray) -> float | None:
    """From counts by event, time and risk score. Each event is set against all later times."""
    events, later = counts[1, :-1], counts.sum(axis=0)[::-1].cumsum(axis=0)[::-1][1:]
    pairs = events.sum(axis=1) @ later.sum(axis=1)
    in_order = (events * (later.cumsum(axis=1) - later / 2)).sum()
    return float(np.clip(in_order / pairs, 0, 1)) if pairs > 0 else None


def _round_time(time: float, first: float, longest: float) -> float:
    """The nearest of 1, 2, 5, 10 and so on, which other splits of the cohort will choose too."""
    round_times = [float(f"{n}e{power}") for power in range(-6, 12) for n in (1, 2, 5)]
    allowed = [one for one in round_times if first <= one <= longest and one > 0]
    return min(allowed, key=lambda one: abs(math.log(one / time)), default=time)
