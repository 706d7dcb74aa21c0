"""The training of one side of the cut. The client and the server half each have a `Learner`."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedad.models.dropout import Dropout
from fedad.models.split import Side
from fedad.models.tensors import Tensors, prefixed, size_in_bytes, under
from fedad.seeds import derive_seed, random_bits
from fedad.training import branches, sums
from fedad.training.aggregator import Aggregator, ClientContext, overrides
from fedad.training.batchnorm import debias_bn_stats
from fedad.training.client_states import ClientStates
from fedad.training.hardware import Hardware
from fedad.training.optimizer import LocalOptimizer, learning_rates
from fedad.training.requests import Evaluate, Train
from fedad.training.settings import OptimizerSettings
from fedad.training.sums import Sums


class Learner:
    """Trains a `Side` for one client after another, and sums their updates.

    A round is `open`, then `begin`, the steps and `end` for each client, then `close`. A step is
    `gradient_norm` and `step`. It only overwrites tensors that exist, and reads nothing back from
    the device, so that it can be replayed as a CUDA graph.
    """

    def __init__(
        self,
        side: Side,
        norms: frozenset[str],
        aggregator: Aggregator,
        settings: OptimizerSettings,
        hardware: Hardware,
        folder: Path | None = None,
    ) -> None:
        self.side, self.norms, self.aggregator, self.settings = side, norms, aggregator, settings
        self.hardware, self.device = hardware, hardware.device
        self.scales_loss = hardware.precision == "fp16"
        self.corrects = overrides(aggregator, "correct")
        self.stateful = overrides(aggregator, "client_update")
        self.states = ClientStates(self.device, folder)
        self.optimizer = LocalOptimizer(side.parameters, settings) if side.parameters else None
        self.reference: Tensors = {}
        self.counters = {
            f"{name}.counter": module.counter
            for name, module in side.modules.items()
            if isinstance(module, Dropout) and module.rate
        }

    def open(self, request: Train | Evaluate, tensors: Tensors) -> None:
        """Take a request's weights, and the client states that go with them."""
        self.request = request
        self.weights = {name: tensors[f"weights/{name}"] for name in self.side.state}
        self.broadcast = under("broadcast/", tensors)
        self.total = sums.RunningSum()
        if self.stateful:
            self.states.restore(request.round - isinstance(request, Train))

    def bytes_received(self, other: Side) -> int:
        """The size of what the open request sends to each client, if the server holds `other`."""
        own = {name: t for name, t in self.broadcast.items() if name not in other.state}
        return size_in_bytes(self.weights) + size_in_bytes(own)

    def personal(self, client: str | None) -> Tensors:
        """The tensors that a client uses in place of the global ones."""
        state = self.states.by_client.get(client) if client else None
        return self.aggregator.personal(state) if state else {}

    def begin(self, client: str | None) -> None:
        """Load a client's weights, or for None the global ones. Training starts afresh."""
        start = self.weights | self.personal(client)
        if client is None or not isinstance(self.request, Train):
            _overwrite(self.side.state, start)
            return
        self.client = client
        self.start_training(start, self.states.by_client.get(client, {}))
        self.reseed(self.request.seeds[client])

    def start_training(self, start: Tensors, state: Tensors) -> None:
        assert isinstance(self.request, Train)
        _overwrite(self.side.state, start)
        rates = learning_rates(self.settings, self.side.parameters, self.request.lr_factor)
        self.context = ClientContext(start, rates, self.broadcast, state, self.norms)
        if self.optimizer:
            self.optimizer.reset(self.request.lr_factor)
        if self.corrects:
            reference = self.reference_for(self.context)
            for name in reference.keys() - self.reference.keys():
                self.reference[name] = torch.empty_like(reference[name])
            _overwrite({name: self.reference[name] for name in reference}, reference)

    def reference_for(self, context: ClientContext) -> Tensors:
        return self.aggregator.reference(context)

    def reseed(self, seed: int) -> None:
        for name, values in dropout_counters(self.counters, np.array([seed])).items():
            self.counters[name].fill_(values.item())

    @torch.no_grad()
    def gradient_norm(self, loss_scale: Tensor) -> Tensor:
        """After a backward pass: unscale and correct the gradients, and return their norm."""
        parameters = self.side.parameters
        grads = {name: grad for name, p in parameters.items() if (grad := p.grad) is not None}
        if grads and self.scales_loss:
            torch._foreach_div_(list(grads.values()), loss_scale)
        if grads and self.corrects:
            self.aggregator.correct(grads, parameters, self.reference)
        if not grads or (self.settings.clip is None and not self.scales_loss):
            return torch.zeros_like(loss_scale)
        return self.norm_of(list(grads.values()))

    def norm_of(self, grads: list[Tensor]) -> Tensor:
        return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads)))

    def step(self, norm: Tensor, overflow: Tensor | None) -> None:
        """Clip and step, unless fp16 overflowed on either side of the cut."""
        if self.optimizer:
            clip = self.settings.clip
            divisor = None if clip is None else norm.add(1e-6).div_(clip).clamp_min_(1)
            self.optimizer.step(divisor, overflow)
        self.zero_grad()

    def zero_grad(self) -> None:
        for parameter in self.side.parameters.values():
            parameter.grad = None

    def trained(self) -> Tensors:
        """The side's tensors after local training, mostly as views of the working model."""
        return self.side.state | debias_bn_stats(self.side, self.context.start)

    def update(
        self, trained: Tensors, context: ClientContext, lacking: Collection[str] = ()
    ) -> tuple[Tensors, Tensors]:
        """What a client sends, and its next state. For a branch that it is `lacking`, zeros."""
        assert isinstance(self.request, Train)
        if not self.request.partial_branches:
            return self._update(trained, context)
        sent: Tensors = {}
        state: Tensors = {}
        for branch, names in branches.groups(
            self.side.branches, self.request.partial_branches
        ).items():
            rates = {name: context.rates[name] for name in names if name in context.rates}
            own = replace(context, start={name: context.start[name] for name in names}, rates=rates)
            update, remembered = self._update({name: trained[name] for name in names}, own)
            if branch in lacking:  # masked sums need the same tensors from every site
                update, remembered = {name: torch.zeros_like(t) for name, t in update.items()}, {}
            sent |= prefixed(branches.prefix(branch), update)
            state |= remembered
        return sent, state

    def _update(self, trained: Tensors, context: ClientContext) -> tuple[Tensors, Tensors]:
        buffers = {name: t for name, t in trained.items() if name not in self.side.parameters}
        update, state = self.aggregator.client_update(trained, context)
        return prefixed("update/", update) | prefixed("buffers/", buffers), state

    @torch.no_grad()
    def end(self, steps: int, share: float, lacking: Collection[str] = ()) -> int:
        """Add the client's update to the round's sum, and return its size in bytes."""
        sent, state = self.update(self.trained(), replace(self.context, steps=steps), lacking)
        if self.stateful:
            self.states.put([self.client], {name: t[None] for name, t in state.items()})
        self.total.add(sent, share)
        return size_in_bytes(sent)

    def close(self) -> Sums:
        """The sum of the round's updates, each weighted by its client's share."""
        if self.stateful and isinstance(self.request, Train):
            self.states.commit(self.request.round, self.request.keep)
        total, self.total = self.total, sums.RunningSum()
        return total.result()


def dropout_counters(names: Iterable[str], seeds: np.ndarray) -> dict[str, np.ndarray]:
    """Where each dropout layer's counter starts, for each client's seed."""
    return {name: random_bits(seeds, derive_seed(name)) for name in names}


@torch.no_grad()
def _overwrite(targets: Tensors, sources: Tensors) -> None:
    # One call per type, since a mixed list is copied with a kernel per tensor.
    for floating in (True, False):
        if names := [k for k, tensor in targets.items() if tensor.is_floating_point() == floating]:
            torch._foreach_copy_([targets[k] for k in names], [sources[k] for k in names])
