"""The words in which a summary and a report state a run's differential privacy."""

from collections.abc import Mapping
from typing import Any

PUBLIC = (
    "Public, and so not covered: the settings, the starting weights, the sites' and classes' "
    "names, and which table columns hold numbers or text."
)
ADDING_UP = "Folds, seeds and other runs on the same people add their epsilons and deltas up."
SIMULATED = (
    "In a simulation, the model and history.csv are covered. The exact test scores, cohort.csv, "
    "the predictions and the rest of result.json are not."
)
DEPLOYED = "The test scores are noisy, and have no intervals."


def guarantee(privacy: Mapping[str, Any]) -> str:
    return (
        f"Differential privacy for each person, with all their scans: epsilon "
        f"{privacy['epsilon']:.3g} and delta {privacy['delta']:g} for all that leaves a site."
    )


def statement(result: Mapping[str, Any]) -> list[str]:
    """A run's guarantee and its limits. Empty for a run that is not private."""
    if not (privacy := result.get("privacy")):
        return []
    return [
        guarantee(privacy),
        PUBLIC,
        DEPLOYED if result.get("deployed") else SIMULATED,
        ADDING_UP,
    ]
