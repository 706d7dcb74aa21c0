"""Classification: a logit per class, and cross-entropy."""

from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from msgspec.structs import replace
from torch import Tensor
from torch.nn import functional

from fedad.data.manifest import Manifest
from fedad.errors import ConfigError, DataError
from fedad.objectives import decision
from fedad.objectives.base import DecisionSettings, HeldOutMoments, Objective, Statistics
from fedad.results import metrics

_FLATTEST = 0.01  # the spread of the logits of a ridge fit that predicts nothing

# Under noise, a few wide bins say more. The squares of the three parts' weights add up to 1.
_PRIVATE_BINS, _WEIGHTS = 6, np.sqrt([0.35, 0.45, 0.2])


class Classification(Objective, frozen=True):
    classes: tuple[str, ...]
    # The second class is predicted from this probability on. None: the likeliest class is.
    threshold: float | None = None
    recalibration: tuple[tuple[float, float], ...] = ()  # see `decision.recalibrate`

    higher_is_better: ClassVar[dict[str, bool]] = {"loss": False} | dict.fromkeys(
        ("accuracy", "balanced_accuracy", "auc", "f1"), True
    )
    headline: ClassVar[str] = "accuracy"

    @property
    def width(self) -> int:
        return len(self.classes)

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"classes": list(self.classes)}

    def targets(self, manifest: Manifest) -> np.ndarray:
        return pd.Index(self.classes).get_indexer(manifest.rows["label"]).astype(np.int64)

    def strata(self, targets: np.ndarray) -> np.ndarray:
        return targets

    def describe(self, targets: np.ndarray) -> Statistics:
        return {"counts": np.bincount(targets, minlength=self.width)}

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(outputs, targets, reduction="none")

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(dim=1)

    def statistics(self, predictions: np.ndarray, targets: np.ndarray) -> Statistics:
        # One class against the rest. Of two classes, both give the same area.
        ranked = [1] if self.width == 2 else range(self.width)
        # The floor keeps a certain mistake finite.
        likelihood = predictions[np.arange(len(targets)), targets].clip(1e-300)
        # An AUC needs ranks, and ranks cannot be summed. Counts in narrow bins of the log-odds can.
        histograms = [decision.histogram(predictions[:, c], targets == c) for c in ranked]
        return {
            "loss": -np.log(likelihood).sum(),
            "confusion": metrics.confusion(targets, predictions),
            "histograms": np.stack(histograms),
        }

    def scores(self, statistics: Statistics) -> dict[str, float | None]:
        confusion = statistics["confusion"]
        wins, pairs = _ordered_pairs(statistics["histograms"])
        return {
            "loss": float(statistics["loss"] / confusion.sum()),
            **metrics.from_confusion(confusion),
            "auc": float((wins / pairs).mean()) if pairs.all() else None,
        }

    def bounded_statistics(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """A scan's cells in the confusion matrix and in each histogram, and its capped loss."""
        width, ranked = self.width, metrics.positives(self.width)
        likelihood = predictions[np.arange(len(targets)), targets]
        bins = np.searchsorted(_private_edges(width), predictions[:, ranked])
        cells = bins + _PRIVATE_BINS * (targets[:, None] == np.array(ranked))
        confusion = targets * width + predictions.argmax(axis=1)
        parts = [
            confusion[:, None] == np.arange(width**2),
            np.hstack(np.eye(2 * _PRIVATE_BINS)[cells.T]) / np.sqrt(len(ranked)),
            (-2 * np.log(likelihood) / _loss_cap(width) - 1).clip(-1, 1)[:, None],
        ]
        return np.hstack([weight * part for weight, part in zip(_WEIGHTS, parts, strict=True)])

    def noisy_scores(self, total: np.ndarray) -> dict[str, float | None]:
        width = self.width
        confusion, histograms, loss = np.split(total, [width**2, -1])
        confusion = (confusion / _WEIGHTS[0]).clip(1e-9).reshape(width, width)
        # Negative counts stay, since clipping them would pull the area towards a half.
        wins, pairs = _ordered_pairs(histograms.reshape(-1, 2, _PRIVATE_BINS))
        mean = np.clip(loss.item() / _WEIGHTS[2] / confusion.sum(), -1, 1)
        return {
            "loss": float((mean + 1) * _loss_cap(width) / 2),
            **metrics.from_confusion(confusion),
            "auc": float(np.where(pairs > 0, wins / pairs.clip(1e-9), 0.5).clip(0, 1).mean()),
        }

    def columns(self, predictions: np.ndarray) -> dict[str, np.ndarray]:
        if self.recalibration:
            predictions = decision.recalibrate(predictions, np.array(self.recalibration))
        each = {f"p_{name}": p for name, p in zip(self.classes, predictions.T, strict=True)}
        if self.threshold is not None:
            each["threshold"] = np.full(len(predictions), self.threshold)
        return self.ensemble(each)

    def ensemble(self, means: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        probabilities = np.stack([means[f"p_{name}"] for name in self.classes], axis=1)
        codes = metrics.decide(probabilities, means.get("threshold"))
        return {"predicted": np.array(self.classes)[codes], **means}

    def check_decision(self, settings: DecisionSettings) -> None:
        asked = [key for key in ("threshold", "target_sensitivity") if getattr(settings, key)]
        if asked and self.width != 2:
            raise ConfigError(
                f"{asked[0]} needs two classes, and the data has {self.width}: "
                f"{', '.join(self.classes)}. Choose two with data.classes, or merge some with "
                "data.relabel. recalibrate=true works with any number."
            )

    def fit_decision(self, validation: Statistics, settings: DecisionSettings) -> Self:
        fixed = None if isinstance(settings.threshold, str) else settings.threshold
        fits_cut = settings.threshold == "youden" or settings.target_sensitivity is not None
        if not (fits_cut or settings.recalibrate):
            return replace(self, threshold=fixed)
        histograms = validation["histograms"].clip(0)
        if not histograms.any(axis=2).all():
            raise DataError(
                "threshold, target_sensitivity and recalibrate are fitted to the validation "
                "people, who lack a class. Add people, or leave those settings out."
            )
        lines = tuple(map(decision.fit_platt, histograms)) if settings.recalibrate else ()
        if fits_cut:
            slope, intercept = lines[0] if lines else (1.0, 0.0)
            cut = decision.fit_cut(histograms[0], settings.target_sensitivity)
            fixed = float(decision.sigmoid(slope * cut + intercept))
        return replace(self, threshold=fixed, recalibration=lines)

    def explain(self, case: pd.Series) -> tuple[np.ndarray, str]:
        name = case["predicted"]
        margin = (np.array(self.classes) == name) - 1 / self.width
        return margin, f"{name}, p = {case[f'p_{name}']:.2f}"

    def ridge_targets(self, targets: np.ndarray) -> np.ndarray:
        return np.eye(self.width)[targets]

    def calibrate(self, moments: HeldOutMoments) -> tuple[np.ndarray, np.ndarray]:
        """Linear discriminant analysis of the held-out scores, with one slope for all classes.

        A class's score over its share is its logit, up to that slope. The slope is the one at
        which the logits' variance within classes equals their mean lead for the true class, as
        it does for calibrated Gaussian logits.
        """
        shares = moments.target_mean
        inverse = np.divide(1, shares, out=np.zeros_like(shares), where=shares > 0)
        class_means = moments.cross_covariance * inverse  # a column per class
        variance = moments.score_covariance.diagonal() @ inverse
        slope = 0.0
        if variance > 1e-20:
            # One more person's worth of variance keeps a few well separated ones from certainty.
            within = variance - inverse @ class_means**2 @ shares + variance / moments.people
            # A model that did no better than chance keeps its ranking, and says next to nothing.
            slope = max(np.trace(class_means) / within, _FLATTEST / np.sqrt(variance))
        prior = np.log(np.where(shares > 0, shares, 0.5 / (moments.people + self.width)))
        return np.diag(slope * inverse), prior - slope * inverse * class_means.diagonal() / 2


def _private_edges(classes: int) -> np.ndarray:
    """Probabilities that are evenly spaced in log-odds, around those of a guess."""
    odds = np.exp(np.linspace(-1.6, 1.6, _PRIVATE_BINS - 1)) / (classes - 1)
    return odds / (1 + odds)


def _loss_cap(classes: int) -> float:
    return np.log(classes) + 2


def _ordered_pairs(histograms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each class's AUC as pairs in order and all pairs, from counts shaped (classes, 2, bins)."""
    negatives, positives = histograms.transpose(1, 0, 2)
    wins = (positives * (negatives.cumsum(axis=1) - negatives / 2)).sum(axis=1)
    return wins, positives.sum(axis=1) * negatives.sum(axis=1)
