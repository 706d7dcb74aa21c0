"""The tasks: for each, the head's width, the loss per sample, and statistics that can be summed."""

from fedad.objectives.base import Objective
from fedad.objectives.classification import Classification

# The objectives that a message or a stored model can name.
AnyObjective = Classification

__all__ = ["AnyObjective", "Classification", "Objective"]
