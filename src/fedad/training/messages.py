"""What the round loop and a client say to each other."""

from dataclasses import dataclass

from fedad.models.tensors import Tensors


@dataclass(frozen=True)
class Task:
    """One client's work for one round. With the configuration and the data, it fixes the result."""

    round: int
    client: str
    seed: int
    weights: Tensors
    hints: Tensors  # whatever else the aggregator's `correct` needs
    rates: dict[str, float]  # each parameter's learning rate
    loss_scale: float


@dataclass(frozen=True)
class Update:
    """All that an aggregator sees of a client.

    `weights` may be views of a working model: they hold only until the next update is drawn.
    """

    client: str
    weights: Tensors
    steps: int
    loss: float  # the mean over the samples seen
    loss_scale: float = 1.0
    bytes_up: int = 0  # across the cut
    bytes_down: int = 0
