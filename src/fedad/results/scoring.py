"""The scores of one run, as result.json holds them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedad.results.estimates import Predictions, chance_p, estimate
from fedad.results.metrics import Scores
from fedad.results.scorers import Scorer, scorer_for

PLACES = ("site", "client")


def score(
    result: Mapping[str, Any],
    table: pd.DataFrame,
    training: pd.DataFrame | None = None,
    by_client: bool = False,
) -> dict[str, Any]:
    """Score a table like predictions.csv.

    Args:
        result: What result.json says of the task, such as its classes.
        training: The training rows of cohort.csv, for the baselines.
        by_client: Whether the verdict compares people of the same client only.
    """
    scorer = scorer_for(result)
    predictions = Predictions.of(scorer, table, by_client)

    def assess(own: Predictions) -> dict[str, Any]:
        found = estimate(scorer, own)
        return {"people": found.people, "scans": len(own.truth), **found.stored()}

    main, details, within = (
        estimate(scorer, predictions, kind) for kind in ("main", "details", "within")
    )

    def stored(suffix: str = "") -> dict[str, Any]:
        first, second = main.stored(suffix), details.stored(suffix)
        return {key: first[key] | second[key] for key in first}

    scored = {"people": main.people, "scans": len(table), **stored()}
    scored["within"] = within.stored() | {
        "by": predictions.strata_name,
        "p": chance_p(scorer, within),
    }
    if classes := result.get("classes"):
        scored["per_class"] = {name: stored(f"/{code}") for code, name in enumerate(classes)}
    if main.people < len(table):
        scored["per_person"] = estimate(scorer, predictions.by_person()).stored()
    scored["baseline"] = scorer.baseline(predictions.truth, training)
    for column in table.columns.intersection(PLACES):
        places = table.groupby(column, observed=True).indices
        if found := {str(n): assess(predictions.take(r)) for n, r in places.items() if n != ""}:
            scored[f"{column}s"] = found
    if training is not None:
        baselines = place_baselines(scorer, table, training)
        scored |= {f"{column}_baseline": scores for column, scores in baselines.items()}
    return scored | scorer.facts(predictions.truth, predictions.output)


def place_baselines(
    scorer: Scorer, table: pd.DataFrame, training: pd.DataFrame
) -> dict[str, Scores]:
    """The scores of predicting from the site alone, and the client alone, if there are several.

    Each place answers from its own training people, and one that has none from everybody's.
    """
    found, predictions = {}, Predictions.of(scorer, table)
    people = scorer.distinct(training)
    for column in table.columns.intersection(PLACES):
        answers = {name: scorer.constant_output(own) for name, own in people.groupby(column)}
        if len(answers) > 1 and table[column].isin(answers).any():
            overall = scorer.constant_output(people)
            output = np.array([answers.get(name, overall) for name in table[column].tolist()])
            found[column] = estimate(scorer, predictions._replace(output=output)).overall
    return found


def client_matters(folder: Path, config: Mapping[str, Any], result: Mapping[str, Any]) -> bool:
    """Whether clients are tested with models of their own, which know their mix of labels.

    A shared model cannot tell a client from the input, unless the client is a site.
    """
    stored = [*result.get("files", ()), *(path.name for path in folder.iterdir())]
    if "model.safetensors" not in stored and config["agg"]["name"] == "fedbn":
        return True  # the models were deleted, so assume that FedBN had layers to keep apart
    return config["setting"] == "isolated" or any(name.startswith("clients") for name in stored)
