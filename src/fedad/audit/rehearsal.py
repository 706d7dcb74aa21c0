"""A training step on tensors that have shapes and no values, run by the code that trains."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import cast

import msgspec
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

from fedad.audit.meter import Memory, MeteredLink
from fedad.config import Config
from fedad.models.network import Network
from fedad.models.settings import ModelSettings
from fedad.models.split import SplitModel
from fedad.models.tensors import Tensors
from fedad.training import aggregators
from fedad.training.batches import Store
from fedad.training.client import Client
from fedad.training.hardware import Hardware
from fedad.training.messages import Task, Update
from fedad.training.rounds import Loop
from fedad.training.server import Link, Server


@dataclass(frozen=True)
class Step:
    """A round of one client and one batch. FLOPs and bytes across the cut grow with `samples`."""

    samples: int
    client_flops: int
    server_flops: int
    bytes_cut_up: int
    bytes_cut_down: int
    round_trips: int
    client_parameters: int
    trained_parameters: int
    client_memory: int
    bytes_model: int = 0


def at_cut(config: Config, cut: str) -> Config:
    """The same settings with another cut. Those that need a cut go with it."""
    without = {"u_shaped": False, "quantize": False, "splitfed": "v1"} if cut == "none" else {}
    return msgspec.structs.replace(config, split=cut, **without)


class Rehearsal:
    """One network that can be cut anywhere, and a twin without values that takes its steps."""

    def __init__(self, config: Config, classes: int, table_width: int, precision: str) -> None:
        self.hardware = Hardware(torch.device("cpu"), precision)
        self.network = Network(ModelSettings.of(config), classes, table_width, pretrained=False)
        self.network.run_on(self.hardware.device, self.hardware.dtype)
        # The meta device would do, but autocast passes it by.
        self.fake = FakeTensorMode(allow_non_fake_inputs=True)
        tensors = [*self.network.parameters(), *self.network.buffers()]
        self.twin = copy.deepcopy(self.network, {id(t): self.fake.from_tensor(t) for t in tensors})

    def step(self, config: Config, store: Store, batch: Tensors) -> Step:
        """`batch` and `store` matter only by their shapes."""
        federation = _OneStep(self, config, store, batch)
        loop = Loop(
            config,
            federation.method,
            SplitModel(self.network, config.split, config.u_shaped),
            federation,
        )
        row = loop.advance(loop.start()).history[0]
        return replace(federation.step, bytes_model=row["bytes_model"])


class _OneStep:
    """A `Federation` of one client with one batch."""

    step: Step

    def __init__(self, rehearsal: Rehearsal, config: Config, store: Store, batch: Tensors) -> None:
        self.fake, self.batch = rehearsal.fake, batch
        self.sizes = {"client": len(batch["labels"])}
        self.method = method = aggregators.choose(config)
        with self.fake:
            self.model = model = SplitModel(rehearsal.twin, config.split, config.u_shaped)
            self.server = Server(model, method, config, rehearsal.hardware)
            self.link = MeteredLink(self.server, FlopCounterMode(display=False), Memory())
            link = cast(Link, self.link)
            self.client = Client(model, method, config, rehearsal.hardware, store, link)

    def train(self, tasks: Iterable[Task]) -> Iterator[Update]:
        for task in tasks:
            with self.fake:
                self.server.begin(task)
                self.client.learner.begin(task)
                self.step = self._measure()
            yield Update(task.client, task.weights, steps=1, loss=0.0)

    def validate(self, weights: Tensors, personal: dict[str, Tensors]) -> dict[str, float | None]:
        return {"loss": 0.0}

    def _measure(self) -> Step:
        model, learner, memory = self.model, self.client.learner, self.link.memory
        layers = [*model.network.layers(model.client_stages), *model.client.modules.values()]
        parameters = {parameter for layer in layers for parameter in layer.parameters()}
        buffers = [buffer for layer in layers for buffer in layer.buffers()]
        moments = [(optimizer.means, optimizer.squares) for optimizer in learner.optimizers]
        memory.hold([*parameters, buffers, moments, learner.anchors, learner.hints])
        with self.link.flops, memory:
            batch = {name: torch.empty(t.shape, dtype=t.dtype) for name, t in self.batch.items()}
            up, down = self.client.step(batch)
        return Step(
            samples=self.sizes["client"],
            client_flops=self.link.flops.get_total_flops() - self.link.server_flops,
            server_flops=self.link.server_flops,
            bytes_cut_up=up,
            bytes_cut_down=down,
            round_trips=self.link.round_trips,
            client_parameters=sum(parameter.numel() for parameter in parameters),
            trained_parameters=sum(p.numel() for p in model.client.parameters.values()),
            client_memory=memory.peak,
        )
