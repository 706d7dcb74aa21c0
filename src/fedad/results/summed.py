"""Test scores and their intervals from sums over sites, when no predictions may be pooled.

The method is that of `bootstrap`. Each site draws secret weights for its own people and sends
weighted sums, a column per resample after a first column for the test set as it is. If the weights
were known, so many sums would give away each person's values.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from fedad.results import bootstrap, metrics, summed_tasks
from fedad.results.bootstrap import Draws, share
from fedad.results.estimates import Estimates, Predictions, chance_p
from fedad.results.scorers import ClassificationScorer, scorer_for
from fedad.results.summed_steps import BINS, Arrays, Ask, fit_bins, secret_weights


def site_sums(
    step: str, given: Arrays, task: Mapping[str, Any], test: pd.DataFrame, training: pd.DataFrame
) -> Arrays:
    """One site's answer to a step of `score`.

    Args:
        task: What result.json says of the task, such as its classes.
        test: The site's predictions.csv, which may have no rows.
        training: The training rows of its cohort.csv.
    """
    if "classes" not in task:
        return summed_tasks.site_sums(step, given, task, test, training)
    scorer = scorer_for({"majority": None, **task})
    assert isinstance(scorer, ClassificationScorer)
    predictions = Predictions.of(scorer, test)
    labels, (probabilities, threshold) = predictions.truth, scorer.unpack(predictions.output)
    classes = probabilities.shape[1]
    codes = metrics.positives(classes)
    with np.errstate(divide="ignore"):
        log_odds = np.log(probabilities) - np.log1p(-probabilities.clip(max=1))
    bins = [np.searchsorted(given["edges"][n, 1:-1], log_odds[:, c]) for n, c in enumerate(codes)]
    if step == "histograms":
        cells = (own + BINS * (labels == code) for own, code in zip(bins, codes, strict=True))
        counts = [np.bincount(own, minlength=2 * BINS).reshape(2, BINS) for own in cells]
        return {"histograms": np.stack(counts)}

    people, person = np.unique(predictions.subjects, return_inverse=True)
    weights = secret_weights(len(people))[person]
    confusion = np.zeros((classes, classes, weights.shape[1]))
    np.add.at(confusion, (labels, metrics.decide(probabilities, threshold)), weights)
    outranked = np.zeros((len(codes), 2, weights.shape[1]))
    for place, code in enumerate(codes):
        side = (labels == code).astype(int)
        np.add.at(outranked[place], side, given["ranks"][place, side, bins[place], None] * weights)
    errors = ((probabilities - np.eye(classes)[labels]) ** 2).sum(axis=1)
    guess = int(given["majority"])
    if len(training):
        shares = scorer.constant_output(training.drop_duplicates(["subject", "label"]))
        guess = int(shares.argmax())
    return {
        "people": np.array([len(people), len(people) > 0]),
        "scans_of_person": np.bincount(labels, np.bincount(person)[person], minlength=classes),
        "confusion": confusion,
        "outranked": outranked,
        "errors": (errors @ weights)[None],
        "within": metrics.within_sums(
            labels, probabilities, predictions.strata, weights, threshold
        ),
        "training": training["label"]
        .value_counts()
        .reindex(task["classes"], fill_value=0)
        .to_numpy(),
        "site_hits": np.bincount(labels[labels == guess], minlength=classes),
    }


def score(result: Mapping[str, Any], ask: Ask) -> dict[str, Any]:
    """What `scoring.score` gives for the pooled predictions, as far as sums can tell it."""
    if "classes" not in result:
        return summed_tasks.score(result, ask)
    scorer, classes = scorer_for(result), list(result["classes"])
    # The histograms are (classes, 2, bins): the log-odds of the others, and of the members.
    edges, histograms = fit_bins(len(metrics.positives(len(classes))), ask)
    majority = np.array(classes.index(result["majority"]))
    total = ask("sums", {"edges": edges, "ranks": _ranks(histograms), "majority": majority})
    people, sites = total["people"].round().astype(int).tolist()
    confusion = total["confusion"][..., 0].round().astype(int)
    sizes = confusion.sum(axis=1)
    scans_each = (total["scans_of_person"] / sizes.clip(1)).max(initial=1)
    extra = bootstrap.extra_weight(bootstrap.RESAMPLES) * scans_each

    def estimates(measure: Callable[[slice, np.ndarray], Draws]) -> Estimates:
        observed = {name: float(v[0, 0]) for name, v in measure(slice(1), np.zeros(1)).items()}
        return Estimates(observed, people, lambda: measure(slice(1, None), extra))

    main = estimates(lambda columns, extra: _measure(total, sizes, columns, extra))
    main.scores.update(_average_precision(histograms, len(classes)))
    within = estimates(
        lambda columns, extra: metrics.within_from_sums(
            total["within"][..., columns], len(classes), extra
        )
    )
    scored = {
        "people": people,
        "scans": int(sizes.sum()),
        **main.stored(),
        "within": within.stored()
        | {"by": "site" if sites > 1 else "", "p": chance_p(scorer, within)},
        "per_class": {name: main.stored(f"/{code}") for code, name in enumerate(classes)},
        "baseline": scorer.baseline(
            np.repeat(range(len(classes)), sizes),
            pd.DataFrame({"label": np.repeat(classes, total["training"].round().astype(int))}),
        ),
        "confusion": confusion.tolist(),
    }
    # Its other scores would need each site's own mix of classes.
    hits = total["site_hits"]
    scored["site_baseline"] = dict.fromkeys(scored["test"]) | {
        "accuracy": float(hits.sum() / sizes.sum()),
        "balanced_accuracy": float((hits / sizes).mean()) if sizes.all() else None,
    }
    return scored


def noisy(task: Mapping[str, Any], scores: Mapping[str, float | None]) -> dict[str, Any]:
    """`score`'s keys for a private run, which knows only noisy `scores`, and no count."""
    unknown = dict.fromkeys(scorer_for({"majority": None, **task}).main)
    test = {name: scores.get(name) for name in unknown}
    return {"people": None, "scans": None, "test": test, "intervals": unknown, "baseline": unknown}


def _ranks(histograms: np.ndarray) -> np.ndarray:
    """For a scan in each bin, the share of its pairs with the other side that are in order."""
    below = (histograms.cumsum(axis=2) - histograms / 2) / histograms.sum(2, keepdims=True).clip(1)
    return np.stack([1 - below[:, 1], below[:, 0]], axis=1)


@np.errstate(invalid="ignore", divide="ignore")
def _measure(total: Arrays, sizes: np.ndarray, columns: slice, extra: np.ndarray) -> Draws:
    """As `metrics.measure`. A resample's AUC is its first-order change, as in DeLong's method."""
    counts = total["confusion"][..., columns]
    draws = metrics.from_counts(counts, extra, sizes)
    actual, codes = counts.sum(axis=1), metrics.positives(len(sizes))
    everybody, mean = actual.sum(axis=0), np.zeros((2, counts.shape[2]))
    parts = metrics.unseen_shares(sizes[codes])
    for code, part, (others, members) in zip(codes, parts, total["outranked"], strict=True):
        own, rest = actual[code], np.delete(actual, code, axis=0).sum(axis=0)
        area = members[columns] / own + others[columns] / rest - members[0] / sizes[code]
        rarer = np.minimum(own, rest)
        draws[f"auc/{code}"] = share(area.clip(0, 1) * rarer, rarer, extra)
        mean += share(area.clip(0, 1) * rarer, rarer, extra * part) / len(codes)
    brier = share(total["errors"][0, columns] / 2, everybody, extra)
    return draws | {"auc": mean, "brier": brier if len(sizes) == 2 else 2 * brier}


def _average_precision(histograms: np.ndarray, classes: int) -> dict[str, float]:
    found = {}
    for code, (others, members) in zip(
        metrics.positives(classes), histograms[..., ::-1], strict=True
    ):
        precision = members.cumsum() / (members + others).cumsum().clip(1)
        defined = members.any() and others.any()
        found[f"auprc/{code}"] = float(precision @ members / members.sum()) if defined else math.nan
    return found | {"auprc": float(np.mean(list(found.values())))}
