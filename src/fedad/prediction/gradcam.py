"""Grad-CAM (Selvaraju et al. 2017): where in an image the evidence for an output lies."""

import torch
from torch import Tensor
from torch.nn import functional

from fedad.config import STAGES
from fedad.errors import ConfigError
from fedad.models.network import Network, mirrored
from fedad.models.tensors import Tensors

_Source = tuple[Tensor, Tensor]  # (batch, channels, *sides) maps, and a weight for each channel


def evidence(network: Network, batch: Tensors, target: Tensor) -> Tensor:
    """A map per image, of the image's size, for the outputs weighted by `target`.

    The result is shaped (batch, images, *sides). The maps of all trunks, pooled stages and
    polarities add up. If the classifier reads a class token, the last patch tokens have no
    gradient, so those of stage3 take their place.
    """
    if network.backbone.grid > 1:
        return _by_cell(network, batch, target)
    found = _weighted_maps(network, batch, target, "stage4")
    if found is None and "stage3" in network.cuts:
        found = _weighted_maps(network, batch, target, "stage3")
    if found is None:
        raise ConfigError(
            f"--gradcam: backbone={network.backbone.name} has no feature maps or patch tokens "
            "through which everything passes"
        )
    sources, offset = found
    count, sides = offset.numel(), batch["image"].shape[2:]
    heat = offset.T.reshape(count, *[1] * len(sides))  # in the order of `Network.enter`
    for maps, weights in sources:
        coarse = torch.einsum("bc,bc...->b...", weights, maps)
        mode = "bilinear" if len(sides) == 2 else "trilinear"
        fine = functional.interpolate(coarse[:, None], sides, mode=mode)
        for number, view in enumerate(fine.split(count)):
            is_mirrored = network.backbone.mirror and number % 2
            heat = heat + (mirrored(view) if is_mirrored else view)[:, 0]
    return heat.unflatten(0, (network.settings.images, -1)).transpose(0, 1).relu()


def _by_cell(network: Network, batch: Tensors, target: Tensor) -> Tensor:
    """Under `backbone.grid` the head weighs each cell by itself, and knows no finer position."""
    with torch.no_grad():
        features = network.image_signals(batch)["features"].requires_grad_()
    with torch.enable_grad():
        margin = _margin(
            network.head({"features": features} | network.table_signals(batch)), target
        )
        (gradient,) = torch.autograd.grad(margin, features)
    count, _, *sides = batch["image"].shape
    parts = gradient * (features.detach() - network.head.center)
    grid = [network.backbone.grid] * len(sides)
    cells = parts.view(count, network.settings.images, -1, *grid).sum(dim=2)
    if network.backbone.mirror:  # a cell's features come from both sides
        cells = (cells + mirrored(cells)) / 2
    mode = "bilinear" if len(sides) == 2 else "trilinear"
    return functional.interpolate(cells, sides, mode=mode).relu()


def _margin(outputs: Tensor, target: Tensor) -> Tensor:
    return (outputs * target.to(outputs)).sum()


def _weighted_maps(
    network: Network, batch: Tensors, target: Tensor, last: str
) -> tuple[list[_Source], Tensor] | None:
    """The maps of `last` and of the pooled stages before it; None if one has no positions."""
    end = STAGES.index(last) + 1
    outputs: Tensors = {}
    with torch.no_grad():
        signals = network.enter(batch)
        for stage in STAGES[:end]:
            signals = network.advance(signals, [stage])
            if stage == last or stage in network.backbone.pool:
                suffix = "" if stage == last else f".{stage}"
                outputs |= {name + suffix: signals[name].float() for name in network.trunks}
    signals = {name: signal.detach().float().requires_grad_() for name, signal in signals.items()}
    with torch.enable_grad():
        pooled = network.pool(signals, STAGES[end:])
        margin = _margin(network.head(pooled | network.table_signals(batch)), target)
        inputs = [pooled["features"], *(signals[name] for name in outputs)]
        overall, *gradients = torch.autograd.grad(margin, inputs, allow_unused=True)

    sources = []
    for (name, output), gradient in zip(outputs.items(), gradients, strict=True):
        if gradient is None:  # a stage after the last pooled one
            continue
        trunk = network.trunks[name.partition(".")[0]]
        # An earlier stage reaches the head as its mean, whose gradient is the channel weights.
        maps, spread = (
            trunk.grid(output),
            gradient[..., None] if "." in name else trunk.grid(gradient),
        )
        if maps is None or spread is None or maps.ndim != batch["image"].ndim:
            return None
        if gradient.any() and not spread.any():
            return None
        sources.append((maps, spread.flatten(2).sum(dim=2)))
    # Standardised features count from their training mean, not from zero.
    by_image = (overall * network.head.center).unflatten(1, (network.settings.images, -1))
    return sources, -by_image.sum(dim=2)
