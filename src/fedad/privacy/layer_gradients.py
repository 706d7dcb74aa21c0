"""Each person's gradient norm for a layer, from its inputs and its outputs' gradients.

A weight's gradient is a sum of outer products over a person's positions. Where that is cheaper,
its norm comes from two small Gram matrices, and it is never formed for one person (Bu et al. 2023).
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedad.models.heads import LinearPerImage

_CONVOLUTIONS = (nn.Conv2d, nn.Conv3d)
_NORMS = (nn.BatchNorm2d, nn.BatchNorm3d, nn.GroupNorm, nn.LayerNorm)
# Gram matrices lose a small sum of large terms to rounding. This much of the terms is added back.
_ROUNDING, _UNDERFLOW = 1e-6, 1e-12


class Formed:
    """A parameter's gradient for each person, along the first axis."""

    def __init__(self, gradients: Tensor) -> None:
        self.gradients = gradients.flatten(1)

    def squared_norms(self) -> Tensor:
        return torch.linalg.vector_norm(self.gradients, dim=1).square_()

    def weighted_sum(self, factors: Tensor, all_finite: bool) -> Tensor:
        return factors @ (self.gradients if all_finite else _finite(self.gradients))


class Factored:
    """A weight's gradients as `outputs`' @ `inputs`, both shaped (people, positions, width)."""

    def __init__(self, inputs: Tensor, outputs: Tensor) -> None:
        self.inputs, self.outputs = inputs, outputs

    def squared_norms(self) -> Tensor:
        inputs, outputs = self.inputs, self.outputs
        lengths = [torch.linalg.vector_norm(t, dim=2).add_(_UNDERFLOW) for t in (inputs, outputs)]
        largest = lengths[0].mul_(lengths[1]).sum(dim=1).square_()
        if inputs.shape[1] == 1:
            return largest
        exact = (inputs @ inputs.mT).mul_(outputs @ outputs.mT).sum(dim=(1, 2))
        return exact.clamp_min_(0).add_(largest, alpha=_ROUNDING)

    def weighted_sum(self, factors: Tensor, all_finite: bool) -> Tensor:
        inputs, outputs = (t if all_finite else _finite(t) for t in (self.inputs, self.outputs))
        return ((outputs * factors[:, None, None]).flatten(0, 1).T @ inputs.flatten(0, 1)).flatten()


def is_supported(layer: Any) -> bool:
    if type(layer) in _CONVOLUTIONS:
        return layer.groups == 1 and layer.padding_mode == "zeros" and type(layer.padding) is tuple
    return type(layer) in (nn.Linear, LinearPerImage, *_NORMS)


def flatten(tensor: Tensor) -> Tensor:
    """A parameter's values in the order used here, in which a kernel's channels come last."""
    return (tensor.movedim(1, -1) if tensor.ndim > 3 else tensor).flatten()


def unflatten(values: Tensor, like: Tensor) -> Tensor:
    if like.ndim > 3:
        return values.view(like.movedim(1, -1).shape).movedim(-1, 1)
    return values.view(like.shape)


def of_layer(
    layer: Any, inputs: Tensor, outputs: Tensor, people: int, views: int
) -> Iterator[tuple[Tensor, Formed | Factored]]:
    """The gradients of each of the layer's trained parameters.

    `outputs` is the loss's gradient at the layer's output. The first axis runs over `views` of
    the images, then over `people`, and then over each person's samples.
    """

    def by_person(values: Tensor, width: int) -> Tensor:
        if views > 1:
            values = values.unflatten(0, (views, people, -1)).transpose(0, 1)
        return values.reshape(people, -1, width)

    if isinstance(layer, LinearPerImage):
        outputs = by_person(outputs, outputs.shape[1])
        yield layer.bias, Formed(outputs.sum(dim=1))
        for own, part in zip(layer.weight, inputs.chunk(len(layer.weight), dim=1), strict=True):
            yield own, Factored(by_person(part, part.shape[1]), outputs)
        return
    weight, bias, width = layer.weight, layer.bias, layer.weight.numel()
    channels_first = not isinstance(layer, nn.Linear | nn.LayerNorm)
    is_norm = isinstance(layer, _NORMS)
    outputs = outputs.movedim(1, -1) if channels_first else outputs
    outputs = by_person(outputs, width if is_norm else len(weight))
    if bias is not None and bias.requires_grad:
        yield bias, Formed(outputs.sum(dim=1))
    if not weight.requires_grad:
        return
    if is_norm:
        yield weight, Formed((by_person(_normalized(layer, inputs), width) * outputs).sum(dim=1))
        return
    inputs = by_person(_patches(layer, inputs) if channels_first else inputs, width // len(weight))
    positions = inputs.shape[1]
    if positions == 1 or positions * (inputs.shape[2] + outputs.shape[2]) < width:
        yield weight, Factored(inputs, outputs)
    else:
        yield weight, Formed(outputs.mT @ inputs)


def _patches(layer: Any, inputs: Tensor) -> Tensor:
    """A view shaped (samples, *positions, *kernel, channels)."""
    padding = [side for pad in reversed(layer.padding) for side in (pad, pad)]
    patches = (functional.pad(inputs, padding) if any(padding) else inputs).movedim(1, -1)
    windows = zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)
    for axis, (size, stride, dilation) in enumerate(windows, start=1):
        patches = patches.unfold(axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
    return patches.movedim(inputs.ndim - 1, -1)


def _normalized(layer: Any, inputs: Tensor) -> Tensor:
    """What a normalisation multiplies by its weight, with the channels last."""
    if isinstance(layer, nn.LayerNorm):
        return functional.layer_norm(inputs, layer.normalized_shape, eps=layer.eps)
    if isinstance(layer, nn.GroupNorm):
        return functional.group_norm(inputs, layer.num_groups, eps=layer.eps).movedim(1, -1)
    statistics = layer.running_mean, layer.running_var
    return functional.batch_norm(inputs, *statistics, eps=layer.eps).movedim(1, -1)


def _finite(values: Tensor) -> Tensor:
    """A person whose factor is 0 may hold NaN, and 0 times NaN is not 0."""
    return values.nan_to_num(0.0, 0.0, 0.0)
