"""Classification metrics, with 95 % intervals by bootstrap over people.

Precision, recall and F1 are macro averages, undefined unless every class occurs among the labels.
A class that occurs and is never predicted has precision 0. Of two classes, the second is positive.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

Scores = dict[str, float | None]
Intervals = dict[str, list[float] | None]
Draws = dict[str, np.ndarray]  # a value per resample, NaN where undefined

NAMES = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "precision": "Precision",
    "recall": "Recall",
    "f1": "F1",
    "f1_positive": "F1 (positive)",
    "auc": "AUC",
}
RESAMPLES = 2000
# Resamples of a handful of people are too alike to say anything about the next person.
FEWEST_PEOPLE = 5
# Averaged over many seeds, a small site has few resamples in which no seed lacks a class.
_FEWEST_RESAMPLES = 100
_CELLS_AT_ONCE = 1_000_000


def scores(labels: ArrayLike, probabilities: ArrayLike) -> Scores:
    """Metrics of class codes (rows,) against probabilities (rows, classes)."""
    codes = np.asarray(labels)
    once = _weighted(codes, np.asarray(probabilities), np.ones((len(codes), 1)))
    return {name: _plain(values[0]) for name, values in once.items()}


def from_confusion(matrix: ArrayLike) -> Scores:
    """Metrics of a (true, predicted) matrix of counts, which cannot give an AUC."""
    once = _from_counts(np.asarray(matrix, dtype=float)[..., None])
    return {name: _plain(values[0]) for name, values in once.items()} | {"auc": None}


def confusion(labels: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    classes = probabilities.shape[1]
    cells = labels * classes + probabilities.argmax(axis=1)
    return np.bincount(cells, minlength=classes**2).reshape(classes, classes)


def baseline(counts: ArrayLike, majority: int) -> Scores:
    """What always answering class `majority` scores on a set with these class counts."""
    matrix = np.zeros((np.size(counts),) * 2)
    matrix[:, majority] = counts
    return from_confusion(matrix) | {"auc": 0.5 if np.all(counts) else None}


def intervals(labels: np.ndarray, probabilities: np.ndarray, subjects: ArrayLike) -> Intervals:
    """95 % percentile intervals. A person's scans enter or leave a resample together."""
    people, person = np.unique(np.asarray(subjects), return_inverse=True)
    draws = bootstrap(labels, probabilities, person, resample(len(people)))
    return {name: interval(values, len(people)) for name, values in draws.items()}


def resample(people: int) -> np.ndarray:
    """How often each person occurs in each resample: (people, RESAMPLES), the same every time."""
    random = np.random.default_rng(0)
    counts = np.empty((RESAMPLES, people), dtype=np.uint8)
    step = max(1, _CELLS_AT_ONCE // people)
    for start in range(0, RESAMPLES, step):
        block = counts[start : start + step]
        drawn = random.integers(people, size=block.shape) + people * np.arange(len(block))[:, None]
        block[:] = np.bincount(drawn.ravel(), minlength=block.size).reshape(block.shape)
    return np.ascontiguousarray(counts.T)


def bootstrap(
    labels: np.ndarray, probabilities: np.ndarray, person: np.ndarray, counts: np.ndarray
) -> Draws:
    """Every metric on every resample. `person` gives each scan's row in `counts`."""
    step = max(200, _CELLS_AT_ONCE // len(labels))
    parts = [
        _weighted(labels, probabilities, counts[person, start : start + step].astype(np.float32))
        for start in range(0, counts.shape[1], step)
    ]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def interval(draws: np.ndarray, people: int) -> list[float] | None:
    defined = draws[~np.isnan(draws)]
    if people < FEWEST_PEOPLE or defined.size < _FEWEST_RESAMPLES:
        return None
    return np.quantile(defined, [0.025, 0.975]).tolist()


def above_chance(interval: Sequence[float], classes: int) -> bool:
    """Whether an interval of balanced accuracy clears chance by more than a rounding error."""
    return interval[0] > 1 / classes + 1e-9


def _weighted(labels: np.ndarray, probabilities: np.ndarray, weights: np.ndarray) -> Draws:
    classes = probabilities.shape[1]
    cells = labels * classes + probabilities.argmax(axis=1)
    counts = np.zeros((classes**2, weights.shape[1]))
    for cell in np.unique(cells):
        counts[cell] = weights[cells == cell].sum(axis=0)
    # One class against the rest; with two classes both give the same area.
    positives = [1] if classes == 2 else range(classes)
    areas = [_auc(labels == code, probabilities[:, code], weights) for code in positives]
    return _from_counts(counts.reshape(classes, classes, -1)) | {"auc": np.mean(areas, axis=0)}


@np.errstate(invalid="ignore")
def _from_counts(counts: np.ndarray) -> Draws:
    right = np.einsum("ccr->cr", counts)
    actual, predicted = counts.sum(axis=1), counts.sum(axis=0)
    actual_or_nan = np.where(actual > 0, actual, np.nan)
    recall = (right / actual_or_nan).mean(axis=0)
    precision = np.where(actual > 0, right / np.maximum(predicted, 1), np.nan)
    f1 = 2 * right / (actual_or_nan + predicted)
    return {
        "accuracy": right.sum(axis=0) / actual.sum(axis=0),
        "balanced_accuracy": recall,
        "precision": precision.mean(axis=0),
        "recall": recall,
        "f1": f1.mean(axis=0),
    } | ({"f1_positive": f1[1]} if len(counts) == 2 else {})


@np.errstate(invalid="ignore")
def _auc(positive: np.ndarray, score: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The chance that a positive outranks a negative, ties counting half."""
    negatives = np.flatnonzero(~positive)
    negatives = negatives[np.argsort(score[negatives])]
    below = np.zeros((len(negatives) + 1, weights.shape[1]), dtype=weights.dtype)
    np.cumsum(weights[negatives], axis=0, out=below[1:])
    ranked, own = score[negatives], score[positive]
    twice = below[ranked.searchsorted(own, "left")] + below[ranked.searchsorted(own, "right")]
    mine = weights[positive]
    wins = (twice * mine).sum(axis=0, dtype=float) / 2
    return wins / (mine.sum(axis=0, dtype=float) * below[-1])


def _plain(value: float) -> float | None:
    return None if math.isnan(value) else float(value)
