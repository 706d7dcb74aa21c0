"""The cut across a network: a site's `Link`, and the server's end of it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from threading import Lock
from typing import Any

import torch
from torch import Tensor

from fedad.deploy import messages as m
from fedad.models.tensors import Tensors, prefixed, under
from fedad.training.requests import Evaluate, Train
from fedad.training.server_half import Reply, ServerHalf
from fedad.training.sums import from_numbers

_PACKET = "packet/"


class RemoteLink:
    """A `Link` whose every method is a call to the server."""

    def __init__(self, server: m.Channel, device: torch.device) -> None:
        self.server, self.device = server, device

    def begin(self, client: str | None) -> None:
        self._call("begin", {})

    def learn(
        self, packet: Tensors, wanted: Sequence[str], targets: Tensor, loss_scale: Tensor
    ) -> tuple[Reply, Tensor]:
        packet, rest = self._call("learn", packet, wanted, targets=targets, loss_scale=loss_scale)
        return Reply(packet, rest["norm"]), rest["loss"]

    def forward(self, packet: Tensors, wanted: Sequence[str]) -> Tensors:
        return self._call("forward", packet, wanted)[0]

    def backward(self, packet: Tensors, loss_scale: Tensor) -> Reply:
        packet, rest = self._call("backward", packet, loss_scale=loss_scale)
        return Reply(packet, rest["norm"])

    def step(self, overflow: Tensor | None) -> None:
        """Only fp16 can skip a step. Otherwise the server has taken it, which saves a call."""
        if overflow is not None:
            self._call("step", {}, overflow=overflow)

    def end(self, steps: int, share: float, lacking: Sequence[str] = ()) -> None:
        self._call("end", {}, lacking, **from_numbers({"steps": steps, "share": share}))

    def infer(self, signals: Tensors) -> Tensors:
        return self._call("infer", signals)[0]

    def _call(
        self, step: Any, packet: Tensors, wanted: Sequence[str] = (), **rest: Tensor
    ) -> tuple[Tensors, Tensors]:
        frame = m.encode(m.Exchange(step, tuple(wanted)), prefixed(_PACKET, packet) | rest)
        _, tensors = m.decode(self.server(frame), m.Plain, self.device)
        return under(_PACKET, tensors), tensors


class ServerSession:
    """One site's way to a `ServerHalf`, open only while that site has been asked to work."""

    def __init__(self, site: str, half: ServerHalf) -> None:
        self.site, self.half = site, half
        self._lock = Lock()
        self._steps: tuple[str, ...] = ()
        self._error: str | None = None

    @contextmanager
    def turn(self, request: Train | Evaluate) -> Iterator[None]:
        learning = ("forward", "backward") if self.half.model.head_at_client else ("learn",)
        training = isinstance(request, Train)
        self._steps = ("begin", *learning, "step", "end") if training else ("begin", "infer")
        try:
            yield
        finally:
            with self._lock:
                self._steps = ()
            if self._error:
                raise m.PeerError(self._error)

    def answer(self, frame: bytes) -> bytes:
        with self._lock:
            try:
                request, tensors = m.decode(frame, m.Exchange, self.half.learner.device)
                if request.step not in self._steps:
                    raise m.PeerError(f"it asked for a {request.step} step out of turn")
                if not self.half.learner.scales_loss:  # fp16 overflows by design
                    m.check_finite(tensors, "its batch")
                return m.encode(m.Plain(), self._step(request, tensors))
            except m.PeerError as error:
                self._error = str(error)
            except Exception as error:
                self._error = f"the server cannot use its batch ({type(error).__name__}: {error})"
            return m.encode(m.Failure(self._error))

    def _step(self, request: m.Exchange, tensors: Tensors) -> Tensors:
        half, packet = self.half, under(_PACKET, tensors)
        match request.step:
            case "infer":
                return prefixed(_PACKET, half.infer(packet))
            case "forward":
                return prefixed(_PACKET, half.forward(packet, request.wanted))
            case "learn":
                targets, scale = tensors["targets"], tensors["loss_scale"]
                reply, loss = half.learn(packet, request.wanted, targets, scale)
                return self._stepped(reply) | {"loss": loss}
            case "backward":
                return self._stepped(half.backward(packet, tensors["loss_scale"]))
            case "begin":
                half.begin(self.site)
            case "step":
                half.step(tensors["overflow"])
            case "end":
                m.check_finite(half.model.server.state, "its server half")
                half.end(round(tensors["steps"].item()), tensors["share"].item(), request.wanted)
        return {}

    def _stepped(self, reply: Reply) -> Tensors:
        if not self.half.learner.scales_loss:
            self.half.step(None)
        return prefixed(_PACKET, reply.gradients) | {"norm": reply.norm}
