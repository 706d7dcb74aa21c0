"""Classification metrics, equal to scikit-learn's, for thousands of resamples at once.

Precision, recall and F1 are macro averages, undefined unless every class occurs among the labels.
Of two classes, the second is positive. A metric of one class is named like `sensitivity/0`.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from fedad.results.bootstrap import WRONG_OR_RIGHT, Draws, Resamples, share

Scores = dict[str, float | None]

NAMES = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "precision": "Precision",
    "recall": "Recall",
    "f1": "F1",
    "f1_positive": "F1 (positive)",
    "auc": "AUC",
    "auprc": "AUPRC",
    "brier": "Brier score",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "ppv": "PPV",
    "npv": "NPV",
    "calibration_slope": "Calibration slope",
    "calibration_intercept": "Calibration intercept",
    "calibration_in_the_large": "Calibration in the large",
}
RATES = ("sensitivity", "specificity", "ppv", "npv")
CALIBRATION = ("calibration_slope", "calibration_intercept", "calibration_in_the_large")
# With fewer people in a class than this, intervals of calibration are too narrow.
_FEWEST_FOR_CALIBRATION = 30
_CLIP = 1e-7


def scores(labels: ArrayLike, probabilities: ArrayLike) -> Scores:
    """The main metrics of class codes (scans,) against probabilities (scans, classes)."""
    codes = np.asarray(labels)
    return _main(measure(codes, np.asarray(probabilities), Resamples.observed(len(codes))))


def from_confusion(matrix: ArrayLike) -> Scores:
    """The main metrics of a (true, predicted) matrix of counts, which cannot give them all."""
    counts = np.asarray(matrix, dtype=float)[..., None]
    return _main(from_counts(counts, np.zeros(1))) | dict.fromkeys(("auc", "auprc", "brier"))


def decide(probabilities: np.ndarray, threshold: np.ndarray | None = None) -> np.ndarray:
    """Each row's predicted class: the likeliest or, of two, the second from its `threshold` on."""
    if threshold is None:
        return probabilities.argmax(axis=1)
    return (probabilities[:, 1] >= threshold).astype(np.int64)


def confusion(
    labels: np.ndarray, probabilities: np.ndarray, threshold: np.ndarray | None = None
) -> np.ndarray:
    """Counts of scans, with a row per true class and a column per predicted class."""
    classes = probabilities.shape[1]
    cells = labels * classes + decide(probabilities, threshold)
    return np.bincount(cells, minlength=classes**2).reshape(classes, classes)


def measure(
    labels: np.ndarray,
    probabilities: np.ndarray,
    resamples: Resamples,
    threshold: np.ndarray | None = None,
) -> Draws:
    """Every metric but those of calibration, in each resample."""
    classes, weights = probabilities.shape[1], resamples.weights
    extra = _extra(labels, resamples)
    cells = labels * classes + decide(probabilities, threshold)
    counts = np.zeros((classes**2, weights.shape[1]))
    for cell in np.unique(cells):
        counts[cell] = weights[cells == cell].sum(axis=0)
    counts = counts.reshape(classes, classes, -1)
    draws = from_counts(counts, extra, np.bincount(labels, minlength=classes))

    actual = counts.sum(axis=1)
    total, codes = actual.sum(axis=0), positives(classes)
    areas = {code: _areas(labels == code, probabilities[:, code], weights) for code in codes}
    parts = unseen_shares(np.bincount(labels, minlength=classes)[codes])
    means = np.zeros((2, 2, weights.shape[1]))
    for code, part in zip(codes, parts, strict=True):
        (auc, auprc), own = areas[code], actual[code]
        rarer = np.minimum(own, total - own)
        draws[f"auc/{code}"] = share(auc * rarer, rarer, extra)
        draws[f"auprc/{code}"] = share(auprc * rarer, rarer, extra)
        means += [share(area * rarer, rarer, extra * part) / len(codes) for area in (auc, auprc)]
    errors = ((probabilities - np.eye(classes)[labels]) ** 2).sum(axis=1) / 2
    brier = share(errors.astype(weights.dtype) @ weights, total, extra)
    return draws | {"auc": means[0], "auprc": means[1], "brier": brier * (1 if classes == 2 else 2)}


@np.errstate(invalid="ignore", divide="ignore")
def from_counts(counts: np.ndarray, extra: np.ndarray, sizes: np.ndarray | None = None) -> Draws:
    """The metrics of weighted confusion matrices (true, predicted, resamples).

    `extra` is the unseen person's weight, and `sizes` the number of scans in each class.
    """
    right = np.einsum("ccr->cr", counts)
    actual, predicted = counts.sum(axis=1), counts.sum(axis=0)
    total = actual.sum(axis=0)
    parts = unseen_shares(actual.mean(axis=1) if sizes is None else sizes)

    def f1(code: int, extra: np.ndarray) -> np.ndarray:
        jaccard = share(right[code], actual[code] + predicted[code] - right[code], extra)
        return np.where(actual[code] > 0, 2 * jaccard / (1 + jaccard), np.nan)

    draws, macro = {}, np.zeros((3, 2, counts.shape[2]))
    for code, part in enumerate(parts):
        rejected = total - actual[code] - predicted[code] + right[code]
        others = np.arange(len(counts)) != code
        draws[f"sensitivity/{code}"] = share(right[code], actual[code], extra)
        draws[f"specificity/{code}"] = share(rejected, actual[others].sum(axis=0), extra)
        draws[f"ppv/{code}"] = ppv = share(right[code], predicted[code], extra)
        draws[f"npv/{code}"] = share(rejected, predicted[others].sum(axis=0), extra)
        # A class that is never predicted has precision 0, and nothing is known about its true one.
        precision = np.where(predicted[code] > 0, ppv, WRONG_OR_RIGHT * (extra > 0))
        macro[0] += share(right[code], actual[code], extra * part)
        macro[1] += np.where(actual[code] > 0, precision, np.nan)
        macro[2] += f1(code, extra * part)
    recall, precision, macro_f1 = macro / len(counts)
    draws |= {"accuracy": share(right.sum(axis=0), total, extra), "balanced_accuracy": recall}
    draws |= {"precision": precision, "recall": recall, "f1": macro_f1}
    if len(counts) == 2:
        draws |= {"f1_positive": f1(1, extra)} | {name: draws[f"{name}/1"] for name in RATES}
    return draws


def calibration(labels: np.ndarray, probabilities: np.ndarray, resamples: Resamples) -> Draws:
    """Logistic regressions of each class on the logit of its probability, and their mean."""
    draws, codes = Draws(), positives(probabilities.shape[1])
    people = np.bincount(labels, 1 / resamples.scans, minlength=probabilities.shape[1])
    for code in codes:
        stated = np.clip(probabilities[:, code], _CLIP, 1 - _CLIP)
        logit, event = np.log(stated / (1 - stated)), labels == code
        fits = np.full((3, resamples.weights.shape[1]), np.nan)
        rarer = round(min(people[code], people.sum() - people[code]), 6)
        if rarer > 0 and (rarer >= _FEWEST_FOR_CALIBRATION or not resamples.extra.any()):
            ones = np.ones((len(logit), 1))
            fits[2] = _logistic(ones, logit, event, resamples.weights)
            # If the classes do not overlap, the likelihood has no maximum.
            if (
                logit[event].min() < logit[~event].max()
                and logit[~event].min() < logit[event].max()
            ):
                fits[:2] = _logistic(np.c_[logit, ones], 0 * logit, event, resamples.weights)
        draws |= {f"{name}/{code}": fit[None] for name, fit in zip(CALIBRATION, fits, strict=True)}
    return draws | {n: np.mean([draws[f"{n}/{c}"] for c in codes], axis=0) for n in CALIBRATION}


def calibration_slope(
    risk: np.ndarray, event: np.ndarray, weights: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """The slope of `calibration` in each resample, where each scan stands for `counts` scans."""
    stated = np.clip(risk, _CLIP, 1 - _CLIP)
    logit = np.log(stated / (1 - stated))
    if logit[event].min() >= logit[~event].max() or logit[~event].min() >= logit[event].max():
        return np.full(weights.shape[1], np.nan)
    return _logistic(np.c_[logit, np.ones(len(logit))], 0 * logit, event, weights, counts)[0]


def within(
    labels: np.ndarray,
    probabilities: np.ndarray,
    strata: np.ndarray,
    resamples: Resamples,
    threshold: np.ndarray | None = None,
) -> Draws:
    """AUC and balanced accuracy that compare people of the same stratum only.

    A model that knows nothing but each stratum's mix of classes scores chance. Strata have
    Mantel-Haenszel weights, and a single stratum gives the ordinary metrics.
    """
    sums = within_sums(labels, probabilities, strata, resamples.weights, threshold)
    return within_from_sums(sums, probabilities.shape[1], _extra(labels, resamples))


def within_sums(
    labels: np.ndarray,
    probabilities: np.ndarray,
    strata: np.ndarray,
    weights: np.ndarray,
    threshold: np.ndarray | None = None,
) -> np.ndarray:
    """The terms of `within`, which add up over strata: (positive classes, 4, resamples)."""
    classes, predicted = probabilities.shape[1], decide(probabilities, threshold)
    codes = positives(classes)
    sums = np.zeros((len(codes), 4, weights.shape[1]))
    for stratum in np.unique(strata):
        rows = np.flatnonzero(strata == stratum)
        own, present = weights[rows], np.unique(labels[rows])
        if len(present) < 2:
            continue
        members = (labels[rows] == present[:, None]).astype(own.dtype)
        sizes = members @ own
        for place, code in enumerate(codes):
            if (this := present == code).any():
                answered = members * (predicted[rows] == code) @ own / sizes
                youden = answered[this][0] - answered[~this].mean(axis=0)
                auc, _ = _areas(labels[rows] == code, probabilities[rows, code], own, False)
                cases, controls = sizes[this][0], sizes[~this].sum(axis=0)
                weight = cases * controls / (cases + controls)
                sums[place] += [weight * auc, weight * youden, weight, np.minimum(cases, controls)]
    return sums


def within_from_sums(sums: np.ndarray, classes: int, extra: np.ndarray) -> Draws:
    """The metrics of `within_sums`, over the classes that share a stratum with another."""
    sums = sums[sums[:, 2, 0] > 0]
    if not len(sums):
        return dict.fromkeys(("auc", "balanced_accuracy"), np.full((2, len(extra)), np.nan))
    auc, youden = np.zeros((2, 2, len(extra)))
    for (area, index, weight, rarer), part in zip(
        sums, unseen_shares(sums[:, 3].mean(1)), strict=True
    ):
        auc += share(area / weight * rarer, rarer, extra * part) / len(sums)
        halfway = share((1 + index / weight) * rarer, 2 * rarer, extra * part)
        youden += (2 * halfway - 1) / len(sums)
    return {"auc": auc, "balanced_accuracy": np.maximum((1 + (classes - 1) * youden) / classes, 0)}


def positives(classes: int) -> list[int]:
    """The classes that are set against the rest. Of two, both would give the same area."""
    return [1] if classes == 2 else list(range(classes))


def _extra(labels: np.ndarray, resamples: Resamples) -> np.ndarray:
    """The unseen person has as many scans as the people of the class that has most."""
    scans = np.bincount(labels, resamples.scans) / np.maximum(np.bincount(labels), 1)
    return resamples.extra * scans.max(initial=1)


def unseen_shares(sizes: np.ndarray) -> np.ndarray:
    """How a mean over classes shares the one unseen person: most goes to the smallest class."""
    parts = 1 / np.maximum(sizes, 1e-9) ** 2
    return parts / parts.sum()


@np.errstate(invalid="ignore")
def _areas(
    positive: np.ndarray, score: np.ndarray, weights: np.ndarray, precision: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """The area under the ROC curve, and the average precision, in each resample."""

    def descending(chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = np.flatnonzero(chosen)
        rows = rows[np.argsort(-score[rows])]
        return -score[rows], weights[rows]

    (own, own_weights), (other, other_weights) = descending(positive), descending(~positive)
    false, total = _running(other_weights), own_weights.sum(axis=0, dtype=float)
    reached = false[other.searchsorted(own, "right")]
    twice = reached + false[other.searchsorted(own, "left")]  # a tie counts half
    auc = 1 - np.einsum("sr,sr->r", twice, own_weights) / (2 * total * false[-1])
    if not precision:
        return auc.clip(0, 1), auc
    true = _running(own_weights)[own.searchsorted(own, "right")]
    auprc = np.einsum("sr,sr->r", true / (true + reached), own_weights) / total
    return auc.clip(0, 1), auprc.clip(0, 1)


def _running(weights: np.ndarray) -> np.ndarray:
    sums = np.zeros((len(weights) + 1, weights.shape[1]), dtype=weights.dtype)
    np.cumsum(weights, axis=0, out=sums[1:])
    return sums


def _logistic(
    design: np.ndarray,
    offset: np.ndarray,
    event: np.ndarray,
    weights: np.ndarray,
    counts: np.ndarray | float = 1.0,
) -> np.ndarray:
    """Coefficients by Newton's method, and for each resample their first-order change."""
    fit = np.zeros(design.shape[1])
    for _ in range(100):
        risk = (1 + np.tanh((design @ fit + offset) / 2)) / 2
        variance = counts * risk * (1 - risk)
        inverse = np.linalg.pinv(design.T * variance @ design)
        gradients = design.T * (counts * (event - risk))
        step = inverse @ gradients.sum(axis=1)
        if np.abs(step).max() < 1e-8:
            # As in the HC3 sandwich, a scan that the fit leans on counts for more.
            leverage = (design @ inverse * design).sum(axis=1) * variance
            moves = inverse @ gradients / np.maximum(1 - leverage, 0.1)
            changes = weights / weights.mean(axis=0) - 1
            return fit[:, None] + moves.astype(weights.dtype) @ changes
        fit += step / max(1, np.abs(step).max() / (1 + np.abs(fit).max()))
    return np.full((len(fit), weights.shape[1]), np.nan)


def _main(draws: Draws) -> Scores:
    values = {name: float(draws[name][0, 0]) for name in NAMES if name in draws.keys() - RATES}
    return {name: None if math.isnan(value) else value for name, value in values.items()}
