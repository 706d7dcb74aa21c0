"""A data set's arrays, kept where batches are quickest to draw from."""

import mmap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedad.data.features import TableEncoder
from fedad.data.pixels import Pixels
from fedad.models.tensors import Tensors
from fedad.training.sampler import Sampler
from fedad.training.settings import BatchSettings

_HOST_RESIDENT_BYTES = 256 * 2**20
_GPU_RESIDENT_SHARE = 0.4  # of the free memory; the rest is for activations
_INFERENCE_VALUES = {"cpu": 2**20, "cuda": 2**23}  # per batch


@dataclass(frozen=True)
class Arrays:
    """What a model reads, with a row per scan. `pictures` is shaped like `Pixels.array`."""

    has_image: np.ndarray
    pictures: np.ndarray | None = None
    kind: str = "image"  # or, after frozen stages, pooled "features" or packed "activations"
    table: np.ndarray | None = None
    each_image: np.ndarray | None = None  # `has_image` for each of several: (rows, images)
    has_table: np.ndarray | None = None
    # Only training needs these.
    targets: np.ndarray | None = None
    person: np.ndarray | None = None  # a number per person
    strata: np.ndarray | None = None  # the groups that oversampling evens out
    unpack: Callable[[Tensor], Tensors] | None = None  # from "activations" to a batch's entries
    # A picture that was cached past the cut would have sent this many more bytes across it.
    uncounted_bytes: int = 0

    @classmethod
    def of(
        cls,
        has_image: np.ndarray,
        pixels: Pixels | None,
        features: pd.DataFrame,
        encoder: TableEncoder | None,
    ) -> Self:
        """The inputs of a model that reads `pixels`, and `features` if it has an `encoder`."""
        if encoder and features.columns.empty:  # data without a table
            features = pd.DataFrame(np.nan, range(len(has_image)), list(encoder.columns))
        return cls(
            has_image=has_image,
            pictures=pixels.array if pixels else None,
            each_image=pixels.present if pixels else None,
            table=encoder.transform(features) if encoder else None,
            has_table=encoder.present(features) if encoder else None,
        )

    @property
    def present(self) -> np.ndarray:
        """Which images each row has, shaped (rows, images)."""
        return self.has_image[:, None] if self.each_image is None else self.each_image

    def __len__(self) -> int:
        return len(self.has_image)

    @property
    def sample_shape(self) -> tuple[int, ...]:
        """One sample in a batch: (channels, *sides) of an image, or the width of its features."""
        assert self.pictures is not None
        shape = self.pictures.shape[2:]
        is_colour = len(shape) > 2 and shape[0] == 3  # no image is only 3 pixels high
        has_channels = is_colour or self.each_image is not None
        return (1, *shape) if self.kind == "image" and not has_channels else shape


class BatchLoader:
    """Serves batches of samples. A sample is one slice of one row.

    A batch has its samples' `person` and `targets`, and the inputs that `Network` describes.
    The pictures live on the device if they fit. Otherwise they stay in their memory-mapped file.
    """

    def __init__(self, arrays: Arrays, device: torch.device) -> None:
        self.arrays = arrays
        self.device = device
        person = np.arange(len(arrays)) if arrays.person is None else arrays.person
        self.columns = {"person": torch.tensor(person, device=device)}
        if arrays.targets is not None:
            self.columns["targets"] = torch.tensor(arrays.targets, device=device)
        if arrays.table is not None:
            self.columns["table"] = torch.tensor(arrays.table, device=device)
        if arrays.has_table is not None and not arrays.has_table.all():
            self.columns["has_table"] = torch.tensor(arrays.has_table, device=device).float()
        if arrays.pictures is not None and not arrays.present.all():
            present = torch.tensor(arrays.present, device=device)
            self.columns["has_image"] = present.squeeze(1).float()
        self.slices = 1 if arrays.pictures is None else arrays.pictures.shape[1]
        self.resident = None
        if arrays.pictures is not None and arrays.pictures.nbytes <= _resident_limit(device):
            self.resident = torch.from_numpy(arrays.pictures).flatten(0, 1).to(device)

    def sampler(self, clients: Sequence[np.ndarray], settings: BatchSettings) -> Sampler:
        """What draws the training batches of clients with these rows."""
        has_image = self.arrays.has_image & (self.arrays.pictures is not None)
        return Sampler(clients, settings, has_image, self.arrays.strata, self.slices)

    def training_batches(
        self, rows: np.ndarray, settings: BatchSettings, seed: int
    ) -> Iterator[Tensors]:
        """All the batches of one client's round."""
        sampler = self.sampler([rows], settings)
        drawn, pictured = sampler.draw(np.array([0]), np.array([seed])), sampler.pictured_count[0]
        for step, size in enumerate(drawn.sizes[0]):
            at = (0, step, slice(size))
            yield self.gather(drawn.rows[at], drawn.pictures[at] if pictured else None)

    def inference_batches(self, rows: np.ndarray) -> Iterator[Tensors]:
        """Every slice of `rows`, in order."""
        pictured = self.arrays.pictures is not None and self.arrays.has_image[rows].any()
        return self.in_order(self.pictures_of(rows), bool(pictured))

    def pictures_of(self, rows: np.ndarray) -> np.ndarray:
        return (rows[:, None] * self.slices + np.arange(self.slices)).ravel()

    def in_order(self, pictures: np.ndarray, pictured: bool = True) -> Iterator[Tensors]:
        """Batches of these samples for inference. Unless `pictured`, without their images."""
        stored = self.arrays.pictures
        values = 1 if stored is None else stored[0, 0].size
        size = max(1, min(_INFERENCE_VALUES[self.device.type] // values, 4096))
        for start in range(0, len(pictures), size):
            own = pictures[start : start + size]
            yield self.gather(own // self.slices, own if pictured else None)

    def gather(self, rows: np.ndarray, pictures: np.ndarray | None) -> Tensors:
        """The batch of these rows and pictures (row * slices + slice), in the shape of `rows`."""
        chosen = self._upload(torch.from_numpy(rows.ravel()))
        batch = {name: column.index_select(0, chosen) for name, column in self.columns.items()}
        if pictures is not None:
            indices = pictures.ravel()
            values = (
                self._read(indices)
                if self.resident is None
                else self.resident.index_select(0, self._upload(torch.from_numpy(indices)))
            ).float()
            values, unpack = values.view(-1, *self.arrays.sample_shape), self.arrays.unpack
            batch |= unpack(values) if unpack else {self.arrays.kind: values}
        if rows.ndim > 1:
            batch = {name: values.unflatten(0, rows.shape) for name, values in batch.items()}
        return batch

    def _read(self, indices: np.ndarray) -> Tensor:
        pictures = self.arrays.pictures
        assert pictures is not None
        chosen = np.asarray(pictures[np.divmod(indices, self.slices)])
        if isinstance(pictures.base, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            # Hand the pages back to the file cache, or the process grows with the cohort.
            pictures.base.madvise(mmap.MADV_DONTNEED)
        return self._upload(torch.from_numpy(chosen))

    def _upload(self, tensor: Tensor) -> Tensor:
        """Only a copy from pinned memory lets the host run ahead of the GPU."""
        if self.device.type == "cpu":
            return tensor
        return tensor.pin_memory().to(self.device, non_blocking=True)


def _resident_limit(device: torch.device) -> float:
    if device.type == "cpu":
        return _HOST_RESIDENT_BYTES
    return torch.cuda.mem_get_info(device)[0] * _GPU_RESIDENT_SHARE
