"""What is particular to a task in results: its metrics, chance level and baselines.

To add a task, subclass `Scorer`, return it from `scorer_for`, and give it its own tables and
figures in `report/sections.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from fedad.results import metrics
from fedad.results.bootstrap import Draws, Resamples
from fedad.results.run import arrays
from fedad.results.wording import series


class Scorer(ABC):
    """Scores one task's predictions. `truth` and `output` are arrays with a row per scan.

    Attributes:
        headline: The metric that findings quote.
        main: The metrics of the results table.
        tested: The metrics of `within`. The first, where higher is better, is compared with chance.
        chance: What the `tested` metrics are for a model that tells nobody apart.
        lower_is_better: The metrics, and validation measures, that are errors.
        baseline_title: What to call the constant answer, as in "Majority accuracy".
    """

    headline: ClassVar[str]
    tested: ClassVar[tuple[str, ...]]
    lower_is_better: ClassVar[frozenset[str]]
    baseline_title: ClassVar[str]

    @property
    @abstractmethod
    def main(self) -> tuple[str, ...]: ...

    @property
    def brief(self) -> tuple[str, ...]:
        """`main` without F1, for tables and figures that have little room."""
        return tuple(name for name in self.main if not name.startswith("f1"))

    @property
    @abstractmethod
    def chance(self) -> dict[str, float]: ...

    @property
    def subgroup(self) -> tuple[str, ...]:
        """The metrics of the subgroups table."""
        return self.main

    @property
    def definition(self) -> str:
        """A sentence for the methods text, on what the metrics' names leave open."""
        return ""

    @abstractmethod
    def title(self, metric: str) -> str:
        """A metric's name in a table's header."""

    @abstractmethod
    def arrays(self, predictions: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """The truth and the model's output in a table like predictions.csv."""

    @abstractmethod
    def measure(self, truth: np.ndarray, output: np.ndarray, resamples: Resamples) -> Draws:
        """The metrics in each resample."""

    @abstractmethod
    def within(
        self, truth: np.ndarray, output: np.ndarray, strata: np.ndarray, resamples: Resamples
    ) -> Draws:
        """The `tested` metrics, such that knowing only a person's stratum gains nothing."""

    @abstractmethod
    def constant_output(self, training: pd.DataFrame) -> np.ndarray:
        """The best output for somebody of whom nothing is known, from these rows of cohort.csv."""

    @abstractmethod
    def baseline(self, truth: np.ndarray, training: pd.DataFrame | None) -> metrics.Scores:
        """The scores of giving everybody the same answer."""

    def details(self, truth: np.ndarray, output: np.ndarray, resamples: Resamples) -> Draws:
        """Further metrics, which are computed for the whole test set only."""
        return {}

    def facts(self, truth: np.ndarray, output: np.ndarray) -> dict[str, Any]:
        """Further entries of result.json."""
        return {}

    def stored(self, result: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The scores and intervals in a result.json, under the names that `measure` uses."""
        return dict(result["test"]), dict(result.get("intervals", {}))

    def warnings(self, scores: Mapping[str, float | None]) -> list[str]:
        """What the headline metric hides, in words that follow "The model"."""
        return []

    def remarks(self, scores: Mapping[str, float | None]) -> list[str]:
        """Further sentences of a run's summary."""
        return []

    def scores(self, truth: np.ndarray, output: np.ndarray) -> metrics.Scores:
        """The metrics of the test set as it is."""
        draws = self.measure(truth, output, Resamples.observed(len(truth)))
        return {name: None if np.isnan(v[0, 0]) else float(v[0, 0]) for name, v in draws.items()}

    @staticmethod
    def distinct(training: pd.DataFrame) -> pd.DataFrame:
        """The rows of cohort.csv that baselines learn from: each person once for each label."""
        return training.drop_duplicates(["subject", "label"])

    def noun(self, metric: str) -> str:
        """A metric's name within a sentence."""
        title = self.title(metric)
        return title.lower() if title[1:].islower() and metric != "brier" else title


@dataclass(frozen=True)
class ClassificationScorer(Scorer):
    """Class codes against probabilities.

    If the model has a threshold, it is a further column of `output`, since each fold has its own.
    """

    classes: tuple[str, ...]
    majority: str

    headline = "balanced_accuracy"
    tested = ("auc", "balanced_accuracy")
    lower_is_better = frozenset({"loss", "brier"})
    baseline_title = "Majority"

    @property
    def f1(self) -> str:
        """With two classes, the field reports the positive one's F1."""
        return "f1_positive" if len(self.classes) == 2 else "f1"

    @property
    def main(self) -> tuple[str, ...]:
        return ("accuracy", "balanced_accuracy", self.f1, "auc")

    @property
    def chance(self) -> dict[str, float]:
        return {"auc": 0.5, "balanced_accuracy": 1 / len(self.classes)}

    @property
    def subgroup(self) -> tuple[str, ...]:
        return ("accuracy", "balanced_accuracy", "auc", "sensitivity", "specificity")

    @property
    def definition(self) -> str:
        if len(self.classes) == 2:
            return f"The positive class is {self.classes[1]}."
        return "F1, AUC, AUPRC and calibration are means over each class against the rest."

    def title(self, metric: str) -> str:
        if metric == "f1_positive":
            return f"F1 ({self.classes[1]})"
        return metrics.NAMES.get(metric, metric.capitalize())

    def arrays(self, predictions: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        labels, output = arrays(predictions, self.classes)
        if "threshold" in predictions:
            output = np.c_[output, predictions["threshold"].to_numpy(dtype=float)]
        return labels, output

    def unpack(self, output: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """The probabilities in `output`, and each row's threshold if there is one."""
        width = len(self.classes)
        return output[:, :width], output[:, width] if output.shape[1] > width else None

    def measure(self, truth: np.ndarray, output: np.ndarray, resamples: Resamples) -> Draws:
        probabilities, threshold = self.unpack(output)
        return metrics.measure(truth, probabilities, resamples, threshold)

    def details(self, truth: np.ndarray, output: np.ndarray, resamples: Resamples) -> Draws:
        return metrics.calibration(truth, self.unpack(output)[0], resamples)

    def within(
        self, truth: np.ndarray, output: np.ndarray, strata: np.ndarray, resamples: Resamples
    ) -> Draws:
        probabilities, threshold = self.unpack(output)
        return metrics.within(truth, probabilities, strata, resamples, threshold)

    def constant_output(self, training: pd.DataFrame) -> np.ndarray:
        labels = training["label"].tolist()
        return np.array([labels.count(name) for name in self.classes]) / len(labels)

    def baseline(self, truth: np.ndarray, training: pd.DataFrame | None) -> metrics.Scores:
        answer = np.array(self.classes) == self.majority
        scores = metrics.scores(truth, np.tile(answer.astype(float), (len(truth), 1)))
        if training is None:
            return scores | {"brier": None}
        shares = np.tile(self.constant_output(training), (len(truth), 1))
        return scores | {"brier": metrics.scores(truth, shares)["brier"]}

    def facts(self, truth: np.ndarray, output: np.ndarray) -> dict[str, Any]:
        return {"confusion": metrics.confusion(truth, *self.unpack(output)).tolist()}

    def stored(self, result: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        scores, intervals = super().stored(result)
        # A private deployment has no counts, so its rates are undefined.
        counts = np.array(result.get("confusion") or np.zeros((len(self.classes),) * 2), float)
        counts = counts[..., None]
        rates = {name: v[0, 0] for name, v in metrics.from_counts(counts, np.zeros(1)).items()}
        for code, name in enumerate(self.classes):
            own = result.get("per_class", {}).get(name, {}).get("intervals", {})
            intervals |= {f"{metric}/{code}": ends for metric, ends in own.items()}
        return rates | scores, intervals

    def warnings(self, scores: Mapping[str, float | None]) -> list[str]:
        missed = [n for c, n in enumerate(self.classes) if scores.get(f"sensitivity/{c}") == 0]
        return [f"never finds {series(missed, 'or')}"] if missed else []


def scorer_for(result: Mapping[str, Any]) -> Scorer:
    """The scorer of a run, from its result.json."""
    from fedad.results import regression, survival  # they subclass Scorer

    if result.get("task") == "regression":
        return regression.RegressionScorer()
    if result.get("task") == "survival":
        return survival.SurvivalScorer(result["horizon"])
    return ClassificationScorer(tuple(result["classes"]), result["majority"])
