"""The federated methods. A new one is a subclass here and a file in `conf/agg/`."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import msgspec
import torch
from msgspec import Meta, Struct
from torch import Tensor

from fedad.config import Config
from fedad.config.section import NonNegative, Positive, Share
from fedad.errors import ConfigError
from fedad.models.tensors import Tensors
from fedad.training.messages import Update


@dataclass(frozen=True)
class Round:
    """What the server knows as a round begins. Methods read it and never change it."""

    weights: Tensors
    rates: dict[str, float]  # names the parameters, as opposed to BatchNorm's statistics
    shares: dict[str, float]  # each client's weight in an average over all clients
    memory: Tensors  # what `step` last returned
    kept: dict[str, Tensors]  # what `keep` last returned, by client
    norms: frozenset[str] = frozenset()  # the names of BatchNorm's tensors


class Aggregator(Struct, frozen=True, forbid_unknown_fields=True):
    """A method's settings are its fields. Each hook's default is what FedAvg does.

    Only parameters pass through `terms` and `step`. BatchNorm's statistics are always plainly
    averaged, since momentum would turn variances negative.
    """

    corrects: ClassVar[bool] = False  # whether `correct` needs calling

    def check(self, config: Config) -> None:
        """Refuse settings that break the method's assumptions."""

    def personal(self, kept: Tensors) -> Tensors:
        """The tensors that a client trains and predicts with, in place of the global ones."""
        return {}

    def hints(self, now: Round, client: str) -> Tensors:
        """A tensor per parameter, or none, for the client's `correct`."""
        return {}

    def correct(
        self, grads: list[Tensor], values: list[Tensor], anchors: list[Tensor], hints: list[Tensor]
    ) -> None:
        """At the client, change a step's gradients in place. `anchors` are the round's start."""

    def keep(self, now: Round, update: Update) -> Tensors:
        """What to remember about this client."""
        return {}

    def terms(self, now: Round, update: Update) -> Tensors:
        """What to average over the round's clients."""
        return {name: update.weights[name] for name in now.rates}

    def step(self, now: Round, mean: Tensors, kept: dict[str, Tensors]) -> tuple[Tensors, Tensors]:
        """The next global parameters, and what to remember for the next round."""
        return mean, {}


class FedAvg(Aggregator, frozen=True):
    """McMahan et al. 2017."""


class FedProx(Aggregator, frozen=True):
    """Li et al. 2020: the local loss gains mu / 2 * |w - w_global|^2."""

    mu: NonNegative
    corrects: ClassVar[bool] = True

    def correct(
        self, grads: list[Tensor], values: list[Tensor], anchors: list[Tensor], hints: list[Tensor]
    ) -> None:
        torch._foreach_add_(grads, torch._foreach_sub(values, anchors), alpha=self.mu)


class FedAvgM(Aggregator, frozen=True):
    """Hsu et al. 2019, with the momentum damped by 1 - beta as in Mantegazine et al., Alg. 2."""

    beta: Share
    server_lr: Positive

    def step(self, now: Round, mean: Tensors, kept: dict[str, Tensors]) -> tuple[Tensors, Tensors]:
        weights, velocity = {}, {}
        for name, averaged in mean.items():
            change = averaged - now.weights[name]
            velocity[name] = self.beta * now.memory.get(name, 0.0) + (1 - self.beta) * change
            # Taken from the mean rather than the old weights, so that beta = 0 is exactly FedAvg.
            weights[name] = averaged + (self.server_lr * velocity[name] - change)
        return weights, velocity


class FedAdam(Aggregator, frozen=True):
    """Reddi et al. 2021, Alg. 2: no bias correction, and the second moment starts at tau^2."""

    server_lr: Positive
    beta1: Share
    beta2: Share
    tau: Annotated[float, Meta(gt=0, le=1)]

    def second_moment(self, old: Tensor | float, square: Tensor) -> Tensor:
        return (1 - self.beta2) * square + self.beta2 * old

    def step(self, now: Round, mean: Tensors, kept: dict[str, Tensors]) -> tuple[Tensors, Tensors]:
        weights: Tensors = {}
        memory: Tensors = {}
        for name, averaged in mean.items():
            change = averaged - now.weights[name]
            first = self.beta1 * now.memory.get(f"m.{name}", 0.0) + (1 - self.beta1) * change
            old = now.memory.get(f"v.{name}", self.tau * self.tau)
            second = self.second_moment(old, change.square())
            weights[name] = now.weights[name] + self.server_lr * first / (second.sqrt() + self.tau)
            memory |= {f"m.{name}": first, f"v.{name}": second}
        return weights, memory


class FedYogi(FedAdam, frozen=True):
    """Reddi et al. 2021, Alg. 2: FedAdam with an additive second moment."""

    def second_moment(self, old: Tensor | float, square: Tensor) -> Tensor:
        return (1 - self.beta2) * square * (square - old).sign() + old


class FedNova(Aggregator, frozen=True):
    """Wang et al. 2020: average each client's change per step, then take the mean step count."""

    def check(self, config: Config) -> None:
        _require_sgd(config)

    def terms(self, now: Round, update: Update) -> Tensors:
        steps = max(update.steps, 1)  # fp16 can skip every step
        per_step = {name: (update.weights[name] - now.weights[name]) / steps for name in now.rates}
        return per_step | {"steps": torch.tensor(float(update.steps))}

    def step(self, now: Round, mean: Tensors, kept: dict[str, Tensors]) -> tuple[Tensors, Tensors]:
        return {name: now.weights[name] + mean["steps"] * mean[name] for name in now.rates}, {}


class Scaffold(Aggregator, frozen=True):
    """Karimireddy et al. 2020, Alg. 1 with option II. `kept` holds each c_i, and `memory` c."""

    server_lr: Positive
    corrects: ClassVar[bool] = True

    def check(self, config: Config) -> None:
        _require_sgd(config)
        if config.clip is not None:
            raise ConfigError("agg=scaffold reads gradients off unclipped steps: set clip=null")

    def hints(self, now: Round, client: str) -> Tensors:
        own = now.kept.get(client, {})
        zero = torch.zeros_like
        return {
            name: now.memory.get(name, zero(now.weights[name])) - own.get(name, 0.0)
            for name in now.rates
        }

    def correct(
        self, grads: list[Tensor], values: list[Tensor], anchors: list[Tensor], hints: list[Tensor]
    ) -> None:
        torch._foreach_add_(grads, hints)

    def keep(self, now: Round, update: Update) -> Tensors:
        if not update.steps:
            return now.kept.get(update.client, {})
        control = {}
        for name, hint in self.hints(now, update.client).items():
            moved = now.weights[name] - update.weights[name]
            # A client without images never steps the image layers: their gradient there is zero.
            control[name] = (moved / (update.steps * now.rates[name]) - hint) * moved.any()
        return control

    def step(self, now: Round, mean: Tensors, kept: dict[str, Tensors]) -> tuple[Tensors, Tensors]:
        weights = {name: now.weights[name].lerp(mean[name], self.server_lr) for name in mean}
        # The paper's running update of c keeps it equal to this mean of all the clients' c_i.
        control = {name: torch.zeros_like(tensor) for name, tensor in mean.items()}
        for client, share in now.shares.items():
            for name, own in kept.get(client, {}).items():
                control[name].add_(own, alpha=share)
        return weights, control


class FedBN(Aggregator, frozen=True):
    """Li et al. 2021: each client keeps its own BatchNorm layers.

    Their average serves only a site that has not trained.
    """

    def personal(self, kept: Tensors) -> Tensors:
        return kept

    def keep(self, now: Round, update: Update) -> Tensors:
        return {name: update.weights[name].clone() for name in now.weights if name in now.norms}


def choose(config: Config) -> Aggregator:
    """The subclass of `Aggregator` whose lower-case name is `agg.name`, with its settings."""
    kinds = Aggregator.__subclasses__()
    for kind in kinds:
        kinds.extend(kind.__subclasses__())
    methods = {kind.__name__.lower(): kind for kind in kinds}
    settings = dict(config.agg)
    name = str(settings.pop("name"))
    if name not in methods:
        raise ConfigError(f"agg.name={name} is none of {', '.join(sorted(methods))}")
    try:
        method = msgspec.convert(settings, methods[name])
    except msgspec.ValidationError as error:
        raise ConfigError(f"agg={name}: {error}".replace("$.", "agg.")) from None
    method.check(config)
    return method


def _require_sgd(config: Config) -> None:
    if config.optimizer != "sgd":
        raise ConfigError(f"agg={config.agg['name']} assumes local SGD: set optimizer=sgd")
