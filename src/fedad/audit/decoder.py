"""A small network that learns to turn activations back into images, in 2D or 3D."""

import copy
import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedad.models.tensors import place
from fedad.training.hardware import Hardware

_PIXELS_PER_STEP = 4 * 224**2
_BATCH = (2, 16)  # the least and the most
# Channels by how many pixels lie between two positions. The finest maps cost most.
_WIDTHS = {4: 48, 8: 96, 16: 128, 32: 128}
_FINEST = min(_WIDTHS)
_ADAM_RATE, _MUON_RATE = 6e-3, 5e-2
_CHECKS = 5


class Pairs(NamedTuple):
    maps: Tensor  # (samples, channels, *small sides)
    images: Tensor  # (samples, colours, *sides)


class Decoder(nn.Module):
    """Predicts how an image differs from the mean image, which is thus where training starts.

    It works on coarse grids only, and writes a patch of 4 pixels a side from each position.
    """

    mean: Tensor
    center: Tensor
    scale: Tensor

    def __init__(self, known: Pairs) -> None:
        super().__init__()
        channels, *small = known.maps.shape[1:]
        self.sides = known.images.shape[2:]
        axes = len(small)
        conv = getattr(nn, f"Conv{axes}d")
        spread = getattr(nn, f"ConvTranspose{axes}d")
        norm = getattr(nn, f"BatchNorm{axes}d")
        within = (0, *range(2, 2 + axes))
        variance, center = torch.var_mean(known.maps[:64].float(), within, keepdim=True)
        self.register_buffer("center", center)
        # The floor keeps a channel that is nearly dead here from exploding on another image.
        self.register_buffer("scale", (variance + 0.1 * variance.mean() + 1e-12).sqrt())
        self.register_buffer("mean", mean_image(known.images))

        def block(width: int) -> nn.Module:
            return nn.Sequential(
                *(conv(width, width, 3, padding=1, bias=False), norm(width), nn.ReLU()),
                conv(width, width, 3, padding=1),
            )

        coarsest = next(s for s in _WIDTHS if max(self.sides) // s <= max(small))
        self.strides = [stride for stride in reversed(_WIDTHS) if stride <= coarsest]
        widths = [_WIDTHS[stride] for stride in self.strides]
        finer = (spread(a, b, 2, 2) for a, b in pairwise(widths))
        self.entries = nn.ModuleList([conv(channels, widths[0], 1), *finer])
        self.blocks = nn.ModuleList(map(block, widths))
        # Heads are aligned, so a position says much about what to expect there.
        self.places = nn.ParameterList(
            torch.zeros(1, _WIDTHS[stride], *(math.ceil(side / stride) for side in self.sides))
            for stride in self.strides
        )
        self.last = block(widths[-1])
        self.patches = conv(widths[-1], known.images.shape[1] * _FINEST**axes, 3, padding=1)
        for parameter in self.patches.parameters():
            nn.init.zeros_(parameter)

    def forward(self, maps: Tensor) -> Tensor:
        values = (maps - self.center.to(maps.dtype)) / self.scale.to(maps.dtype)
        for entry, position, block in zip(self.entries, self.places, self.blocks, strict=True):
            values = fit(entry(values), position.shape[2:])
            values = values + position.to(values.dtype)
            values = values + block(values)
        patches = self.patches(values + self.last(values))
        return self.mean + 0.1 * fit(_assemble(patches), self.sides).float()


def mean_image(images: Tensor) -> Tensor:
    return images.mean(dim=0, keepdim=True, dtype=torch.float32)


def fit(maps: Tensor, sides: Sequence[int]) -> Tensor:
    """Crop or pad the far edges, where strides that do not divide a side leave a difference."""
    gaps = [want - have for want, have in zip(sides, maps.shape[2:], strict=True)]
    return functional.pad(maps, [n for gap in gaps[::-1] for n in (0, gap)]) if any(gaps) else maps


def on_grid(maps: Tensor, sides: Sequence[int]) -> Tensor:
    """Maps of any stride over an image of `sides`, on the nearest of the decoder's finer grids.

    Positions finer than its finest grid are folded into channels, so that none is lost.
    """
    grids = [[math.ceil(side / stride) for side in sides] for stride in reversed(_WIDTHS)]
    grid = next((grid for grid in grids if grid[-1] >= maps.shape[-1]), grids[-1])
    fold = math.ceil(maps.shape[-1] / grid[-1])
    maps = functional.interpolate(maps, [side * fold for side in grid], mode="nearest-exact")
    split = maps.reshape(*maps.shape[:2], *(n for side in grid for n in (side, fold)))
    within, between = range(3, split.ndim, 2), range(2, split.ndim, 2)
    return split.permute(0, 1, *within, *between).reshape(len(maps), -1, *grid)


def _assemble(patches: Tensor) -> Tensor:
    """`pixel_shuffle` for any number of axes."""
    count, _, *grid = patches.shape
    axes = len(grid)
    order = [place for axis in range(2, axes + 2) for place in (axes + axis, axis)]
    interleaved = patches.unflatten(1, (-1, *[_FINEST] * axes)).permute(0, 1, *order)
    return interleaved.reshape(count, -1, *(side * _FINEST for side in grid))


class _Muon:
    """Orthogonalised momentum for the filters (Jordan et al. 2024), and Adam for the rest.

    In a few hundred steps it restores far more than Adam alone. PyTorch's Muon takes no filters,
    and computes in bf16 even where that is slow.
    """

    def __init__(self, decoder: Decoder, dtype: torch.dtype) -> None:
        self.dtype = dtype
        named = dict(decoder.named_parameters())
        filters = [p for name, p in named.items() if name.endswith("weight") and p.ndim > 1]
        self.momenta = {weight: torch.zeros_like(weight) for weight in filters}
        rest = [parameter for parameter in named.values() if parameter not in self.momenta]
        self.adam = torch.optim.Adam(rest, betas=(0.9, 0.95), fused=True)

    @torch.no_grad()
    def step(self, pace: float) -> None:
        for weight, momentum in self.momenta.items():
            assert weight.grad is not None
            update = weight.grad.lerp(momentum.lerp_(weight.grad, 0.1), 0.9).flatten(1)
            update = (update / (update.norm() + 1e-7)).to(self.dtype)
            for _ in range(5):  # Newton-Schulz
                gram = update @ update.T
                update = 3.4445 * update + (2.0315 * gram @ gram - 4.775 * gram) @ update
            weight.sub_(update.view(weight.shape), alpha=pace * _MUON_RATE)
            weight.grad = None
        self.adam.param_groups[0]["lr"] = pace * _ADAM_RATE
        self.adam.step()
        self.adam.zero_grad()


def restore(
    known: Pairs,
    validation: Pairs,
    maps: Tensor,
    steps: int,
    seed: int,
    hardware: Hardware,
    advance: Callable[[], None] = lambda: None,
) -> Tensor:
    """Train on `known`, keep the decoder that does best on `validation`, and decode `maps`."""
    device = hardware.device
    reduced = hardware.precision == "bf16"  # fp16 would need its gradients scaled
    dtype = torch.bfloat16 if reduced else torch.float32
    size = min(max(_PIXELS_PER_STEP // known.images[0].numel(), _BATCH[0]), _BATCH[1])
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        decoder = Decoder(known)._apply(lambda tensor: place(tensor, device))
        epochs = math.ceil(steps * size / len(known.maps))
        order = torch.cat([torch.randperm(len(known.maps)) for _ in range(epochs)])
    optimizer = _Muon(decoder, dtype)

    def decode(batch: Tensor) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, reduced):
            return decoder(place(batch.to(dtype), device))

    @torch.no_grad()
    def decode_all(everything: Tensor) -> Tensor:
        decoder.eval()
        decoded = torch.cat([decode(batch).clamp(0, 1).cpu() for batch in everything.split(size)])
        decoder.train()
        return decoded

    least, best = math.inf, decoder.state_dict()
    for step, chosen in enumerate(order[: steps * size].view(steps, size), start=1):
        images = known.images[chosen].to(device, torch.float32)
        functional.l1_loss(decode(known.maps[chosen]), images).backward()
        optimizer.step(pace=min(20 * step, steps + 1 - step) / steps)
        if (steps - step) % math.ceil(steps / _CHECKS) == 0:
            error = (decode_all(validation.maps) - validation.images).abs().mean().item()
            if error < least:
                least, best = error, copy.deepcopy(decoder.state_dict())
        advance()
    decoder.load_state_dict(best)
    return decode_all(maps)
