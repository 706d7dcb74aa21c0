"""The cut across a network: a site's `Link`, and the server half that answers it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from threading import Lock
from typing import Any

import torch
from torch import Tensor

from fedad.deploy.messages import (
    Channel,
    Done,
    Exchange,
    Failure,
    Fault,
    check_finite,
    decode,
    encode,
)
from fedad.models.tensors import Tensors, prefixed, under
from fedad.training.server import Reply, Server

_PACKET = "packet/"


class RemoteLink:
    def __init__(self, server: Channel, device: torch.device) -> None:
        self.server, self.device = server, device

    def learn(
        self, packet: Tensors, wanted: Sequence[str], labels: Tensor, loss_scale: Tensor
    ) -> tuple[Reply, Tensor]:
        packet, rest = self._call("learn", packet, wanted, labels=labels, loss_scale=loss_scale)
        return Reply(packet, rest["norm"]), rest["loss"]

    def forward(self, packet: Tensors, wanted: Sequence[str]) -> Tensors:
        return self._call("forward", packet, wanted)[0]

    def backward(self, packet: Tensors, loss_scale: Tensor) -> Reply:
        packet, rest = self._call("backward", packet, loss_scale=loss_scale)
        return Reply(packet, rest["norm"])

    def apply(self, overflow: Tensor | None) -> None:
        """Only fp16 can skip a step. Otherwise the server has taken it, which saves a call."""
        if overflow is not None:
            self._call("apply", {}, overflow=overflow)

    def infer(self, signals: Tensors) -> Tensors:
        return self._call("infer", signals)[0]

    def _call(
        self, step: Any, packet: Tensors, wanted: Sequence[str] = (), **rest: Tensor
    ) -> tuple[Tensors, Tensors]:
        frame = encode(Exchange(step, tuple(wanted)), prefixed(_PACKET, packet) | rest)
        _, tensors = decode(self.server(frame), Done, self.device)
        return under(_PACKET, tensors), tensors


class Half:
    """One site's way to a `Server`, open only while that site has been asked to work."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self._lock = Lock()
        self._steps: tuple[str, ...] = ()
        self._fault: str | None = None

    @contextmanager
    def turn(self, training: bool) -> Iterator[None]:
        model = self.server.model
        model.network.train(training)
        learning = ("forward", "backward", "apply") if model.head_at_client else ("learn", "apply")
        self._steps = learning if training else ("infer",)
        try:
            yield
        finally:
            with self._lock:
                self._steps = ()
            if self._fault:
                raise Fault(self._fault)

    def answer(self, frame: bytes) -> bytes:
        with self._lock:
            try:
                request, tensors = decode(frame, Exchange, self.server.learner.device)
                if request.step not in self._steps:
                    raise Fault(f"it asked for a {request.step} step out of turn")
                if not self.server.learner.scaled:  # fp16 overflows by design, and skips the step
                    check_finite(tensors, "its batch")
                return encode(Done(), self._step(request, tensors))
            except Fault as fault:
                self._fault = str(fault)
            except Exception as error:
                self._fault = f"the server cannot use its batch ({type(error).__name__}: {error})"
            return encode(Failure(self._fault))

    def _step(self, request: Exchange, tensors: Tensors) -> Tensors:
        server, packet = self.server, under(_PACKET, tensors)
        match request.step:
            case "infer":
                return prefixed(_PACKET, server.infer(packet))
            case "forward":
                return prefixed(_PACKET, server.forward(packet, request.wanted))
            case "apply":
                server.apply(tensors["overflow"])
                return {}
            case "learn":
                labels, scale = tensors["labels"], tensors["loss_scale"]
                reply, loss = server.learn(packet, request.wanted, labels, scale)
                rest = {"loss": loss}
            case "backward":
                reply, rest = server.backward(packet, tensors["loss_scale"]), {}
        if not server.learner.scaled:
            server.apply(None)
        return prefixed(_PACKET, reply.gradients) | rest | {"norm": reply.norm}
