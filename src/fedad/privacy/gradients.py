"""The sum of people's clipped gradients. A person's is the mean over their scans and slices."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from fedad.config.privacy import Privacy
from fedad.models.network import Network
from fedad.models.tensors import Tensors
from fedad.privacy import layer_gradients, mechanism
from fedad.privacy.layer_gradients import flatten, unflatten
from fedad.training.recipe import Loss


class PersonGradients:
    """Gives flat vectors over the network's trained parameters, which one person moves by `clip`.

    The trunk's part is shrunk by `trunk_scale` before clipping, and again after the noise. Its
    many weights would otherwise use up the bound, and the noise would erase what they know.
    """

    def __init__(self, network: Network, loss: Loss, privacy: Privacy) -> None:
        self.network, self.loss, self.clip = network, loss, privacy.clip
        named = {name: p for name, p in network.named_parameters() if p.requires_grad}
        self.parameters = list(named.values())
        self.sizes = [parameter.numel() for parameter in self.parameters]
        self.scales = [privacy.trunk_scale if n.startswith("images.") else 1.0 for n in named]
        self._positions = {id(parameter): i for i, parameter in enumerate(self.parameters)}
        backbone = network.backbone
        views = network.settings.images * (1 + backbone.mirror) * (1 + backbone.both_polarities)
        owners = {name.rpartition(".")[0].removesuffix(".weight") for name in named}
        self._views = {
            network.get_submodule(path): views if path.startswith("images.") else 1
            for path in owners
        }

    def zeros(self) -> Tensor:
        return self.parameters[0].new_zeros(sum(self.sizes))

    def add_alone(self, total: Tensor, batches: Iterable[Tensors], samples: int) -> None:
        """Add one person, whose `samples` come in `batches`. This is right for any network."""
        own = self.zeros()
        for batch in batches:
            targets = batch["targets"]
            loss = self.loss(self.network(batch), targets).mean() * len(targets) / samples
            found = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
            for part, gradient, scale in zip(
                own.split(self.sizes), found, self.scales, strict=True
            ):
                part.add_(flatten(gradient), alpha=scale)
        total += mechanism.clip_rows(own[None].double(), self.clip)[0]

    def add_together(self, total: Tensor, batch: Tensors, people: int) -> None:
        """Add `people` with equally many samples each, in one pass. See `can_batch`."""
        calls: list[tuple[Any, Tensor, Any]] = []

        def note(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            # The edge, since a later in-place activation would take the tensor's own place.
            calls.append((layer, inputs[0].detach(), get_gradient_edge(output)))

        hooks = [layer.register_forward_hook(note) for layer in self._views]
        try:
            losses = self.loss(self.network(batch), batch["targets"])
        finally:
            for hook in hooks:
                hook.remove()
        edges, weights = (
            [call[2] for call in calls],
            torch.full_like(losses, people / losses.numel()),
        )
        outputs = torch.autograd.grad(losses, edges, weights, allow_unused=True)
        with torch.no_grad():
            found = [
                (self._positions[id(parameter)], gradients)
                for (layer, inputs, _), output in zip(calls, outputs, strict=True)
                if output is not None
                for parameter, gradients in layer_gradients.of_layer(
                    layer, inputs, output, people, self._views[layer]
                )
            ]
            squares = losses.new_zeros(people)
            for position, gradients in found:
                squares.add_(gradients.squared_norms(), alpha=self.scales[position] ** 2)
            factors = mechanism.clip_factors(squares.sqrt_(), self.clip)
            all_finite, parts = bool(factors.all()), total.split_with_sizes(self.sizes)
            for position, gradients in found:
                summed = gradients.weighted_sum(factors, all_finite)
                parts[position].add_(summed, alpha=self.scales[position])

    def can_batch(self, random_batch: Callable[[], Tensors]) -> bool:
        """Whether `add_together` knows every trained layer, and agrees with `add_alone`.

        A network may reorder its samples or use a weight outside its layer, so it is tried on
        a batch of two random samples.
        """
        if not all(map(layer_gradients.is_supported, self._views)):
            return False
        if not any(p.requires_grad for p in self.network.images.parameters()):
            return True
        clip, batch = self.clip, random_batch()
        blank = [parameter.detach() for parameter in self.parameters if not parameter.any()]
        for parameter in blank:  # zeros would hide the gradients of the layers before them
            parameter.normal_(std=0.01)
        together, alone, self.clip = self.zeros(), self.zeros(), 1e-6
        try:
            self.add_together(together, batch, people=2)
            for person in range(2):
                self.add_alone(alone, [{name: t[person::2] for name, t in batch.items()}], 1)
        except RuntimeError:  # a layer's first axis does not run over the samples
            return False
        finally:
            self.clip = clip
            for parameter in blank:
                parameter.zero_()
        pairs = zip(together.split(self.sizes), alone.split(self.sizes), strict=True)
        floor = 1e-5 * alone.norm()
        return all((ours - right).norm() <= 0.01 * right.norm() + floor for ours, right in pairs)

    def apply(self, noisy_mean: Tensor) -> None:
        """Make a noisy vector the parameters' gradients."""
        parts = noisy_mean.split_with_sizes(self.sizes)
        for parameter, part, scale in zip(self.parameters, parts, self.scales, strict=True):
            gradient = unflatten(part if scale == 1 else part.mul_(scale), parameter)
            if gradient.stride() != parameter.stride():  # a fused optimizer needs the same layout
                gradient = torch.empty_like(parameter).copy_(gradient)
            parameter.grad = gradient
