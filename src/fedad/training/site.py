"""A site: one machine's data, working model and client states, answering the driver's requests.

A hospital's site has one client. A simulation's site has them all.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from fedad.data.dataset import Dataset
from fedad.data.features import Summary, summarize
from fedad.errors import RunError
from fedad.models.split import SplitModel
from fedad.models.tensors import Tensors, prefixed
from fedad.training import branches, requests, sums, table_sums
from fedad.training.aggregator import overrides
from fedad.training.aggregators import Ridge
from fedad.training.batches import BatchLoader
from fedad.training.client import Client, LocalResult
from fedad.training.hardware import Hardware
from fedad.training.inputs import Inputs
from fedad.training.learner import Learner
from fedad.training.recipe import Recipe
from fedad.training.ridge_sums import RidgeSums
from fedad.training.server_half import Link, ServerHalf
from fedad.training.stacked import StackedClients
from fedad.training.sums import Sums


def _nobody() -> np.ndarray:
    return np.empty(0, np.int64)


@dataclass(frozen=True)
class ClientRows:
    """A client's positions in the site's data set, by role."""

    train: np.ndarray = field(default_factory=_nobody)
    val: np.ndarray = field(default_factory=_nobody)
    test: np.ndarray = field(default_factory=_nobody)


class Site:
    """`folder` is where its clients' states are stored, and `cache_dir` its frozen features."""

    def __init__(
        self,
        dataset: Dataset,
        clients: Mapping[str, ClientRows],
        recipe: Recipe,
        hardware: Hardware,
        folder: Path | None = None,
        cache_dir: str | None = None,
    ) -> None:
        self.dataset, self.clients, self.recipe, self.hardware = dataset, clients, recipe, hardware
        self.folder, self.cache_dir = folder, cache_dir
        self.trainers = {name: rows.train for name, rows in clients.items() if len(rows.train)}
        self.training_rows = np.concatenate([rows.train for rows in clients.values()])
        self._predictions: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    def answer(self, request: requests.AnyRequest, tensors: Tensors) -> Sums:
        """The sum of the answers of this site's clients."""
        match request:
            case requests.Describe():
                return self._describe(request)
            case requests.DescribeSpread():
                return table_sums.spread(self.summaries, self._vocabulary, request.means)
            case requests.DescribeFeatures():
                return self.inputs.feature_sums(self.training_rows)
            case requests.SetConstants():
                self.model.network.load_state_dict(tensors, strict=False)
                return {}
            case requests.Train():
                device = self.hardware.device
                with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
                    return self._train(request, tensors)
            case requests.CountPeople() | requests.SumSketches() | requests.SumProducts():
                return self._ridge_sums().answer(request, tensors)
            case requests.Evaluate():
                return self._evaluate(request, tensors)
        raise RunError(f"Only a private run asks for {type(request).__name__}.")

    def _ridge_sums(self) -> RidgeSums:
        settings, rows = self.recipe.aggregator, self.dataset.manifest.rows
        assert isinstance(settings, Ridge)
        subjects, network = rows["subject"].to_numpy(), self.model.network
        sites = rows["site"].to_numpy() if settings.within_site else None
        return RidgeSums(self.inputs, network, self.objective, subjects, self.training_rows, sites)

    @cached_property
    def summaries(self) -> list[Summary]:
        """The table's summary for each client that trains and has one."""
        table = self.dataset.manifest.features
        training = (r.train[self._at_table_holders[r.train]] for r in self.clients.values())
        return [summarize(table.iloc[rows]) for rows in training if len(rows)]

    @cached_property
    def _at_table_holders(self) -> np.ndarray:
        return branches.at_table_holders(self.dataset, self.recipe.model, self.training_rows)

    @cached_property
    def _has_input(self) -> dict[str, np.ndarray]:
        return branches.has_input(self.dataset, self.recipe.model, list(self.trainers.values()))

    def vocabulary(self) -> table_sums.Vocabulary:
        none: table_sums.Vocabulary = dict.fromkeys(self.dataset.manifest.features.columns, ())
        return table_sums.merge([none, *map(table_sums.vocabulary_of, self.summaries)])

    def build(self, request: requests.Build, model: SplitModel, link: Link) -> None:
        """Get ready to train `model`. Without a cut, `link` is never called."""
        recipe, hardware = self.recipe, self.hardware
        self.model, self.link, self.objective = model, link, request.objective
        self.inputs = Inputs(
            self.dataset,
            request,
            model,
            recipe,
            hardware,
            self.cache_dir,
            isinstance(link, ServerHalf),
        )
        self.learner = Learner(
            model.client, model.norms, recipe.aggregator, recipe.optimizer, hardware, self.folder
        )
        loader = BatchLoader(self.inputs.arrays, hardware.device)
        self.client = Client(model, self.learner, link, loader, recipe, self.objective, hardware)
        training = self.trainers
        self._positions = {name: position for position, name in enumerate(training)}
        self._scans = np.array([len(rows) for rows in training.values()], int)
        self._lacking = [
            tuple(branch for branch, has in self._has_input.items() if not has[position])
            for position in range(len(training))
        ]
        self.stacks = StackedClients(self.client, list(training.values()), self._lacking, recipe)

    def prediction_table(self, role: requests.Role) -> pd.DataFrame:
        """The latest evaluation of a role, as `predictions.csv` holds it. It is never sent."""
        rows, predictions = self._predictions[role]
        scans = self.dataset.cohort.rows.iloc[rows]
        table = scans.filter(["subject", "label", "time"]).assign(
            **self.objective.columns(predictions)
        )
        return table.join(scans[["image", "site", "client"]]).sort_index()

    def _describe(self, request: requests.Describe) -> Sums:
        targets = request.objective.targets(self.dataset.manifest)[self.training_rows]
        found = sums.from_numbers({"scans": len(targets)})
        found |= prefixed("targets/", sums.from_numbers(request.objective.describe(targets)))
        for branch, has in self._has_input.items():
            found |= sums.from_numbers({f"held/{branch}": [has.sum(), (~has).sum()]})
        if "table" in self._has_input:
            without = ~self._at_table_holders[self.training_rows]
            found |= sums.from_numbers({"scans_without_table": without.sum()})
        self._vocabulary = request.vocabulary
        if request.vocabulary:
            table = table_sums.counts_and_totals(self.summaries, request.vocabulary)
            found |= prefixed("table/", table)
        return found

    def _train(self, request: requests.Train, tensors: Tensors) -> Sums:
        self.learner.open(request, tensors)
        self.model.network.train()
        names = np.array([name for name in request.seeds if name in self._positions], object)
        positions = np.array([self._positions[name] for name in names], int)
        seeds, scans = np.array([request.seeds[name] for name in names]), self._scans[positions]
        equal = np.full(len(self._scans), 1 / request.clients)
        every_share = self._scans / request.scans if request.scans else equal
        shares = every_share[positions]
        losses, drops = np.zeros(len(names)), np.ones(len(names))
        traffic = Counter(bytes_cut_up=0, bytes_cut_down=0)
        traffic["bytes_model"] = len(names) * self.learner.bytes_received(self.model.server)

        for group in self.stacks.groups(positions):
            if len(group) > 1:
                own = names[group], positions[group], seeds[group], shares[group]
                losses[group], sent = self.stacks.train(*own)
            else:
                result, sent = self._train_alone(names[group[0]], request, shares[group[0]])
                losses[group], drops[group] = result.loss, request.loss_scale / result.loss_scale
                traffic.update(bytes_cut_up=result.bytes_up, bytes_cut_down=result.bytes_down)
            traffic["bytes_model"] += len(group) * sent
            if len(failed := np.flatnonzero(~np.isfinite(losses))):
                name, loss = names[failed[0]], losses[failed[0]]
                raise diverged(f"the loss of {name} in round {request.round} is {loss}")

        counts = {
            "clients": len(names),
            "share": shares.sum(),
            "scans": scans.sum(),
            "loss": losses @ scans,
            "loss_scale_drop": drops.sum(),
        }
        for branch in request.partial_branches:
            has = self._has_input[branch]
            counts[f"{branch}/share"] = shares @ has[positions]
            counts[f"{branch}/whole"] = every_share @ has
        return self.learner.close() | sums.from_numbers(counts | traffic)

    def _train_alone(
        self, name: str, request: requests.Train, share: float
    ) -> tuple[LocalResult, int]:
        """One client's turn, and the bytes of its update."""
        self._begin(name)
        result = self.client.train(
            self.clients[name].train, request.seeds[name], request.loss_scale
        )
        lacking = self._lacking[self._positions[name]]
        if self.model.is_split:
            self.link.end(result.steps, float(share), lacking)
        return result, self.learner.end(result.steps, float(share), lacking)

    def _evaluate(self, request: requests.Evaluate, tensors: Tensors) -> Sums:
        rows, predictions = self._predict(request, tensors)
        if not np.isfinite(predictions).all():
            raise diverged(f"the predictions after round {request.round} are not finite")
        return sums.from_numbers(self.objective.statistics(predictions, self.inputs.targets[rows]))

    def _predict(
        self, request: requests.Evaluate, tensors: Tensors
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rows of a role, client by client, and their predictions."""
        self.objective = request.objective or self.objective
        self.learner.open(request, tensors)
        self.model.network.eval()
        groups: dict[str | None, np.ndarray] = {
            name: getattr(rows, request.role) for name, rows in self.clients.items()
        }
        rows = np.concatenate(list(groups.values()))
        if not overrides(self.recipe.aggregator, "personal"):
            groups = {None: rows}  # one model serves all, so their rows can share batches
        parts = [self.objective.pool_slices(torch.empty(0, self.objective.width), 0)]
        for name, own in groups.items():
            if len(own):
                self._begin(name)
                parts.append(self.client.predict(own))
        self._predictions[request.role] = rows, np.concatenate(parts)
        return self._predictions[request.role]

    def _begin(self, client: str | None) -> None:
        self.learner.begin(client)
        if self.model.is_split:
            self.link.begin(client)


class Diverged(RunError):
    """Its message names no person, so a deployed site may send it to the server."""


def diverged(how: str) -> Diverged:
    return Diverged(f"Training diverged: {how}. Try a lower lr, or precision=fp32.")
