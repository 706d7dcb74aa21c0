"""The interface between a task and the engine, which has no branch on the task."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from msgspec import Struct
from torch import Tensor

from fedad.data.manifest import Manifest

Statistics = Mapping[str, np.ndarray]  # arrays that can be added up over sites


@dataclass(frozen=True)
class HeldOutMoments:
    """How a ridge fit's scores go with `Objective.ridge_targets`, on people it was not fitted to.

    A score estimates a target's distance from `target_mean`. People count by their weights.
    """

    people: float
    target_mean: np.ndarray
    target_covariance: np.ndarray
    score_covariance: np.ndarray
    cross_covariance: np.ndarray  # a row per score, a column per target


class DecisionSettings(Struct, frozen=True):
    """What is fitted to the validation people once the best round is chosen."""

    threshold: str | float | None = None
    target_sensitivity: float | None = None
    recalibrate: bool = False


class Objective(Struct, frozen=True, tag_field="task", tag=str.lower):
    """What a model learns and how it is scored. Its fields are sent to sites and stored with it.

    `targets` and `predictions` have a row per scan. `outputs` are the head's, a row per sample.
    """

    # The validation measures that `select` can name, and whether a higher value is better.
    higher_is_better: ClassVar[dict[str, bool]]
    headline: ClassVar[str]  # the measure shown beside the loss while training
    scaled: ClassVar[tuple[str, ...]] = ()  # the targets' `numbers`, by name
    ridge_shrinkages: ClassVar[tuple[float, ...]] = ()  # of a ridge fit, tried on validation data

    @property
    def width(self) -> int:
        """How many outputs the head has."""
        raise NotImplementedError

    def facts(self) -> dict[str, Any]:
        """What `result.json` says of the task."""
        return {"task": self.__struct_config__.tag, "classes": []}

    def targets(self, manifest: Manifest) -> np.ndarray:
        """What the loss compares the outputs with. It may depend on `fit`."""
        raise NotImplementedError

    def strata(self, targets: np.ndarray) -> np.ndarray | None:
        """The groups that oversampling evens out, numbered below `width`, if the task has any."""
        return None

    def describe(self, targets: np.ndarray) -> Statistics:
        """What `fit` needs to know of the training targets."""
        return {}

    def fit(self, training: Statistics) -> Self:
        """This objective, adapted to the sum of the clients' `describe`."""
        return self

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """One value per sample, which depends on no other sample."""
        raise NotImplementedError

    def predict(self, outputs: Tensor) -> Tensor:
        """Predictions in the task's own units. A scan's is the mean of its slices'."""
        raise NotImplementedError

    def statistics(self, predictions: np.ndarray, targets: np.ndarray) -> Statistics:
        """What `scores` needs to know of these scans. The shapes never depend on their number."""
        raise NotImplementedError

    def scores(self, statistics: Statistics) -> dict[str, float | None]:
        """`loss` and the other measures, from summed `statistics`. None is undefined."""
        raise NotImplementedError

    def columns(self, predictions: np.ndarray) -> dict[str, np.ndarray]:
        """The predictions as columns of a table, after what `fit_decision` has fitted."""
        raise NotImplementedError

    def ensemble(self, means: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The `columns` of several models together, from the means of those that are numbers."""
        return means

    def check_decision(self, settings: DecisionSettings) -> None:
        """Refuse, before training, settings that `fit_decision` could not follow."""

    def fit_decision(self, validation: Statistics, settings: DecisionSettings) -> Self:
        """This objective with a threshold or recalibration, from summed validation `statistics`."""
        return self

    def explain(self, case: pd.Series) -> tuple[np.ndarray, str]:
        """For a row of `columns`: the weights of the outputs that Grad-CAM maps, and a caption."""
        raise NotImplementedError

    def ridge_targets(self, targets: np.ndarray) -> np.ndarray:
        """What `agg=ridge` regresses on: float64, shaped (scans, any fixed number)."""
        raise NotImplementedError

    def calibrate(self, moments: HeldOutMoments) -> tuple[np.ndarray, np.ndarray]:
        """The matrix and the bias of the map from a ridge fit's scores to the head's outputs."""
        raise NotImplementedError

    def numbers(self, targets: np.ndarray) -> np.ndarray:
        """What a private run scales, in place of `describe`. Shaped (scans, len(`scaled`))."""
        raise NotImplementedError

    def fit_scales(self, centres: np.ndarray, spreads: np.ndarray) -> Self:
        """A private run's `fit`, from rough means and deviations of the training `numbers`."""
        raise NotImplementedError

    def bounded_statistics(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """A private run's `statistics`: a row of a few values per scan, no longer than 1."""
        raise NotImplementedError

    def noisy_scores(self, total: np.ndarray) -> dict[str, float | None]:
        """`scores` from the sum of `bounded_statistics`. Noise can make any value negative."""
        raise NotImplementedError

    def pool_slices(self, outputs: Tensor, scans: int) -> np.ndarray:
        """A prediction per scan, from the outputs for all its slices in a row."""
        by_scan = (scans, len(outputs) // max(scans, 1))
        return self.predict(outputs.cpu().double()).unflatten(0, by_scan).mean(dim=1).numpy()
