"""Many clients of a small model in one pass, with their weights stacked along a first axis.

A small model's step is nearly all Python's overhead, which a stack pays once. The result is that
of training the clients one by one, up to rounding.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call, vmap

from fedad.models.tensors import Tensors, size_in_bytes
from fedad.training.aggregator import ClientContext, overrides
from fedad.training.client import Client
from fedad.training.learner import Learner, dropout_counters
from fedad.training.recipe import Recipe

FEWEST_CLIENTS = 3  # fewer are quicker one by one
# A stack's weights and one batch, in values. More would only fall out of the processor's cache.
_STACK_VALUES = {"cpu": 2**21, "cuda": 2**25}
_CLIENT_HOOKS = ("personal", "reference", "correct", "client_update")


class StackedClients:
    """Trains groups of a site's clients together.

    `rows` has each client's training rows, and `lacking` the branches for which it has no input.
    """

    def __init__(
        self,
        client: Client,
        rows: Sequence[np.ndarray],
        lacking: Sequence[tuple[str, ...]],
        recipe: Recipe,
    ) -> None:
        self.client, self.learner, self.lacking = client, client.learner, lacking
        patterns = {own: number for number, own in enumerate(sorted(set(lacking)))}
        self.pattern = np.array([patterns[own] for own in lacking], int)
        self.sampler = client.loader.sampler(rows, recipe.batches)
        model, arrays, aggregator = client.model, client.loader.arrays, recipe.aggregator
        inputs = sum(a[0].size for a in (arrays.table, arrays.pictures) if a is not None)
        values = sum(t.numel() for t in model.state.values()) + inputs * recipe.batches.batch_size
        hooked = any(overrides(aggregator, hook) for hook in _CLIENT_HOOKS)
        # A subclass does not inherit the promise.
        possible = (
            not model.is_split
            and not self.learner.scales_loss
            and (arrays.pictures is None or arrays.kind == "features")
            and (vars(type(aggregator)).get("stackable") or not hooked)
        )
        self.capacity = _STACK_VALUES[client.device.type] // values if possible else 0
        # Padding would reach BatchNorm's statistics, or a user's loss that mixes samples.
        self.pads = not model.norms and recipe.loss is None
        self._stack_of = lru_cache(maxsize=8)(partial(_Stack, self.learner))

    def groups(self, clients: np.ndarray) -> Iterator[np.ndarray]:
        """Divide positions in `clients` into stacks, and clients that train on their own."""
        if self.capacity < FEWEST_CLIENTS:
            yield from np.arange(len(clients))[:, None]
            return
        steps, samples = self.sampler.steps[clients], self.sampler.samples[clients]
        # A stack runs as long as its largest client, so its clients differ at most twofold.
        kinds = np.ceil(np.log2(steps)).astype(int) if self.pads else samples
        kinds = kinds * len(self.pattern) + self.pattern[clients]  # and they have the same inputs
        order = np.lexsort((-steps, kinds))
        for alike in np.split(order, np.flatnonzero(np.diff(kinds[order])) + 1):
            for group in np.array_split(alike, max(1, -(-len(alike) // self.capacity))):
                yield from [group] if len(group) >= FEWEST_CLIENTS else group[:, None]

    def train(
        self, names: Sequence[str], clients: np.ndarray, seeds: np.ndarray, shares: np.ndarray
    ) -> tuple[np.ndarray, int]:
        """Train a stack, and add its updates to the learner's sum.

        Returns each client's mean loss, and the bytes of one client's update.
        """
        stack, loader, device = self._stack_of(len(names)), self.client.loader, self.client.device
        stack.begin_all(names, seeds)
        drawn, steps = self.sampler.draw(clients, seeds), self.sampler.steps[clients]
        real = np.arange(drawn.rows.shape[2]) < drawn.sizes[..., None]
        # Each sample's part in its batch's mean.
        parts = torch.tensor(real / drawn.sizes.clip(1)[..., None], dtype=torch.float32).to(device)
        pictured, one = bool(self.sampler.pictured_count[clients[0]]), torch.ones((), device=device)

        losses, sent, lacking = [], 0, self.lacking[clients[0]]
        for step, size in enumerate(drawn.sizes.max(axis=0).tolist()):
            pictures = drawn.pictures[:, step, :size] if pictured else None
            batch = loader.gather(drawn.rows[:, step, :size], pictures)
            loss = self._losses(stack.tensors, batch, parts[:, step, :size])
            loss.sum().backward()
            stack.step(stack.gradient_norm(one), None)
            losses.append(loss.detach())
            # A client that has finished idles on with the others, and its update is taken now.
            if len(done := np.flatnonzero(steps == step + 1)):
                finished = slice(done[0], done[-1] + 1)
                sent = stack.end_all(finished, step + 1, shares[finished], lacking)
        summed = (torch.stack(losses, dim=1).cpu().numpy() * drawn.sizes).sum(axis=1)
        return summed / drawn.sizes.sum(axis=1), sent

    def _losses(self, tensors: Tensors, batch: Tensors, parts: Tensor) -> Tensor:
        """Each client's mean loss on its batch."""
        forward = partial(functional_call, self.client.model.network, tie_weights=False)
        targets, loss = batch.pop("targets"), self.client.loss
        del batch["person"]

        # Flat arguments, since vmap walks nested ones slowly.
        def outputs_of(*values: Tensor) -> Tensor:
            own, inputs = values[: len(tensors)], values[len(tensors) :]
            return forward(
                dict(zip(tensors, own, strict=True)), dict(zip(batch, inputs, strict=True))
            )

        outputs = vmap(outputs_of)(*tensors.values(), *batch.values())
        if self.pads:
            return (loss(outputs.flatten(0, 1), targets.flatten(0, 1)).view_as(parts) * parts).sum(
                1
            )
        return torch.stack([loss(*own).mean() for own in zip(outputs, targets, strict=True)])


class _Stack(Learner):
    """A `Learner` whose tensors have a first axis of clients. It steps as any other does."""

    def __init__(self, single: Learner, count: int) -> None:
        def stacked(tensors: Tensors) -> Tensors:
            return {n: _flipped(t.new_empty(count, *t.shape[::-1])) for n, t in tensors.items()}

        state = stacked(single.side.state)
        parameters = {
            name: state[name].detach().requires_grad_() for name in single.side.parameters
        }
        side = replace(single.side, parameters=parameters, state=state)
        super().__init__(side, single.norms, single.aggregator, single.settings, single.hardware)
        self.single, self.counters = single, stacked(single.counters)
        self.tensors = state | parameters | self.counters

    def begin_all(self, names: Sequence[str], seeds: np.ndarray) -> None:
        single, self.names = self.single, names
        self.request, self.broadcast = single.request, single.broadcast
        start = {
            name: _flipped(_flipped(t[None]).contiguous()).expand(len(names), *t.shape)
            for name, t in single.weights.items()
        }
        states = [single.states.by_client.get(name, {}) for name in names] if self.stateful else []
        state = {}
        if known := next(filter(None, states), None):
            # A client in its first round has no state: see `Aggregator.stackable`.
            personal = self.aggregator.personal(known)
            for name, like in known.items():
                first = single.weights[name] if name in personal else torch.zeros_like(like)
                state[name] = torch.stack([own.get(name, first) for own in states])
            start |= self.aggregator.personal(state)
        self.start_training(start, state)
        for name, values in dropout_counters(self.counters, seeds).items():
            self.counters[name].copy_(torch.from_numpy(values))

    def reference_for(self, context: ClientContext) -> Tensors:
        def one(start: Tensors, state: Tensors) -> Tensors:
            return self.aggregator.reference(replace(context, start=start, state=state))

        return vmap(one)(context.start, context.state)

    @torch.no_grad()
    def end_all(
        self, clients: slice, steps: int, shares: np.ndarray, lacking: Sequence[str]
    ) -> int:
        """Add these clients' updates to the single learner's sum. Return the bytes of one."""

        def one(trained: Tensors, start: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
            return self.update(
                trained, replace(self.context, start=start, state=state, steps=steps), lacking
            )

        given = self.trained(), self.context.start, self.context.state
        own = [{name: t[clients] for name, t in tensors.items()} for tensors in given]
        sent, state = (vmap(one) if self.stateful else one)(*own)
        if self.stateful:
            self.single.states.put(self.names[clients], state)
        weights, total = torch.from_numpy(shares), {}
        for name, tensor in sent.items():
            values = tensor if tensor.is_floating_point() else tensor.double()
            summed = weights.to(values)[None] @ _flipped(values).reshape(len(values), -1)
            total[name] = _flipped(summed.view(1, *values.shape[:0:-1]))[0].contiguous()
        self.single.total.add(total)
        return size_in_bytes(sent) // len(shares)

    def norm_of(self, grads: list[Tensor]) -> Tensor:
        norms = [torch.linalg.vector_norm(_flipped(g).reshape(len(g), -1), dim=1) for g in grads]
        return torch.linalg.vector_norm(torch.stack(norms), dim=0)


def _flipped(stacked: Tensor) -> Tensor:
    """Each client's axes in reverse order.

    A stack lies in memory that way, since that is how a linear layer's gradient arrives: any other
    layout would cost a copy as slow as the step.
    """
    return stacked if stacked.ndim < 3 else stacked.permute(0, *range(stacked.ndim - 1, 0, -1))
