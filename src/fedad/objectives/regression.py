"""Regression: one output, the target in standard deviations from its training mean."""

import math
from typing import ClassVar, Self

import numpy as np
import pandas as pd
from torch import Tensor

from fedad.data.manifest import Manifest
from fedad.errors import DataError
from fedad.objectives.base import HeldOutMoments, Objective, Statistics

_ROUNDING = 1e-14  # a variance below this share of the mean square is lost in the sums
_CAP = 2.5  # in a private run's scores, no error or target counts for more standard deviations


class Regression(Objective, frozen=True):
    """Squared error. `targets` are scaled like the outputs, and both are shaped (samples, 1)."""

    mean: float = 0.0
    scale: float | None = None  # None until fitted

    higher_is_better: ClassVar[dict[str, bool]] = dict.fromkeys(("loss", "mae", "rmse"), False) | {
        "r2": True
    }
    headline: ClassVar[str] = "mae"
    scaled: ClassVar[tuple[str, ...]] = ("target",)

    @property
    def width(self) -> int:
        return 1

    def targets(self, manifest: Manifest) -> np.ndarray:
        values = manifest.targets[:, None]
        return values if self.scale is None else self._scaled(values).astype(np.float32)

    def describe(self, targets: np.ndarray) -> Statistics:
        return {"moments": _moments(targets.astype(float))}

    def fit(self, training: Statistics) -> Self:
        """A fitted objective keeps its scale for a client whose own targets are all equal."""
        count, total, squares = training["moments"].tolist()
        mean, unit = total / count, self.scale or 1.0
        variance = squares / count - mean**2
        if variance <= _ROUNDING * mean**2:
            if self.scale is None:
                raise DataError(f"The target is constant: it is {mean:g} in all the training data.")
            variance = 1.0
        return type(self)(self.mean + unit * mean, unit * math.sqrt(variance))

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs[:, 0] - targets[:, 0]).square()

    def predict(self, outputs: Tensor) -> Tensor:
        return self.mean + outputs * (self.scale or 1.0)

    def statistics(self, predictions: np.ndarray, targets: np.ndarray) -> Statistics:
        errors = self._scaled(predictions) - targets
        return {"errors": _moments(np.abs(errors)), "targets": _moments(targets.astype(float))}

    def scores(self, statistics: Statistics) -> dict[str, float | None]:
        count, absolute, squared = statistics["errors"].tolist()
        _, total, squares = statistics["targets"].tolist()
        spread, unit = squares - total**2 / count, self.scale or 1.0
        return {
            "loss": squared / count,
            "mae": unit * absolute / count,
            "rmse": unit * math.sqrt(squared / count),
            "r2": 1 - squared / spread if spread > _ROUNDING * squares else None,
        }

    def numbers(self, targets: np.ndarray) -> np.ndarray:
        return targets

    def fit_scales(self, centres: np.ndarray, spreads: np.ndarray) -> Self:
        return type(self)(centres.item(), spreads.item())

    def bounded_statistics(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        error = (np.abs(self._scaled(predictions) - targets) / _CAP).clip(max=1)
        target = (targets / _CAP).clip(-1, 1)
        return np.hstack([np.ones_like(error), error, error**2, target, target**2]) / math.sqrt(5)

    def noisy_scores(self, total: np.ndarray) -> dict[str, float | None]:
        absolute, squared, mean, square = total[1:] / max(total[0], 1 / math.sqrt(5))
        errors = [1, _CAP * np.clip(absolute, 0, 1), _CAP**2 * np.clip(squared, 0, 1)]
        variance = np.clip(_CAP**2 * (square - mean**2), 0.1, _CAP**2)
        return self.scores({"errors": np.array(errors), "targets": np.array([1, 0, variance])})

    def columns(self, predictions: np.ndarray) -> dict[str, np.ndarray]:
        return {"predicted": predictions[:, 0]}

    def explain(self, case: pd.Series) -> tuple[np.ndarray, str]:
        sign, side = (1, "above") if case["predicted"] >= self.mean else (-1, "below")
        return np.array([sign]), f"{case['predicted']:.4g}, {side} the mean"

    def ridge_targets(self, targets: np.ndarray) -> np.ndarray:
        return targets.astype(float)

    def calibrate(self, moments: HeldOutMoments) -> tuple[np.ndarray, np.ndarray]:
        return np.eye(1), moments.target_mean

    def _scaled(self, values: np.ndarray) -> np.ndarray:
        return (values - self.mean) / (self.scale or 1.0)


def _moments(values: np.ndarray) -> np.ndarray:
    return np.array([len(values), values.sum(), np.square(values).sum()])
