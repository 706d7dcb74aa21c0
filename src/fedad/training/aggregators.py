"""The federated methods that fedad ships. Each has a file in `conf/agg/`."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import torch
from msgspec import Meta
from torch import Tensor

from fedad.config.section import NonNegative, Positive, Share
from fedad.errors import ConfigError
from fedad.models.tensors import Tensors, prefixed
from fedad.training.aggregator import Aggregator, ClientContext, ServerContext
from fedad.training.settings import OptimizerSettings


@dataclass(frozen=True)
class FedAvg(Aggregator):
    """McMahan et al. 2017."""


@dataclass(frozen=True)
class FedProx(Aggregator):
    """Li et al. 2020: the local loss gains mu / 2 * |w - w_global|^2."""

    mu: NonNegative
    stackable: ClassVar[bool] = True

    def correct(self, grads: Tensors, weights: Tensors, reference: Tensors) -> None:
        drift = torch._foreach_sub([weights[n] for n in grads], [reference[n] for n in grads])
        torch._foreach_add_(list(grads.values()), drift, alpha=self.mu)


@dataclass(frozen=True)
class FedAvgM(Aggregator):
    """Hsu et al. 2019, with the momentum damped by 1 - beta as in Mantegazine et al., Alg. 2."""

    beta: Share
    server_lr: Positive

    def server_update(self, mean: Tensors, context: ServerContext) -> tuple[Tensors, Tensors]:
        weights, velocity = {}, {}
        for name, old in context.weights.items():
            change = mean[name] - old
            velocity[name] = self.beta * context.state.get(name, 0.0) + (1 - self.beta) * change
            # Taken from the mean rather than the old weights, so that beta = 0 is exactly FedAvg.
            weights[name] = mean[name] + (self.server_lr * velocity[name] - change)
        return weights, velocity


@dataclass(frozen=True)
class FedAdam(Aggregator):
    """Reddi et al. 2021, Alg. 2: no bias correction, and the second moment starts at tau^2."""

    server_lr: Positive
    beta1: Share
    beta2: Share
    tau: Annotated[float, Meta(gt=0, le=1)]

    def second_moment(self, old: Tensor | float, square: Tensor) -> Tensor:
        return (1 - self.beta2) * square + self.beta2 * old

    def server_update(self, mean: Tensors, context: ServerContext) -> tuple[Tensors, Tensors]:
        weights: Tensors = {}
        moments: Tensors = {}
        for name, old in context.weights.items():
            change = mean[name] - old
            first = self.beta1 * context.state.get(f"m.{name}", 0.0) + (1 - self.beta1) * change
            previous = context.state.get(f"v.{name}", self.tau * self.tau)
            second = self.second_moment(previous, change.square())
            weights[name] = old + self.server_lr * first / (second.sqrt() + self.tau)
            moments |= {f"m.{name}": first, f"v.{name}": second}
        return weights, moments


@dataclass(frozen=True)
class FedYogi(FedAdam):
    """Reddi et al. 2021, Alg. 2: FedAdam with an additive second moment."""

    def second_moment(self, old: Tensor | float, square: Tensor) -> Tensor:
        return (1 - self.beta2) * square * (square - old).sign() + old


@dataclass(frozen=True)
class FedNova(Aggregator):
    """Wang et al. 2020: average each client's change per step, then take the mean step count."""

    stackable: ClassVar[bool] = True

    def check(self, settings: OptimizerSettings) -> None:
        _require_plain_sgd("fednova", settings)

    def client_update(self, weights: Tensors, context: ClientContext) -> tuple[Tensors, Tensors]:
        steps = max(context.steps, 1)  # fp16 can skip every step
        per_step = {name: (weights[name] - context.start[name]) / steps for name in context.rates}
        return per_step | {"steps": torch.tensor(float(context.steps))}, {}

    def server_update(self, mean: Tensors, context: ServerContext) -> tuple[Tensors, Tensors]:
        return {name: old + mean["steps"] * mean[name] for name, old in context.weights.items()}, {}


@dataclass(frozen=True)
class Scaffold(Aggregator):
    """Karimireddy et al. 2020, Alg. 1 with option II.

    The states are the control variates: c at the server, and c_i at each client.
    """

    server_lr: Positive
    stackable: ClassVar[bool] = True

    def check(self, settings: OptimizerSettings) -> None:
        _require_plain_sgd("scaffold", settings)
        if settings.clip is not None:
            raise ConfigError("agg=scaffold reads gradients off unclipped steps: set clip=null")

    def broadcast(self, context: ServerContext) -> Tensors:
        return {name: torch.zeros_like(w) for name, w in context.weights.items()} | context.state

    def reference(self, context: ClientContext) -> Tensors:
        """c - c_i."""
        return {n: context.broadcast[n] - context.state.get(n, 0.0) for n in context.rates}

    def correct(self, grads: Tensors, weights: Tensors, reference: Tensors) -> None:
        torch._foreach_add_(list(grads.values()), [reference[name] for name in grads])

    def client_update(self, weights: Tensors, context: ClientContext) -> tuple[Tensors, Tensors]:
        control, change = {}, {}
        for name, correction in self.reference(context).items():
            moved = context.start[name] - weights[name]
            old = context.state.get(name, torch.zeros_like(moved))
            control[name] = old  # if fp16 skipped every step
            if context.steps:
                control[name] = moved / (context.steps * context.rates[name]) - correction
            change[name] = control[name] - old
        return {name: weights[name] for name in control} | prefixed("control/", change), control

    def server_update(self, mean: Tensors, context: ServerContext) -> tuple[Tensors, Tensors]:
        weights, control = {}, {}
        for name, old in context.weights.items():
            weights[name] = old.lerp(mean[name], self.server_lr)
            change = context.participation * mean[f"control/{name}"]
            control[name] = context.state.get(name, 0.0) + change
        return weights, control


@dataclass(frozen=True)
class FedBN(Aggregator):
    """Li et al. 2021: each client keeps its own BatchNorm layers.

    Their average serves only a site that has not trained.
    """

    stackable: ClassVar[bool] = True

    def personal(self, client_state: Tensors) -> Tensors:
        return client_state

    def client_update(self, weights: Tensors, context: ClientContext) -> tuple[Tensors, Tensors]:
        update, _ = super().client_update(weights, context)
        return update, {name: tensor for name, tensor in weights.items() if name in context.norms}


@dataclass(frozen=True)
class Ridge(Aggregator):
    """Fanì et al. 2024. The driver solves for the head in one round, and calls no hook."""

    penalty: Positive | None
    dimensions: Annotated[int, Meta(ge=1, le=4096)]
    within_site: bool = False


class NoAveraging(Aggregator):
    """For `setting=vertical`: all of a party's weights are its own state."""

    def personal(self, client_state: Tensors) -> Tensors:
        return client_state

    def client_update(self, weights: Tensors, context: ClientContext) -> tuple[Tensors, Tensors]:
        return {}, weights


BY_NAME: dict[str, Any] = {
    kind.__name__.lower(): kind
    for kind in (FedAvg, FedProx, FedAvgM, FedAdam, FedYogi, FedNova, Scaffold, FedBN, Ridge)
}


def _require_plain_sgd(name: str, settings: OptimizerSettings) -> None:
    if settings.optimizer != "sgd":
        raise ConfigError(f"agg={name} assumes local SGD: set optimizer=sgd")
    if settings.momentum:
        raise ConfigError(f"agg={name} assumes SGD without momentum: set momentum=0")
