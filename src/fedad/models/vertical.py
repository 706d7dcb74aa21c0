"""A network divided by input, between an imaging centre and a clinic."""

from fedad.models.network import Network
from fedad.models.split import Side, SplitModel
from fedad.models.tensors import Tensors


class VerticalModel(SplitModel):
    """The imaging centre takes the place of the server half, and holds the whole image branch.

    The client is the clinic, with the table branch and the layer that joins the two. Each keeps
    its own weights, so the driver has no `state`.
    """

    def __init__(self, network: Network) -> None:
        super().__init__(network, "none")
        whole, self.is_split = self.client, True
        self.client, self.server = _part(whole, clinic=True), _part(whole, clinic=False)
        self.state, self.parameters = {}, {}

    def is_at_client(self, name: str) -> bool:
        return _at_clinic(name)


def party_tensors(tensors: Tensors, *, clinic: bool) -> Tensors:
    """One party's share of a network's tensors."""
    return {name: tensor for name, tensor in tensors.items() if _at_clinic(name) == clinic}


def _at_clinic(name: str) -> bool:
    return name.startswith(("table", "head.join"))


def _part(whole: Side, clinic: bool) -> Side:
    return Side(
        {name: module for name, module in whole.modules.items() if _at_clinic(name) == clinic},
        party_tensors(whole.parameters, clinic=clinic),
        party_tensors(whole.state, clinic=clinic),
    )
