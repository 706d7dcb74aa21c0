"""The server's part of a run: setting up, and one round after another. It sees only sums."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import numpy as np
import torch

from fedad.data.features import TableEncoder
from fedad.errors import ConfigError, DataError
from fedad.models.network import Network
from fedad.models.split import SplitModel
from fedad.models.tensors import Tensors, prefixed, under
from fedad.objectives import AnyObjective
from fedad.objectives.base import DecisionSettings
from fedad.seeds import derive_seed, generator, random_bits
from fedad.training import branches, requests, ridge, table_sums
from fedad.training.aggregator import Aggregator, ServerContext
from fedad.training.hardware import Hardware
from fedad.training.head_start import HeadStart
from fedad.training.inputs import standardization
from fedad.training.optimizer import lr_factor
from fedad.training.recipe import Recipe
from fedad.training.requests import Backend, Role
from fedad.training.settings import RoundSettings
from fedad.training.sums import Sums, to_arrays

_FIRST_LOSS_SCALE = 2.0**10
_TRAFFIC = ("bytes_cut_up", "bytes_cut_down", "bytes_model")


@dataclass(frozen=True)
class State:
    """All that the server carries from one round to the next."""

    weights: Tensors
    loss_scale: float = _FIRST_LOSS_SCALE
    server_state: Tensors = field(default_factory=dict)
    history: tuple[dict[str, Any], ...] = ()
    best_round: int = 0

    @property
    def round(self) -> int:
        return len(self.history)


class Driver:
    """Trains one model with the sites behind `backend`. Making one sets them up."""

    def __init__(
        self, recipe: Recipe, objective: AnyObjective, backend: Backend, hardware: Hardware
    ) -> None:
        self.recipe, self.settings, self.backend = recipe, recipe.rounds, backend
        self.checkpointed: tuple[int, ...] = ()  # the rounds that a stopped run could go back to
        backbone = recipe.model.backbone
        vocabulary = backend.vocabulary() if backbone.reads_table else {}
        described = self._describe(objective, vocabulary)
        self.objective = self._fit_objective(objective, described)
        self.encoder: TableEncoder | None = None
        if start := HeadStart.of(recipe):
            start.check(objective, vocabulary)
            self.objective, self.encoder = start.objective, start.encoder
        elif backbone.reads_table:
            self.encoder = self._fit_encoder(vocabulary, described)
        if self.encoder and described.get("scans_without_table"):
            self.encoder = msgspec.structs.replace(self.encoder, optional=True)

        table_width = self.encoder.width if self.encoder else 0
        network = Network(recipe.model, self.objective.width, table_width)
        network.run_on(hardware.device, hardware.dtype)
        self.model = self._place(network)
        # SplitFed v2 has one server half, which is passed on rather than averaged.
        v2 = recipe.cut.splitfed == "v2"
        self.averaged = tuple((self.model.client if v2 else self.model).parameters)
        self._find_branches(under("held/", described))
        if recipe.is_closed_form:
            ridge.check_size(network)
        backend.build(requests.Build(self.objective, self.encoder), self.model)
        constants: Tensors = {}
        if start:
            network.load_state_dict(start.layers, strict=False)
            constants = {name: start.layers[name] for name in ("head.center", "head.scale")}
        elif backbone.networks and backbone.standardize:
            constants = self._standardization()
        if constants:
            network.load_state_dict(constants, strict=False)
            backend.total(requests.SetConstants(), constants)

    def _place(self, network: Network) -> SplitModel:
        return SplitModel(network, self.recipe.cut.split, self.recipe.cut.u_shaped)

    def _describe(self, objective: AnyObjective, vocabulary: table_sums.Vocabulary) -> Sums:
        described = self.backend.total(requests.Describe(objective, vocabulary), {})
        self.scans = round(described["scans"].item())
        return described

    def _fit_objective(self, objective: AnyObjective, described: Sums) -> AnyObjective:
        return objective.fit(to_arrays(under("targets/", described)))

    def _fit_encoder(self, vocabulary: table_sums.Vocabulary, described: Sums) -> TableEncoder:
        return table_sums.fit_encoder(
            vocabulary,
            under("table/", described),
            lambda means: self.backend.total(requests.DescribeSpread(means), {}),
            self.recipe.model.backbone.table.clip,
        )

    def _standardization(self) -> Tensors:
        return standardization(self.backend.total(requests.DescribeFeatures(), {}))

    def _fit_ridge(self) -> ridge.Fit:
        fit = ridge.fit(self.model.network, self.objective, self.recipe, self.backend)
        shrunk = [
            {name: factor * tensor for name, tensor in fit.weights.items()}
            for factor in self.objective.ridge_shrinkages
        ]
        losses = [self.evaluate("val", weights, 1)["loss"] or 0 for weights in shrunk]
        return replace(fit, weights=shrunk[np.argmin(losses)]) if shrunk else fit

    def _find_branches(self, held: Sums) -> None:
        """`held` counts, for each branch, the clients with its input and those without."""
        self.partial_branches = tuple(
            sorted(branch for branch, (_, without) in held.items() if without)
        )
        model, v2 = self.model, self.recipe.cut.splitfed == "v2"
        branch_of = model.client.branches | ({} if v2 else model.server.branches)
        self.groups = branches.groups(branch_of, self.partial_branches)
        for name, tensor in model.state.items():
            counts = held.get(model.network.branch_of(name))
            if counts is not None and not counts[0] and name.startswith("head."):
                tensor.zero_()  # nobody trains it, so it must add nothing for whoever has the input

    def start(self) -> State:
        """The state before round 1. Call it before any round changes the working model."""
        return State({name: tensor.clone() for name, tensor in self.model.state.items()})

    def finished(self, state: State) -> bool:
        patience = self.settings.patience or math.inf
        rounds = 1 if self.recipe.is_closed_form else self.settings.rounds
        return state.round >= rounds or state.round - state.best_round >= patience

    def advance(self, state: State) -> State:
        """Run one round: the clients train, the server combines their sum, and all validate."""
        started, number = time.perf_counter(), state.round + 1
        state, found = self._solve(state) if self.recipe.is_closed_form else self._train(state)
        scores = self._validate(state, number)
        row = {
            "round": number,
            "train_loss": found["train_loss"],
            "val_loss": scores["loss"],
            "seconds": time.perf_counter() - started,
            **{f"val_{measure}": value for measure, value in scores.items()},
            "bytes_sent": sum(found[name] for name in _TRAFFIC),
            **found,
        }
        history = (*state.history, row)
        return replace(state, history=history, best_round=self._best_round(history))

    def _validate(self, state: State, number: int) -> dict[str, float | None]:
        return self.evaluate("val", state.weights, number)

    def _train(self, state: State) -> tuple[State, dict[str, Any]]:
        """The state after a round of local steps, and what its row of the history says of them."""
        request = self._train_request(state)
        aggregator = self.recipe.aggregator
        parameters = {name: state.weights[name] for name in self.averaged}
        context = ServerContext(parameters, state.server_state, round=request.round)
        sent = prefixed("weights/", state.weights)
        sent |= prefixed("broadcast/", aggregator.broadcast(context))
        total = self.backend.total(request, sent)
        absent = [client for client in request.seeds if client in self.backend.lost]

        weights, server_state = (
            combine_branches(aggregator, context, total, state.weights, self.groups)
            if self.partial_branches
            else combine(aggregator, context, total, state.weights)
        )
        # A harmonic mean, which the client that overflowed most dominates.
        loss_scale = state.loss_scale * (total["clients"] / total["loss_scale_drop"]).item()
        return replace(state, weights=weights, loss_scale=loss_scale, server_state=server_state), {
            "train_loss": (total["loss"] / total["scans"]).item() if "loss" in total else None,
            **{name: round(total[name].item()) for name in _TRAFFIC},
            "absent": ";".join(absent),
        }

    def _solve(self, state: State) -> tuple[State, dict[str, Any]]:
        """`_train` for `agg=ridge`, which takes no steps and so has no training loss."""
        backend, fit = self.backend, self._fit_ridge()
        return replace(state, weights=fit.weights), {
            "train_loss": None,
            **dict.fromkeys(_TRAFFIC, 0),
            "bytes_model": fit.traffic * len(backend.clients),
            "absent": ";".join(client for client in backend.clients if client in backend.lost),
            **{f"penalty_{block}": value for block, value in fit.penalties.items()},
        }

    def evaluate(self, role: Role, weights: Tensors, number: int) -> dict[str, float | None]:
        """The scores of round `number`'s model on all the sites' scans of a role together."""
        statistics = self._statistics(role, weights, number)
        scores = self.objective.scores(statistics)
        if role == "val" and number == 1:  # fails now, rather than after the last round
            self.objective.fit_decision(statistics, self.recipe.decision)
        if role == "val" and scores[self.settings.select] is None:
            raise DataError(
                f"select={self.settings.select} is undefined on these validation people, whose "
                "labels vary too little. Use select=loss."
            )
        return scores

    def fit_decision(self, best: State) -> None:
        """Fit the threshold and recalibration, if any. Sites get them with the next `evaluate`."""
        if self.recipe.decision != DecisionSettings():
            validation = self._statistics("val", best.weights, best.round)
            self.objective = self.objective.fit_decision(validation, self.recipe.decision)

    def _statistics(self, role: Role, weights: Tensors, number: int) -> dict[str, np.ndarray]:
        request = requests.Evaluate(role, number, self.objective)
        return to_arrays(self.backend.total(request, prefixed("weights/", weights)))

    def _train_request(self, state: State) -> requests.Train:
        settings, clients, number = self.settings, self.backend.clients, state.round + 1
        drawn = participants(settings, len(clients), number)
        # Under SplitFed v2 the order matters, so it is random too.
        order = drawn if self.recipe.cut.splitfed == "v2" else sorted(drawn)
        seeds = client_seeds(settings.seed, number, len(clients))
        return requests.Train(
            round=number,
            seeds={clients[i]: seeds[i] for i in order},
            lr_factor=lr_factor(settings.schedule, number, settings.rounds),
            scans=self.scans if settings.weighting == "size" else None,
            clients=len(clients),
            loss_scale=state.loss_scale,
            keep=(state.round, state.best_round, *self.checkpointed),
            partial_branches=self.partial_branches,
        )

    def _best_round(self, history: Sequence[dict[str, Any]]) -> int:
        """By the measure that `select` names. The loss settles ties, and then the earlier round."""
        column = f"val_{self.settings.select}"
        sign = -1 if self.objective.higher_is_better[self.settings.select] else 1
        ranked = ((sign * row[column], row["val_loss"], row["round"]) for row in history)
        return min(ranked)[-1] if history else 0


def combine_branches(
    aggregator: Aggregator,
    context: ServerContext,
    total: Sums,
    before: Tensors,
    groups: Mapping[str, Sequence[str]],
) -> tuple[Tensors, Tensors]:
    """`combine` for each group of tensors. One that nobody trained in this round stays as it is."""
    weights, server_state = before | under("shared/", total), dict(context.state)
    for branch, names in groups.items():
        own = under(branches.prefix(branch), total)
        if own["share"]:
            parameters = {name: before[name] for name in names if name in context.weights}
            new, state = combine(aggregator, replace(context, weights=parameters), own, before)
            weights, server_state = weights | new, server_state | state
    return weights, server_state


def combine(
    aggregator: Aggregator, context: ServerContext, total: Sums, before: Tensors
) -> tuple[Tensors, Tensors]:
    """The next weights and server state, from the sum of a round's updates."""
    share = total["share"].item()
    mean, buffers = under("update/", total), under("buffers/", total)
    if averaged := [*mean.values(), *buffers.values()]:
        torch._foreach_div_(averaged, share)
    # Of a branch, the `whole` federation is the clients that have its input.
    context = replace(context, participation=share / float(total.get("whole", 1)))
    parameters, server_state = aggregator.server_update(mean, context)
    if odd := _shapes(parameters) ^ _shapes(context.weights):
        raise ConfigError(
            f"{type(aggregator).__name__}.server_update must return exactly the parameters in "
            f"context.weights, in their shapes, and {min(odd)[0]} differs"
        )
    for name, values in buffers.items():
        if not before[name].is_floating_point():
            buffers[name] = values.round().to(before[name].dtype)
    return parameters | buffers | under("shared/", total), server_state


def _shapes(tensors: Tensors) -> set[tuple[str, torch.Size]]:
    return {(name, tensor.shape) for name, tensor in tensors.items()}


def participants(settings: RoundSettings, clients: int, number: int) -> list[int]:
    """The positions of the clients that train in round `number`, in random order."""
    count = max(1, math.floor(settings.fraction * clients + 0.5))
    return generator(settings.seed, number, "clients").permutation(clients)[:count].tolist()


def client_seeds(seed: int, number: int, clients: int) -> list[int]:
    """Each client's seed in round `number`."""
    return random_bits(derive_seed(seed, number), np.arange(clients)).tolist()
