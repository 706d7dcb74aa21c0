"""Classification: a logit per class, and cross-entropy."""

from typing import ClassVar

import numpy as np
import pandas as pd
from torch import Tensor
from torch.nn import functional

from fedad.data.manifest import Manifest
from fedad.objectives.base import HeldOutMoments, Objective, Statistics
from fedad.results import metrics

# An AUC needs ranks, and ranks cannot be summed. Counts in narrow bins of the log-odds can.
_BINS, _LARGEST_LOG_ODDS = 4096, 12.0
_FLATTEST = 0.01  # the spread of the logits of a ridge fit that predicts nothing


class Classification(Objective, frozen=True):
    classes: tuple[str, ...]

    higher_is_better: ClassVar[dict[str, bool]] = {"loss": False} | dict.fromkeys(
        ("accuracy", "balanced_accuracy", "auc", "f1"), True
    )
    headline: ClassVar[str] = "accuracy"

    @property
    def width(self) -> int:
        return len(self.classes)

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
        return {
            "loss": -np.log(likelihood).sum(),
            "confusion": metrics.confusion(targets, predictions),
            "histograms": np.stack([_histogram(predictions[:, c], targets == c) for c in ranked]),
        }

    def scores(self, statistics: Statistics) -> dict[str, float | None]:
        confusion = statistics["confusion"]
        negatives, positives = statistics["histograms"].transpose(1, 0, 2)
        wins = (positives * (negatives.cumsum(axis=1) - negatives / 2)).sum(axis=1)
        pairs = positives.sum(axis=1) * negatives.sum(axis=1)
        return {
            "loss": float(statistics["loss"] / confusion.sum()),
            **metrics.from_confusion(confusion),
            "auc": float((wins / pairs).mean()) if pairs.all() else None,
        }

    def columns(self, predictions: np.ndarray) -> dict[str, np.ndarray]:
        each = {f"p_{name}": p for name, p in zip(self.classes, predictions.T, strict=True)}
        return {"predicted": np.array(self.classes)[predictions.argmax(axis=1)], **each}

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


@np.errstate(divide="ignore")
def _histogram(probability: np.ndarray, positive: np.ndarray) -> np.ndarray:
    """The negatives' and the positives' counts in each bin, shaped (2, bins)."""
    log_odds = np.log(probability) - np.log1p(-probability.clip(max=1))
    bins = ((log_odds / _LARGEST_LOG_ODDS + 1) * _BINS / 2).clip(0, _BINS - 1).astype(int)
    return np.bincount(bins + _BINS * positive, minlength=2 * _BINS).reshape(2, _BINS)
