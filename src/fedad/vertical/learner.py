"""The training of one party's layers, which never leave it."""

from pathlib import Path

from fedad.models.split import Side
from fedad.models.tensors import Tensors, prefixed
from fedad.training.hardware import Hardware
from fedad.training.learner import Learner
from fedad.training.recipe import Recipe
from fedad.training.requests import Evaluate, Train


class PartyLearner(Learner):
    """It starts from the weights that `side` has now, and stores each round's in `folder`."""

    def __init__(self, side: Side, recipe: Recipe, hardware: Hardware, folder: Path | None) -> None:
        super().__init__(side, frozenset(), recipe.aggregator, recipe.optimizer, hardware, folder)
        self.initial = prefixed("weights/", {name: t.clone() for name, t in side.state.items()})

    def open(self, request: Train | Evaluate, tensors: Tensors) -> None:
        super().open(request, self.initial)

    def bytes_received(self, other: Side) -> int:
        return 0

    def end(self, steps: int, share: float, lacking: object = ()) -> int:
        """Keep all that was trained, BatchNorm's statistics included, and send nothing."""
        self.states.put([self.client], {name: t[None] for name, t in self.trained().items()})
        return 0
