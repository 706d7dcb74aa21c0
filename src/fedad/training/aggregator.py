"""The interface of a federated method, for fedad's own methods and for yours."""

from dataclasses import dataclass
from typing import ClassVar

from fedad.models.tensors import Tensors
from fedad.training.settings import OptimizerSettings


@dataclass(frozen=True)
class ClientContext:
    """What a client knows in a round. Read its tensors, and never change them in place."""

    start: Tensors  # the weights that the client began the round with
    rates: dict[str, float]  # each parameter's learning rate; buffers have none
    broadcast: Tensors  # what `Aggregator.broadcast` returned at the server
    state: Tensors  # what `client_update` last returned for this client; empty at first
    norms: frozenset[str] = frozenset()  # the names of BatchNorm's tensors
    steps: int = 0  # optimizer steps taken in this round


@dataclass(frozen=True)
class ServerContext:
    """What the server knows in a round."""

    weights: Tensors  # the global parameters that the round began with
    state: Tensors  # what `server_update` last returned; empty at first
    participation: float = 1.0  # the share of the federation that trained; 1 in `broadcast`
    round: int = 1


class Aggregator:
    """FedAvg, as hooks to override. The constructor's arguments are the method's settings.

    The server sees only the weighted mean of what the clients send, so every method can run
    under secure aggregation. Both kinds of state are checkpointed, so keep none on `self`.
    Buffers, such as BatchNorm's statistics, are always plainly averaged, since momentum would
    turn variances negative. With a cut, the client's hooks run once for each side. If some
    clients lack an input, `client_update` and `server_update` run once for each branch, on its
    tensors and over the clients that have it, and the states that they return are merged.

        @dataclass
        class Cautious(fedad.Aggregator):
            server_lr: float = 0.5

            def server_update(self, mean, context):
                return {n: w.lerp(mean[n], self.server_lr) for n, w in context.weights.items()}, {}
    """

    # True lets small models train many clients at once, as they do if no client hook is
    # overridden. It promises that `correct` works element by element, that the other client hooks
    # run under `torch.func.vmap`, and that an empty client state acts like one of zeros, or for
    # personal tensors like the global ones.
    stackable: ClassVar[bool] = False

    def check(self, settings: OptimizerSettings) -> None:
        """Raise `ConfigError` for local training that breaks the method's assumptions."""

    def broadcast(self, context: ServerContext) -> Tensors:
        """What the server sends to the clients besides the weights."""
        return {}

    def personal(self, client_state: Tensors) -> Tensors:
        """The tensors that a client trains and predicts with, in place of the global ones."""
        return {}

    def reference(self, context: ClientContext) -> Tensors:
        """A tensor per parameter for `correct`, fixed for the client's round."""
        return {name: context.start[name] for name in context.rates}

    def correct(self, grads: Tensors, weights: Tensors, reference: Tensors) -> None:
        """Change one step's gradients in place, before they are clipped."""

    def client_update(self, weights: Tensors, context: ClientContext) -> tuple[Tensors, Tensors]:
        """From a client's trained `weights`: what to average, and the client's next state."""
        return {name: weights[name] for name in context.rates}, {}

    def server_update(self, mean: Tensors, context: ServerContext) -> tuple[Tensors, Tensors]:
        """From the clients' mean: the next global parameters, and the server's next state."""
        return {name: mean[name] for name in context.weights}, {}


def overrides(aggregator: Aggregator, hook: str) -> bool:
    """Whether a hook differs from FedAvg's, so that the engine has to do the work it needs."""
    return getattr(type(aggregator), hook) is not getattr(Aggregator, hook)
