"""A network divided between a client and a server."""

from collections.abc import Collection
from dataclasses import dataclass, field

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedad.config import STAGES
from fedad.models.network import Network
from fedad.models.stages import PARTS
from fedad.models.tensors import Tensors


@dataclass(frozen=True)
class Side:
    """What one party trains, under the network's own names. Frozen layers belong to neither."""

    modules: dict[str, nn.Module]
    parameters: Tensors
    state: Tensors  # the parameters and persistent buffers, as live views
    branches: dict[str, str] = field(default_factory=dict)  # `Network.branch_of` each of `state`


class SplitModel:
    """Says who holds each layer, and computes each party's share of a forward pass.

    `split` is the client's last stage, or "none". The client always holds the table branch. It
    holds the head too when there is no cut, or when the split is U-shaped.
    """

    def __init__(self, network: Network, split: str, u_shaped: bool = False) -> None:
        network.require_cut(split)
        self.network = network
        self.is_split = split != "none"
        self.head_at_client = u_shaped or not self.is_split
        cut = PARTS.index(split) + 1 if self.is_split else len(PARTS)
        self.client_stages, self.server_stages = PARTS[:cut], STAGES[cut:]

        head = ["head"] if self.head_at_client else []
        self._client_parts = {*self.client_stages, "table", *head}
        self.client = self._side(self._client_parts)
        self.server = self._side({*PARTS, "head"} - self._client_parts)
        self.state = self.client.state | self.server.state
        self.parameters = self.client.parameters | self.server.parameters
        self.norms = frozenset(
            name
            for name in self.state
            if isinstance(network.get_submodule(name.rpartition(".")[0]), _BatchNorm)
        )

    def is_at_client(self, name: str) -> bool:
        """Whether the client runs this module or tensor of the network, trained or frozen."""
        return self.network.part_of(name) in self._client_parts

    def client_forward(self, batch: Tensors) -> tuple[Tensors, Tensors]:
        """The signals that cross the cut, and those that wait for the head at the client."""
        network = self.network
        table = network.table_signals(batch)
        if not self.is_split:
            return {}, network.image_signals(batch) | table
        maps = network.advance(network.enter(batch), self.client_stages)
        return (maps, table) if self.head_at_client else (maps | table, {})

    def server_forward(self, signals: Tensors) -> Tensors:
        """From the cut to the input of the head."""
        return self.network.pool(signals, self.server_stages)

    def _side(self, parts: Collection[str]) -> Side:
        network = self.network
        trained = set(parts) - set(network.frozen_parts)
        state = {n: t for n, t in network.trained_state().items() if network.part_of(n) in trained}
        return Side(
            {name: m for name, m in network.named_modules() if network.part_of(name) in trained},
            {name: parameter for name, parameter in network.named_parameters() if name in state},
            state,
            {name: network.branch_of(name) for name in state},
        )
