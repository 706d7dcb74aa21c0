"""How often the 95 % intervals hold the true score, from 1 to 100 test people in a class.

A synthetic model with a known score is tested on new people again and again. The smallest class
has the stated size, and each other class 30 people or as many as the smallest.

example:
  python scripts/interval_coverage.py --samples 200
"""

import argparse
from itertools import product

import numpy as np
import pandas as pd
from scipy.special import softmax

from fedad.results.estimates import Estimates, Predictions, estimate
from fedad.results.scorers import ClassificationScorer

SIZES = (1, 2, 3, 5, 10, 30, 100)
# Classes, scans a person, and how far the classes lie apart: AUCs of 0.5, 0.81, 0.99 and 0.81.
MODELS = ((2, 1, 0.0), (2, 1, 0.9), (2, 1, 2.3), (3, 3, 0.9))
METRICS = ("accuracy", "balanced_accuracy", "auc", "sensitivity/0", "specificity/0", "ppv/0", "f1")
METRICS += ("auprc", "brier", "calibration_slope", "calibration_intercept")


def test_set(
    random: np.random.Generator, sizes: list[int], scans: int, gap: float
) -> tuple[Estimates, Estimates]:
    person = np.repeat(np.arange(sum(sizes)), scans)
    labels = np.repeat(np.arange(len(sizes)), sizes)[person]
    # Four fifths of the noise is the person's own, and so the same in all their scans.
    noise = random.normal(size=(sum(sizes), len(sizes)))[person] * 0.8**0.5
    noise += random.normal(size=noise.shape) * 0.2**0.5
    probabilities = softmax(noise + gap * np.eye(len(sizes))[labels], axis=1)
    nowhere = np.full(len(labels), "")
    predictions = Predictions(labels, probabilities, person, nowhere, nowhere)
    scorer = ClassificationScorer(tuple(map(str, range(len(sizes)))), "0")
    return estimate(scorer, predictions), estimate(scorer, predictions, "details")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--samples", type=int, default=200, help="test sets for each case")
    samples = parser.parse_args().samples

    random, rows = np.random.default_rng(0), []
    for size, (classes, scans, gap) in product(SIZES, MODELS):
        # The smallest class is the last, and so the positive one of two.
        sizes = [max(size, 30)] * (classes - 1) + [size]
        names = [name.replace("/0", f"/{classes - 1}") for name in METRICS]
        population = test_set(random, [n * 200_000 // sum(sizes) for n in sizes], 1, gap)
        truth = population[0].scores | population[1].scores
        for _ in range(samples):
            row = {"people": size, "classes": classes, "gap": gap}
            for found in test_set(random, sizes, scans, gap):
                for name in found.scores.keys() & set(names):
                    if ends := found.interval(name):
                        row[name.partition("/")[0]] = ends[0] <= truth[name] <= ends[1]
            rows.append(row)
    table = pd.DataFrame(rows).astype(float)
    table = table.reindex(
        columns=["people", "classes", "gap", *(n.partition("/")[0] for n in METRICS)]
    )
    each = table.groupby(["people", "classes", "gap"]).mean()
    print("The share of intervals that hold the true score; NaN where none is given")
    print(each.round(2).to_string(), "\n\nThe mean over the models")
    print(each.groupby("people").mean().round(3).to_string())


if __name__ == "__main__":
    main()
