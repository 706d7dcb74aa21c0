"""The server's half of split learning, and all that a client can ask of it."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fedad.models.split import SplitModel
from fedad.models.tensors import Tensors, prefixed
from fedad.objectives import Objective
from fedad.training.aggregator import Aggregator
from fedad.training.codec import ActivationCodec
from fedad.training.hardware import Hardware
from fedad.training.learner import Learner
from fedad.training.recipe import Recipe
from fedad.training.requests import Evaluate, Train
from fedad.training.sums import Sums


class Reply(NamedTuple):
    gradients: Tensors
    norm: Tensor  # of the server's own gradients; not finite when fp16 overflowed


class Link(Protocol):
    """A client's way to its server half, in this process or across a network.

    A step is `learn`, or `forward` and `backward` when U-shaped, and then `step`.
    """

    def begin(self, client: str | None) -> None:
        """Start a client's turn. None evaluates the global model."""

    def learn(
        self, packet: Tensors, wanted: Sequence[str], targets: Tensor, loss_scale: Tensor
    ) -> tuple[Reply, Tensor]:
        """The gradients of the `wanted` activations, and the loss."""

    def forward(self, packet: Tensors, wanted: Sequence[str]) -> Tensors:
        """The features for the client's head."""

    def backward(self, packet: Tensors, loss_scale: Tensor) -> Reply:
        """From the gradient of the features to those of the `wanted` activations."""

    def step(self, overflow: Tensor | None) -> None:
        """Step, or skip the step together with the client."""

    def end(self, steps: int, share: float, lacking: Sequence[str] = ()) -> None:
        """End a training turn. `share` is the client's weight in the branches that it has."""

    def infer(self, signals: Tensors) -> Tensors:
        """`features` if the head is at the client, else the head's `outputs`."""


class ServerHalf:
    """A `Link` in this process. A backend calls `open` before a site's work, and `close` after."""

    def __init__(
        self,
        model: SplitModel,
        recipe: Recipe,
        objective: Objective,
        hardware: Hardware,
        folder: Path | None = None,
    ) -> None:
        self.model, self.loss = model, recipe.loss or objective.loss
        self.shared = recipe.cut.splitfed == "v2"
        # A shared half is trained as in one place, so the method's hooks don't apply to it.
        aggregator = Aggregator() if self.shared else recipe.aggregator
        self.learner = Learner(
            model.server, model.norms, aggregator, recipe.optimizer, hardware, folder
        )
        self.codec = ActivationCodec(recipe.cut.quantize, hardware.dtype)
        self._inputs: Tensors = {}
        self._outputs: Tensors = {}

    def open(self, request: Train | Evaluate, tensors: Tensors) -> None:
        self.learner.open(request, tensors)
        self.model.network.train(isinstance(request, Train))
        self._trained = False

    def close(self) -> Sums:
        """The summed updates of the clients' halves, or the shared half as it was last left."""
        if self.shared and self._trained:
            return prefixed("shared/", {n: t.clone() for n, t in self.learner.trained().items()})
        return self.learner.close()

    def begin(self, client: str | None) -> None:
        request = self.learner.request
        if self.shared and self._trained and client and isinstance(request, Train):
            self.learner.reseed(request.seeds[client])  # it goes on from the previous client
        else:
            self.learner.begin(client)

    def learn(
        self, packet: Tensors, wanted: Sequence[str], targets: Tensor, loss_scale: Tensor
    ) -> tuple[Reply, Tensor]:
        loss = self.loss(self.model.network.head(self._receive(packet, wanted)), targets).mean()
        loss.backward(loss_scale)
        return self._reply(loss_scale), loss.detach()

    def forward(self, packet: Tensors, wanted: Sequence[str]) -> Tensors:
        self._outputs = self._receive(packet, wanted)
        return self.codec.pack(self._outputs)

    def backward(self, packet: Tensors, loss_scale: Tensor) -> Reply:
        propagate(self._outputs, self.codec.unpack(packet))
        return self._reply(loss_scale)

    def step(self, overflow: Tensor | None) -> None:
        self.learner.step(self._norm, overflow)

    def end(self, steps: int, share: float, lacking: Sequence[str] = ()) -> None:
        self._trained = True
        if not self.shared:
            self.learner.end(steps, share, lacking)

    @torch.no_grad()
    def infer(self, signals: Tensors) -> Tensors:
        signals = self.model.server_forward(signals)
        if self.model.head_at_client:
            return signals
        return {"outputs": self.model.network.head(signals)}

    def _receive(self, packet: Tensors, wanted: Sequence[str]) -> Tensors:
        signals = self.codec.unpack(packet)
        self._inputs = {name: signals[name].requires_grad_() for name in wanted}
        return self.model.server_forward(signals)

    def _reply(self, loss_scale: Tensor) -> Reply:
        packet = self.codec.pack(gradients_of(self._inputs))
        self._inputs, self._outputs = {}, {}
        self._norm = self.learner.gradient_norm(loss_scale)
        return Reply(packet, self._norm)


def gradients_of(signals: Tensors) -> Tensors:
    return {name: signal.grad for name, signal in signals.items() if signal.grad is not None}


def propagate(signals: Tensors, gradients: Tensors) -> None:
    """Go on with a backward pass that the other side began."""
    if names := [name for name in gradients if signals[name].requires_grad]:
        torch.autograd.backward([signals[n] for n in names], [gradients[n] for n in names])
