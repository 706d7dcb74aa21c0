"""Random flips, rotations, shifts, zooms and noise for a whole batch at once, in 2D or 3D."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fedad.config.schema import Augment


class Augmenter:
    """Gives each image its own random transform, in one resampling and without leaving the device.

    A flip swaps the left and right of a picture, or of the head in a volume.
    """

    def __init__(self, settings: Augment, sides: Sequence[int], generator: torch.Generator) -> None:
        self.settings = settings
        self.generator = generator
        # Sampling grids list the axes from the last to the first.
        lengths = torch.tensor(sides[::-1], dtype=torch.float32, device=generator.device)
        self.aspect = lengths[None, :] / lengths[:, None]
        self.identity = torch.eye(len(sides), device=generator.device)
        self.mirrored_axis = self.identity[0 if len(sides) == 2 else -1]
        self.centres = [(2 * torch.arange(n, device=generator.device) + 1) / n - 1 for n in sides]

    def __call__(self, images: Tensor) -> Tensor:
        settings, count, axes = self.settings, len(images), len(self.identity)

        # Rodrigues' formula, about an axis in a uniformly random direction.
        spin = self._normal(count, axes, axes)
        spin = spin - spin.mT
        spin = spin * (2 / spin.square().sum((1, 2), keepdim=True).clamp_min(1e-30)).sqrt()
        angle = self._within(math.radians(settings.rotate), count, 1, 1)
        rotation = self.identity + angle.sin() * spin + (1 - angle.cos()) * (spin @ spin)

        flipped = self._within(0.5, count, 1, 1) + 0.5 < settings.flip
        mirror = 1 - 2 * flipped * self.mirrored_axis
        linear = rotation * mirror * self.aspect / (1 + self._within(settings.zoom, count, 1, 1))
        shift = self._within(2 * settings.shift, count, axes, 1)  # a side spans -1 to 1

        moved = functional.grid_sample(images, self._grid(linear, shift), align_corners=False)
        return moved.add_(self._normal(*images.shape), alpha=settings.noise)

    def _grid(self, linear: Tensor, shift: Tensor) -> Tensor:
        """`affine_grid`, an axis at a time, which spares it a matrix product per pixel."""
        grid = shift.flatten()
        for centres, column in zip(self.centres, reversed(linear.unbind(2)), strict=True):
            steps = column.reshape(-1, *[1] * grid.ndim) * centres
            grid = grid.unsqueeze(-1) + steps
        return grid.unflatten(0, linear.shape[:2]).movedim(1, -1)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.generator.device)

    def _within(self, bound: float, *shape: int) -> Tensor:
        values = torch.empty(shape, device=self.generator.device)
        return values.uniform_(-bound, bound, generator=self.generator)
