"""A network divided between a client and a server."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedad.config import STAGES
from fedad.models.network import Network
from fedad.models.tensors import Tensors


@dataclass(frozen=True)
class Side:
    """What one party trains, under the network's own names. Frozen layers belong to neither."""

    modules: dict[str, nn.Module]
    parameters: Tensors
    state: Tensors  # the parameters and persistent buffers, as live views


class SplitModel:
    """Says who holds each layer, and computes each party's share of a forward pass.

    The client always holds the table branch. It holds the head too when there is no cut, or
    when the split is U-shaped.
    """

    def __init__(self, network: Network, split: str, u_shaped: bool = False) -> None:
        self.network = network
        self.is_split = split != "none"
        self.head_at_client = u_shaped or not self.is_split
        cut = len(STAGES) if split == "none" else STAGES.index(split) + 1
        self.client_stages, self.server_stages = STAGES[:cut], STAGES[cut:]

        self.client = self._side(self.client_stages, network.table, self.head_at_client)
        self.server = self._side(self.server_stages, None, not self.head_at_client)
        self.state = self.client.state | self.server.state
        self.parameters = self.client.parameters | self.server.parameters
        modules = self.client.modules | self.server.modules
        self.norms = frozenset(
            name for name in self.state if isinstance(modules[name.rpartition(".")[0]], _BatchNorm)
        )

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
        return self.network.pool(self.network.advance(signals, self.server_stages))

    def _side(self, stages: Iterable[str], table: nn.Module | None, head: bool) -> Side:
        network = self.network
        roots = [*network.layers([s for s in stages if s not in network.backbone.frozen])]
        roots += [table] if table is not None else []
        roots += [network.head] if head else []
        held = {module for root in roots for module in root.modules()}
        modules = {name: module for name, module in network.named_modules() if module in held}
        parameters: Tensors = {}
        state: Tensors = {}
        persistent = network.state_dict().keys()
        for path, module in modules.items():
            own = module.named_parameters(path, recurse=False)
            parameters |= {name: parameter for name, parameter in own if parameter.requires_grad}
            if module is not network.head:
                buffers = module.named_buffers(path, recurse=False)
                state |= {name: buffer for name, buffer in buffers if name in persistent}
        state |= {name: parameter.detach() for name, parameter in parameters.items()}
        return Side(modules, parameters, state)
