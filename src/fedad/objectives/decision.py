"""Recalibration and thresholds, fitted to histograms of log-odds, which add up over sites.

A histogram has the shape (2, bins): the negatives' counts, then the positives'.
"""

import numpy as np

BINS, _LARGEST_LOG_ODDS = 4096, 12.0
_EDGES = np.linspace(-_LARGEST_LOG_ODDS, _LARGEST_LOG_ODDS, BINS + 1)
_CENTRES = (_EDGES[:-1] + _EDGES[1:]) / 2
_SMALLEST_SLOPE = 0.01  # a model that did no better than chance keeps its ranking
_TINY = 1e-300


@np.errstate(divide="ignore")
def histogram(probability: np.ndarray, positive: np.ndarray) -> np.ndarray:
    """The negatives' and the positives' counts in each bin."""
    log_odds = np.log(probability) - np.log1p(-probability.clip(max=1))
    bins = ((log_odds / _LARGEST_LOG_ODDS + 1) * BINS / 2).clip(0, BINS - 1).astype(int)
    return np.bincount(bins + BINS * positive, minlength=2 * BINS).reshape(2, BINS)


def fit_platt(counts: np.ndarray) -> tuple[float, float]:
    """The slope and intercept of a logistic regression on the log-odds (Platt, 1999).

    Its targets stop short of 0 and 1, which keeps the fit finite for well separated classes.
    """
    from scipy.optimize import minimize

    negatives, positives = counts.sum(axis=1)
    weight = counts.sum(axis=0) / counts.sum()
    target = np.array([1 / (negatives + 2), 1 - 1 / (positives + 2)]) @ counts / counts.sum()
    mean = weight @ _CENTRES
    spread = np.sqrt(weight @ (_CENTRES - mean) ** 2) or 1.0
    design = np.stack([(_CENTRES - mean) / spread, np.ones(BINS)])

    def loss(line: np.ndarray) -> tuple[float, np.ndarray]:
        logit = line @ design
        gradient = design @ (weight * sigmoid(logit) - target)
        return weight @ np.logaddexp(0, logit) - target @ logit, gradient

    bounds = [(_SMALLEST_SLOPE * min(spread, 1), None), (None, None)]
    slope, intercept = minimize(loss, [spread, mean], jac=True, bounds=bounds, tol=1e-12).x
    return float(slope / spread), float(intercept - slope * mean / spread)


def recalibrate(probabilities: np.ndarray, lines: np.ndarray) -> np.ndarray:
    """Apply a slope and intercept to the second of two classes, or to each against the rest."""
    rest = probabilities @ (1 - np.eye(probabilities.shape[1]))
    log_odds = np.log(probabilities.clip(_TINY)) - np.log(rest.clip(_TINY))
    if len(lines) == 1:
        lines = np.concatenate([lines * [1, -1], lines])
    each = sigmoid(log_odds * lines[:, 0] + lines[:, 1]).clip(_TINY)
    return each / each.sum(axis=1, keepdims=True)


def fit_cut(counts: np.ndarray, sensitivity: float | None) -> float:
    """The log-odds from which a scan is called positive: halfway between two scans.

    It is the highest that reaches `sensitivity` or, without one, that has the best Youden's index.
    """
    occupied = np.flatnonzero(counts.any(axis=0))
    false, true = counts[:, occupied[::-1]].cumsum(axis=1)  # by cuts from the top down
    if sensitivity is None:
        place = np.argmax(true * false[-1] - false * true[-1])
    else:
        place = np.argmax(true / true[-1] >= sensitivity)
    if place == len(occupied) - 1:
        return -np.inf
    above, below = occupied[::-1][place : place + 2]
    return float(_CENTRES[above] + _CENTRES[below]) / 2


def sigmoid(logit: np.ndarray | float) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logit))
