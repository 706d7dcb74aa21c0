"""The centre and the scale of image features, from public images and a few noisy sums.

A noisy mean and deviation for each of hundreds of features would be mostly noise. So made-up
images give a first guess, and each sum corrects it as far as it stands out from its noise.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from fedad.models.network import Network
from fedad.models.tensors import Tensors
from fedad.privacy.accounting import CENTERING_STEPS
from fedad.privacy.mechanism import clip_rows

# Asks for a step with a `center` and a `scale`. It gives the noisy mean row and its standard error.
Ask = Callable[[int, Tensors], tuple[Tensor, float]]

_DIRECTION, _LENGTH = 0.95, 0.3  # each part's weight in a row, whose length stays below 1
_OCTAVES = 1.5  # how far from 1 a length is told apart
_REFERENCE_VALUES = 2**20


def rows(features: Tensor, present: Tensor, center: Tensor, scale: Tensor) -> Tensor:
    """For each sample: its clipped offset from the centre, and that offset's log length.

    `present` says which of its images each sample has.
    """
    offsets = (features.double() - center) / scale
    offsets *= present.repeat_interleave(len(center) // present.shape[1], dim=1)
    octaves = offsets.norm(dim=1, keepdim=True).log2() / _OCTAVES
    return torch.cat([_DIRECTION * clip_rows(offsets), _LENGTH * octaves.clamp(-1, 1)], dim=1)


def estimate(network: Network, ask: Ask, length: float) -> Tensors:
    """The head's constants, under which a typical sample's features are about `length` long."""
    reference = _reference_features(network)
    center = reference.mean(dim=0)
    size = reference.square().mean(dim=0).sqrt()
    scale = size + size.mean() + 1e-12  # these images leave some features silent
    scale *= 0.6 * (size / scale).norm().clamp_min(1e-12)
    basis = torch.linalg.qr((reference / scale).T).Q
    for step in range(CENTERING_STEPS):
        mean, error = ask(step, {"center": center, "scale": scale})
        offset, error = mean[:-1] / _DIRECTION, error / _DIRECTION
        along = basis @ (basis.T @ offset)
        shift = _shrunk(along, basis.shape[1], error)
        shift += _shrunk(offset - along, len(offset) - basis.shape[1], error)
        trust = 1 / (1 + (2 * error / _LENGTH) ** 2)
        radius = 2 ** (_OCTAVES * trust * (mean[-1] / _LENGTH).clamp(-1, 1))
        shift *= radius.clamp_min(1)
        center = center + shift * scale
        scale = scale * (radius**2 - shift.norm() ** 2).clamp_min(radius**2 / 9).sqrt()
    return {"head.center": center.float(), "head.scale": (scale / length).float()}


def _shrunk(noisy: Tensor, dimensions: int, error: float) -> Tensor:
    """The James-Stein estimate."""
    return noisy * (1 - dimensions * error**2 / (noisy.square().sum() + 1e-30)).clamp_min(0)


@torch.no_grad()
def _reference_features(network: Network) -> Tensor:
    """The features of cloudy grey images, which have detail at every size as real ones do."""
    channels, *sides = network.settings.sample_shape
    count = min(16, max(2, _REFERENCE_VALUES // int(torch.tensor(sides).prod())))
    generator, mode = torch.Generator().manual_seed(0), "trilinear" if sides[2:] else "bilinear"
    images = torch.zeros(count, 1, *sides)
    for cells in (2**power for power in range(1, min(sides).bit_length() - 1)):
        coarse = torch.randn(count, 1, *[cells] * len(sides), generator=generator)
        images += functional.interpolate(coarse, sides, mode=mode) / cells**0.5
    images = (0.5 + 0.25 * images / images.std()).clamp(0, 1).repeat_interleave(channels, dim=1)
    batch = {"image": images.to(network.head.center.device)}
    return network.eval().image_signals(batch)["features"].cpu().double()
