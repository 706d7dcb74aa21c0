"""The tasks: for each, the head's width, the loss per sample, and statistics that can be summed."""

from collections.abc import Sequence

from fedad.config.data import Task
from fedad.objectives.base import Objective
from fedad.objectives.classification import Classification
from fedad.objectives.regression import Regression
from fedad.objectives.survival import Survival

# The objectives that a message or a stored model can name.
AnyObjective = Classification | Regression | Survival


def objective_for(task: Task, classes: Sequence[str], horizon: float | None) -> AnyObjective:
    """A task's objective, not yet fitted to the training sums."""
    if task == "classification":
        return Classification(tuple(classes))
    return Regression() if task == "regression" else Survival(horizon)


__all__ = ["AnyObjective", "Classification", "Objective", "Regression", "Survival", "objective_for"]
