"""The round loop. It does not know where its clients run."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from fedad.config import Config
from fedad.errors import RunError
from fedad.models.split import SplitModel
from fedad.models.tensors import Tensors, size_in_bytes
from fedad.seeds import derive_seed, generator
from fedad.training import statistics
from fedad.training.aggregators import Aggregator, Round
from fedad.training.averaging import aggregate
from fedad.training.messages import Task, Update
from fedad.training.rates import learning_rates

_FIRST_LOSS_SCALE = 2.0**10


class Federation(Protocol):
    """A way to reach the clients."""

    sizes: dict[str, int]  # training scans by client, in a fixed order

    def train(self, tasks: Iterable[Task]) -> Iterator[Update]:
        """An update of both sides per task, in the tasks' order. An absent client has none."""

    def validate(self, weights: Tensors, personal: dict[str, Tensors]) -> dict[str, float | None]:
        """`loss` and the metrics, over all the clients' validation scans together."""


@dataclass(frozen=True)
class State:
    """Everything that crosses from one round to the next. Its tensors are never changed."""

    weights: Tensors
    loss_scale: float
    memory: Tensors = field(default_factory=dict)
    kept: dict[str, Tensors] = field(default_factory=dict)
    history: tuple[dict[str, Any], ...] = ()

    @property
    def round(self) -> int:
        return len(self.history)

    @property
    def best_round(self) -> int:
        return min(self.history, key=lambda row: row["val_loss"])["round"] if self.history else 0


@dataclass(frozen=True)
class Loop:
    config: Config
    method: Aggregator
    model: SplitModel  # gives the tensors' names and first values
    federation: Federation

    def start(self) -> State:
        weights = {name: tensor.clone() for name, tensor in self.model.state.items()}
        return State(weights, _FIRST_LOSS_SCALE)

    def finished(self, state: State) -> bool:
        patience = self.config.patience or math.inf
        return state.round >= self.config.rounds or state.round - state.best_round >= patience

    def personal(self, kept: dict[str, Tensors]) -> dict[str, Tensors]:
        """The tensors that each client uses in place of the global ones, if it has any."""
        return {client: own for client in kept if (own := self.method.personal(kept[client]))}

    def advance(self, state: State, between_clients: Callable[[], None] = lambda: None) -> State:
        """Run one round. `between_clients` can stop it by raising."""
        started, number = time.perf_counter(), state.round + 1
        rates = learning_rates(self.config, self.model.parameters, number)
        # SplitFed v2 aggregates the client's side only. The one server half is as last left.
        shared = self.model.server.state if self.config.splitfed == "v2" else {}
        now = Round(
            weights={name: t for name, t in state.weights.items() if name not in shared},
            rates={name: rate for name, rate in rates.items() if name not in shared},
            shares=self._shares(),
            memory=state.memory,
            kept=state.kept,
            norms=self.model.norms,
        )
        clients, personal = list(self.federation.sizes), self.personal(state.kept)
        chosen = [(i, clients[i]) for i in participants(self.config, len(clients), number)]
        tasks = (
            Task(
                round=number,
                client=client,
                seed=derive_seed(self.config.seed, number, position),
                weights=state.weights | personal.get(client, {}),
                hints=self.method.hints(now, client),
                rates=rates,
                loss_scale=state.loss_scale,
            )
            for position, client in chosen
        )
        tally = _Tally(number, self.model, self.federation.sizes)
        updates = (
            _refreshed(update, state.weights | personal.get(update.client, {}))
            for update in self.federation.train(map(tally.send, tasks))
        )
        weights, memory, kept = aggregate(self.method, now, tally.watch(updates, between_clients))
        weights |= {name: tally.latest[name].clone() for name in shared}

        scores = self.federation.validate(weights, self.personal(kept))
        _require_finite(scores["loss"], f"the validation loss of round {number}")
        row = {
            "round": number,
            "train_loss": tally.summed_loss / tally.scans,
            "val_loss": scores["loss"],
            "seconds": time.perf_counter() - started,
            **{f"val_{metric}": value for metric, value in scores.items()},
            "bytes_sent": sum(tally.traffic.values()),
            **tally.traffic,
            "absent": ";".join(client for _, client in chosen if client not in tally.present),
        }
        return State(weights, tally.loss_scale, memory, kept, (*state.history, row))

    def _shares(self) -> dict[str, float]:
        sizes = self.federation.sizes
        if self.config.weighting == "uniform":
            sizes = dict.fromkeys(sizes, 1)
        total = sum(sizes.values())
        return {client: size / total for client, size in sizes.items()}


def participants(config: Config, clients: int, number: int) -> list[int]:
    """The positions of a round's clients. Under SplitFed v2 their order is random too."""
    count = max(1, math.floor(config.fraction * clients + 0.5))
    order = generator(config.seed, number, "clients").permutation(clients)[:count].tolist()
    return order if config.splitfed == "v2" else sorted(order)


class _Tally:
    """Adds up a round's losses and bytes as its messages stream past."""

    def __init__(self, number: int, model: SplitModel, sizes: dict[str, int]) -> None:
        self.number, self.model, self.sizes = number, model, sizes
        self.client_bytes = size_in_bytes(model.client.state)
        self.traffic = {"bytes_cut_up": 0, "bytes_cut_down": 0, "bytes_model": 0}
        self.summed_loss, self.scans, self.loss_scale = 0.0, 0, math.inf
        self.present: set[str] = set()
        self.latest: Tensors = {}

    def send(self, task: Task) -> Task:
        hints = {name: t for name, t in task.hints.items() if name in self.model.client.state}
        self.traffic["bytes_model"] += self.client_bytes + size_in_bytes(hints)
        return task

    def watch(self, updates: Iterable[Update], each: Callable[[], None]) -> Iterator[Update]:
        for update in updates:
            each()
            _require_finite(update.loss, f"the loss of {update.client} in round {self.number}")
            self.summed_loss += update.loss * self.sizes[update.client]
            self.scans += self.sizes[update.client]
            self.loss_scale = min(self.loss_scale, update.loss_scale)
            self.traffic["bytes_cut_up"] += update.bytes_up
            self.traffic["bytes_cut_down"] += update.bytes_down
            self.traffic["bytes_model"] += self.client_bytes
            self.present.add(update.client)
            self.latest = update.weights
            yield update


def _refreshed(update: Update, start: Tensors) -> Update:
    return replace(update, weights=update.weights | statistics.of_this_round(update.weights, start))


def _require_finite(loss: float | None, what: str) -> None:
    if loss is None or not math.isfinite(loss):
        raise RunError(f"Training diverged: {what} is {loss}. Try a lower lr, or precision=fp32.")
