"""A Dataset over decoded images in memory, with a transform per sample, and an oversampler."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional
from torch.utils.data import Dataset, Sampler
from torchvision import transforms

MEAN, DEVIATION = 0.449, 0.226


class Scans(Dataset):
    def __init__(self, arrays: Mapping[str, np.ndarray], augment: dict[str, Any] | None) -> None:
        self.arrays = arrays
        self.augment = augment if augment and augment["enabled"] else None
        volumes = "images" in arrays and arrays["images"].ndim == 4
        self.transform = partial(_volume, self.augment) if volumes else _picture(self.augment)

    def __getitem__(self, row: int) -> tuple[dict[str, Tensor], int]:
        inputs = {}
        if "images" in self.arrays:
            image = self.transform(self.arrays["images"][row])
            if self.augment:
                image += self.augment["noise"] * torch.randn_like(image)
            inputs["image"] = image.sub_(MEAN).div_(DEVIATION)
        if "table" in self.arrays:
            inputs["table"] = torch.from_numpy(self.arrays["table"][row])
        return inputs, int(self.arrays["labels"][row])


class Oversampler(Sampler[int]):
    """Every row once, and rarer classes' rows again until all classes are equally common."""

    def __init__(self, rows: np.ndarray, labels: np.ndarray) -> None:
        self.groups = [rows[labels[rows] == label] for label in np.unique(labels[rows])]
        self.random = np.random.default_rng(0)

    def __iter__(self) -> Iterator[int]:
        largest = max(map(len, self.groups))
        repeats = [self.random.choice(group, largest - len(group)) for group in self.groups]
        return iter(self.random.permutation(np.concatenate([*self.groups, *repeats])).tolist())


def _picture(augment: dict[str, Any] | None) -> Callable[[np.ndarray], Tensor]:
    steps: list[Callable[..., Any]] = [Image.fromarray]
    if augment:
        steps += [
            transforms.RandomHorizontalFlip(augment["flip"]),
            transforms.RandomAffine(
                augment["rotate"],
                translate=(augment["shift"], augment["shift"]),
                scale=(1 - augment["zoom"], 1 + augment["zoom"]),
                interpolation=transforms.InterpolationMode.BILINEAR,
            ),
        ]
    return transforms.Compose([*steps, transforms.ToTensor()])


def _volume(augment: dict[str, Any] | None, voxels: np.ndarray) -> Tensor:
    """torchvision has no 3D transforms, so this resamples once with PyTorch."""
    volume = torch.from_numpy(voxels)[None] / 255
    if not augment:
        return volume
    if torch.rand(()) < augment["flip"]:
        volume = volume.flip(1)
    angle, zoom, *shift = (2 * torch.rand(5) - 1).tolist()
    axis = functional.normalize(torch.randn(1, 3)) * angle * math.radians(augment["rotate"])
    rotation = torch.linalg.matrix_exp(torch.linalg.cross(torch.eye(3), axis))
    offset = 2 * augment["shift"] * torch.tensor(shift)[:, None]
    affine = torch.cat([rotation / (1 + zoom * augment["zoom"]), offset], dim=1)
    grid = functional.affine_grid(affine[None], [1, *volume.shape], align_corners=False)
    return functional.grid_sample(volume[None], grid, align_corners=False)[0]
