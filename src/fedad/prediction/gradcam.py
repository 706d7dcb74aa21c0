"""Grad-CAM (Selvaraju et al. 2017): where in an image the evidence for a class lies."""

import torch
from torch import Tensor
from torch.nn import functional

from fedad.config import STAGES
from fedad.models.network import Network
from fedad.models.tensors import Tensors


def evidence(network: Network, batch: Tensors, target: int) -> Tensor:
    """A map per image, of the image's size, for class `target` against the others.

    The head reads the spatial means of the pooled stages. Their gradients are Grad-CAM's channel
    weights, so nothing is propagated through a trunk. The maps of all trunks, pooled stages and
    polarities add up.
    """
    maps: Tensors = {}
    with torch.no_grad():
        signals = network.enter(batch)
        for stage in STAGES:
            signals = network.advance(signals, [stage])
            if stage in network.backbone.pool:
                suffix = "" if stage == STAGES[-1] else f".{stage}"
                maps |= {name + suffix: signals[name].float() for name in network.trunks}
    signals = {name: signal.float().requires_grad_() for name, signal in signals.items()}
    with torch.enable_grad():
        pooled = network.pool(signals)
        logits = network.head(pooled | network.table_signals(batch))
        margin = (logits[:, target] - logits.mean(dim=1)).sum()
        sources = [pooled["features"], *(signals[name] for name in maps)]
        overall, *gradients = torch.autograd.grad(margin, sources)

    count, _, *sides = batch["image"].shape
    # Standardised features count from their training mean, not from zero.
    heat = -(overall @ network.head.center).view(count, *[1] * len(sides))
    for values, gradient in zip(maps.values(), gradients, strict=True):
        weights = gradient.reshape(*gradient.shape[:2], -1).sum(dim=2)
        coarse = torch.einsum("bc,bc...->b...", weights, values.detach())
        mode = "bilinear" if len(sides) == 2 else "trilinear"
        fine = functional.interpolate(coarse[:, None], sides, mode=mode)
        heat = heat + fine.view(-1, count, *sides).sum(dim=0)
    return heat.relu()
