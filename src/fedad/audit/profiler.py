"""A training step on tensors that have shapes and no values, run by the code that trains."""

import copy
from dataclasses import dataclass, replace
from typing import cast

import msgspec
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

from fedad.audit.meter import Memory, MeteredLink
from fedad.errors import ConfigError
from fedad.models.network import Network
from fedad.models.settings import ModelSettings
from fedad.models.split import SplitModel
from fedad.models.tensors import Tensors, prefixed
from fedad.objectives import Objective
from fedad.training.aggregator import ServerContext
from fedad.training.batches import BatchLoader
from fedad.training.client import Client
from fedad.training.hardware import Hardware
from fedad.training.learner import Learner
from fedad.training.recipe import Recipe
from fedad.training.requests import Train
from fedad.training.server_half import Link, ServerHalf
from fedad.training.settings import CutSettings

_ONE_CLIENT = Train(1, {"client": 0}, 1.0, scans=None, clients=1, loss_scale=1.0, keep=())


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


def at_cut(recipe: Recipe, split: str) -> Recipe:
    """The same recipe with another cut. The settings that need a cut go with it."""
    cut = CutSettings() if split == "none" else msgspec.structs.replace(recipe.cut, split=split)
    return replace(recipe, cut=cut)


class StepProfiler:
    """One network that can be cut anywhere, and a copy without values that takes its steps."""

    def __init__(
        self, settings: ModelSettings, objective: Objective, table_width: int, precision: str
    ) -> None:
        self.hardware = Hardware(torch.device("cpu"), precision)
        self.objective = objective
        self.network = Network(settings, objective.width, table_width, pretrained=False)
        self.network.run_on(self.hardware.device, self.hardware.dtype)
        # The meta device would do, but autocast passes it by.
        self.fake = FakeTensorMode(allow_non_fake_inputs=True)
        tensors = [*self.network.parameters(), *self.network.buffers()]
        self.valueless = copy.deepcopy(
            self.network, {id(t): self.fake.from_tensor(t) for t in tensors}
        )

    def step(self, recipe: Recipe, loader: BatchLoader, batch: Tensors) -> Step:
        """`batch` and `loader` matter only by their shapes."""
        model = SplitModel(self.network, recipe.cut.split, recipe.cut.u_shaped)
        try:
            with self.fake:
                valueless = SplitModel(self.valueless, recipe.cut.split, recipe.cut.u_shaped)
                step = self._measure(valueless, recipe, loader, batch)
        except RuntimeError as error:
            if not recipe.has_user_code:
                raise
            raise ConfigError(
                "fedad cuts runs a step on tensors without values, and the code that the settings "
                f"name needs values: {type(error).__name__}: {str(error).splitlines()[0]}"
            ) from error
        learner = self._learner(model, recipe)
        learner.open(_ONE_CLIENT, _round_start(model, recipe))
        learner.begin("client")
        return replace(step, bytes_model=learner.bytes_received(model.server) + learner.end(1, 1.0))

    def _learner(self, model: SplitModel, recipe: Recipe) -> Learner:
        method, optimizer = recipe.aggregator, recipe.optimizer
        return Learner(model.client, model.norms, method, optimizer, self.hardware)

    def _measure(
        self, model: SplitModel, recipe: Recipe, loader: BatchLoader, like: Tensors
    ) -> Step:
        objective = self.objective
        server = ServerHalf(model, recipe, objective, self.hardware)
        learner, memory = self._learner(model, recipe), Memory()
        link = MeteredLink(server, FlopCounterMode(display=False), memory)
        client = Client(model, learner, cast(Link, link), loader, recipe, objective, self.hardware)
        for party in (server, learner):
            party.open(_ONE_CLIENT, _round_start(model, recipe))
            party.begin("client")

        def step() -> tuple[int, int]:
            return client.step({n: torch.empty(t.shape, dtype=t.dtype) for n, t in like.items()})

        step()  # the first step allocates the optimizer's state
        link.server_flops = link.round_trips = 0
        network = model.network
        parameters = [p for n, p in network.named_parameters() if model.is_at_client(n)]
        buffers = [b for n, b in network.named_buffers() if model.is_at_client(n)]
        moments = learner.optimizer.state if learner.optimizer else []
        memory.hold([*parameters, buffers, moments, learner.reference])
        with link.flops, memory:
            up, down = step()
        return Step(
            samples=len(like["person"]),
            client_flops=link.flops.get_total_flops() - link.server_flops,
            server_flops=link.server_flops,
            bytes_cut_up=up,
            bytes_cut_down=down,
            round_trips=link.round_trips,
            client_parameters=sum(parameter.numel() for parameter in parameters),
            trained_parameters=sum(p.numel() for p in model.client.parameters.values()),
            client_memory=memory.peak,
        )


def _round_start(model: SplitModel, recipe: Recipe) -> Tensors:
    """What the server sends as a round begins."""
    parameters = {name: model.state[name] for name in model.parameters}
    broadcast = recipe.aggregator.broadcast(ServerContext(parameters, {}))
    return prefixed("weights/", model.state) | prefixed("broadcast/", broadcast)
