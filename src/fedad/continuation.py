"""Raising `rounds` goes on from a finished run, and ends where an unbroken run would.

A finished run keeps its last checkpoint in `last_round/`, without the weights that its model
already holds. The longer run gets a folder of its own, and the shorter one stays as it is.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

from fedad import provenance
from fedad.config import Config
from fedad.console import say
from fedad.errors import DataError
from fedad.models import model_io, tensors
from fedad.models.tensors import prefixed, under
from fedad.objectives.base import DecisionSettings
from fedad.results.run import Run
from fedad.seeds import digest
from fedad.training import checkpoints
from fedad.training.aggregator import overrides
from fedad.training.recipe import Recipe

_LAST_ROUND = "last_round"


class Continuation:
    """For the run in `folder`. `facts` are those of its `result.json`."""

    def __init__(
        self, config: Config, recipe: Recipe, folder: Path, facts: dict[str, Any], clients: int
    ) -> None:
        self.recipe, self.folder = recipe, folder
        # Other schedules stretch with `rounds`, and sites drop their clients' state after a run.
        at_sites = facts.get("deployed") and overrides(recipe.aggregator, "client_update")
        # A private run has spent its budget on the rounds that it had.
        barred = at_sites or facts.get("audit") or config.privacy.epsilon
        self.possible = config.schedule == "constant" and not barred
        # A threshold and a recalibration are fitted after the rounds, and so change none of them.
        trained = replace(config, rounds=1, **asdict(DecisionSettings()))
        data = {key: value for key, value in facts["data"].items() if key != "covariates"}
        same = provenance.run_identity(trained, digest(data), clients)
        self.key = digest(same, *map(facts.get, ("code", "device", "precision", "deployed")))[:16]

    def begin(self, clients: Sequence[str]) -> None:
        """Take over the checkpoints of the longest run beside this one that is no longer."""
        target = self.folder / "checkpoints"
        if not self.possible or target.exists():
            return
        runs = (
            Run(path.parents[1]) for path in self.folder.parent.glob(f"*/{_LAST_ROUND}/{self.key}")
        )
        whole = [run for run in runs if run.complete and not run.result.get("absent")]
        shorter = [run for run in whole if run.config["rounds"] <= self.recipe.rounds.rounds]
        if not shorter:
            return
        earlier = max(shorter, key=lambda run: run.config["rounds"])
        scratch = self.folder / ".continuing"
        shutil.rmtree(scratch, ignore_errors=True)
        shutil.copytree(earlier.path / _LAST_ROUND / self.key, scratch)
        try:
            for last in list(scratch.glob("[0-9]*/round-*")):
                owner = clients[int(last.parent.name)] if earlier.result.get("loops") else None
                self._refill(last, earlier, owner)
        except DataError as error:
            say(f"Starting from round 1, since {earlier.path} cannot be continued: {error}")
            shutil.rmtree(scratch)
        else:
            say(f"Continuing {earlier.path}.")
            scratch.rename(target)

    def end(self) -> None:
        """Keep what a longer run would need of this finished one's checkpoints."""
        source, patience = self.folder / "checkpoints", self.recipe.rounds.patience
        shutil.rmtree(self.folder / _LAST_ROUND, ignore_errors=True)
        if not self.possible:
            shutil.rmtree(source)
            return
        for model in source.glob("[0-9]*"):
            *older, last = sorted(model.glob("round-*"))
            for path in older:
                path.unlink()
            stored, details = tensors.read(last)
            details["trained"] = list(under("weights/", stored))
            since_best = len(details["history"]) - details["best_round"]
            if patience and since_best >= patience:  # a longer run stops here too
                stored = {}
            elif not since_best:
                stored = prefixed("server/", under("server/", stored))
            tensors.write(last, stored, details)
        (self.folder / _LAST_ROUND).mkdir()
        source.rename(self.folder / _LAST_ROUND / self.key)

    def _refill(self, last: Path, earlier: Run, owner: str | None) -> None:
        """Put the best round's weights back, from the earlier run's model."""
        stored, details = tensors.read(last)
        model = model_io.load(earlier.path, self.recipe.model, owner).network.state_dict()
        best = prefixed("weights/", {name: model[name] for name in details["trained"]})
        number = details["best_round"]
        until_best = details | {"history": details["history"][:number]}
        tensors.write(checkpoints.path_of(last.parent, number), best, until_best)
        tensors.write(last, best | stored, details)
