"""Does joining the federation help a hospital that has only images, or only the table?

    python scripts/different_inputs.py COVID_CXR_FOLDER [key=value ...]

Trains five folds of the six hospitals, together and each alone, and prints the table of
docs/different-inputs.md.
"""

import sys

import numpy as np

import fedad
from fedad.results.estimates import Estimates, Predictions, estimate
from fedad.results.run import Run
from fedad.results.scorers import scorer_for

# By the alphabet, and fixed before any result was seen.
KINDS = {"Images only": ["A", "B"], "Table only": ["C", "D"], "Both": ["E", "F"]}
WITHHOLD = "withhold=[table=A|B,image=C|D]"
FOLDS = range(5)
INFLATION = 2.0  # of the variance, since one fold's test people train the others


def pooled(runs: list[Run], sites: list[str], kind: str) -> Estimates:
    """These sites' scores over the folds. "within" pairs only people of one site and fold."""
    scorer = scorer_for(runs[0].result)
    folds = [Predictions.of(scorer, run.predictions) for run in runs]
    own = [fold.take(np.isin(fold.sites, sites)) for fold in folds]
    apart = Predictions.join([fold._replace(clients=fold.sites) for fold in own])
    return estimate(scorer, apart, kind, inflation=INFLATION)


def main(root: str, *settings: str) -> None:
    common = ("data=covid_cxr", f"data.root={root}", WITHHOLD, *settings)
    together, alone = (
        [fedad.train(*common, setting=setting, fold=fold) for fold in FOLDS]
        for setting in ("federated", "isolated")
    )
    print("\n| Hospitals | People | Score | Alone | Federated | Difference [95 % interval] |")
    print("|---|---|---|---|---|---|")
    for title, sites in KINDS.items():
        for score, name, kind in (("AUC", "auc", "within"), ("Brier", "brier", "main")):
            before, after = pooled(alone, sites, kind), pooled(together, sites, kind)
            gain = after - before
            low, high = gain.interval(name) or (np.nan, np.nan)
            print(
                f"| {title} ({', '.join(sites)}) | {after.people} | {score} "
                f"| {before.scores[name]:.3f} | {after.scores[name]:.3f} "
                f"| {gain.scores[name]:+.3f} [{low:+.3f}, {high:+.3f}] |"
            )


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*sys.argv[1:])
