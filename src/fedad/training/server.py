"""The server's half of split learning. Its public methods are all that a client can ask of it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fedad.config import Config
from fedad.models.split import SplitModel
from fedad.models.tensors import Tensors
from fedad.training.aggregators import Aggregator, FedAvg
from fedad.training.hardware import Hardware
from fedad.training.learner import Learner
from fedad.training.messages import Task
from fedad.training.wire import Wire


class Reply(NamedTuple):
    gradients: Tensors
    norm: Tensor  # of the server's own gradients; not finite when fp16 overflowed


class Link(Protocol):
    """A client's way to its server half, in this process or across a network.

    A step is `learn`, or `forward` and `backward` when U-shaped, and then `apply`.
    """

    def learn(
        self, packet: Tensors, wanted: Sequence[str], labels: Tensor, loss_scale: Tensor
    ) -> tuple[Reply, Tensor]:
        """The gradients of the `wanted` activations, and the loss."""

    def forward(self, packet: Tensors, wanted: Sequence[str]) -> Tensors:
        """The features for the client's head."""

    def backward(self, packet: Tensors, loss_scale: Tensor) -> Reply:
        """From the gradient of the features to those of the `wanted` activations."""

    def apply(self, overflow: Tensor | None) -> None:
        """Step, or skip the step together with the client."""

    def infer(self, signals: Tensors) -> Tensors:
        """`features` if the head is at the client, else `logits`."""


class Server:
    """A `Link` in this process."""

    def __init__(
        self, model: SplitModel, method: Aggregator, config: Config, hardware: Hardware
    ) -> None:
        self.model = model
        self.shared = config.splitfed == "v2"
        # A shared half is trained as in one place, so the method's corrections don't apply to it.
        self.learner = Learner(model.server, FedAvg() if self.shared else method, config, hardware)
        self.wire = Wire(config.quantize, hardware.dtype)
        self._round: int | None = None
        self._inputs: Tensors = {}
        self._outputs: Tensors = {}

    def begin(self, task: Task) -> None:
        """A shared half goes on from where the round's previous client left it."""
        if self.shared and task.round == self._round:
            self.learner.reseed(task)
        else:
            self.learner.begin(task)
        self._round = task.round

    def learn(
        self, packet: Tensors, wanted: Sequence[str], labels: Tensor, loss_scale: Tensor
    ) -> tuple[Reply, Tensor]:
        loss = self.model.network.head.loss(self._receive(packet, wanted), labels)
        loss.backward(loss_scale)
        return self._reply(loss_scale), loss.detach()

    def forward(self, packet: Tensors, wanted: Sequence[str]) -> Tensors:
        self._outputs = self._receive(packet, wanted)
        return self.wire.pack(self._outputs)

    def backward(self, packet: Tensors, loss_scale: Tensor) -> Reply:
        propagate(self._outputs, self.wire.unpack(packet))
        return self._reply(loss_scale)

    def apply(self, overflow: Tensor | None) -> None:
        self.learner.apply(self._norm, overflow)

    @torch.no_grad()
    def infer(self, signals: Tensors) -> Tensors:
        signals = self.model.server_forward(signals)
        if self.model.head_at_client:
            return signals
        return {"logits": self.model.network.head(signals)}

    def _receive(self, packet: Tensors, wanted: Sequence[str]) -> Tensors:
        signals = self.wire.unpack(packet)
        self._inputs = {name: signals[name].requires_grad_() for name in wanted}
        return self.model.server_forward(signals)

    def _reply(self, loss_scale: Tensor) -> Reply:
        packet = self.wire.pack(gradients_of(self._inputs))
        self._inputs, self._outputs = {}, {}
        self._norm = self.learner.measure(loss_scale)
        return Reply(packet, self._norm)


def gradients_of(signals: Tensors) -> Tensors:
    return {name: signal.grad for name, signal in signals.items() if signal.grad is not None}


def propagate(signals: Tensors, gradients: Tensors) -> None:
    """Go on with a backward pass that the other side began."""
    if gradients:
        torch.autograd.backward([signals[name] for name in gradients], list(gradients.values()))
