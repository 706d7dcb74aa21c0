"""What a server receives from a finished run's client half, for images of each role."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from fedad.audit.decoder import Pairs, fit, on_grid
from fedad.config import STAGES
from fedad.data.dataset import Dataset
from fedad.errors import ConfigError, DataError
from fedad.models.split import SplitModel
from fedad.models.stages import LayerStages
from fedad.models.tensors import Tensors
from fedad.seeds import generator
from fedad.training.batches import Arrays, BatchLoader
from fedad.training.codec import ActivationCodec
from fedad.training.trained_model import TrainedModel

_MOST_IMAGES = {"train": 2048, "val": 64, "test": 256}
# The activations of one role at one cut are held in memory.
_MOST_BYTES = {"train": 2**30, "val": 2**27, "test": 2**29}


@dataclass(frozen=True)
class Images:
    """Single slices or volumes, with their people as numbers."""

    arrays: Arrays
    person: np.ndarray

    @property
    def pixels(self) -> Tensor:
        """(images, channels, *sides)"""
        return torch.from_numpy(self.arrays.pictures).view(-1, *self.arrays.sample_shape)

    @property
    def people(self) -> int:
        return len(np.unique(self.person))


class ActivationExtractor:
    """Draws the attacker's `known` and `validation` images and the `held_out` ones to restore.

    `cuts` are the network's cuts at which feature maps or patch tokens cross.
    """

    def __init__(self, model: TrainedModel, dataset: Dataset) -> None:
        self.config, self.network, self.hardware = model.config, model.network, model.hardware
        self.dataset = dataset
        self.table = model.encoder.transform(dataset.manifest.features) if model.encoder else None
        one = self._draw("train", 1)
        self.cuts = [cut for cut in self.network.cuts if self._has_positions(one, cut)]
        if not self.cuts:
            raise ConfigError(
                f"backbone={self.config.backbone.name} has no cut at which feature maps or patch "
                "tokens cross, and the audit's decoder needs them"
            )
        widest = max(self.pairs(one, cut).maps.nbytes for cut in self.cuts)
        self.known, self.validation, self.held_out = (
            self._draw(role, max(2, min(most, _MOST_BYTES[role] // widest)))
            for role, most in _MOST_IMAGES.items()
        )

    def pairs(self, images: Images, cut: str) -> Pairs:
        """All that crosses and comes from the image, as the channels of one map per image."""
        maps, done = None, 0
        for batch, signals in self._received(images, cut):
            joined = self._join(signals, len(batch["person"]))
            if maps is None:
                maps = joined.new_empty(len(images.person), *joined.shape[1:], device="cpu")
            maps[done : done + len(joined)] = joined
            done += len(joined)
        assert maps is not None
        return Pairs(maps, images.pixels)

    def embeddings(self, images: Images) -> Tensor | None:
        """The table branch's output, if it crosses. It is the same at every cut."""
        if self.table is None or self.config.u_shaped:
            return None
        return torch.cat(
            [sent["embedding"].cpu() for _, sent in self._received(images, STAGES[-1])]
        )

    @torch.no_grad()
    def _received(self, images: Images, cut: str) -> Iterator[tuple[Tensors, Tensors]]:
        model = SplitModel(self.network, cut, self.config.u_shaped)
        codec = ActivationCodec(self.config.quantize, self.hardware.dtype)
        loader = BatchLoader(images.arrays, self.hardware.device)
        for batch in loader.inference_batches(np.arange(len(images.person))):
            yield batch, codec.unpack(codec.pack(model.client_forward(batch)[0]))

    def _has_positions(self, images: Images, cut: str) -> bool:
        batch, signals = next(self._received(images, cut))
        grids = [trunk.grid(signals[name]) for name, trunk in self.network.trunks.items()]
        return all(grid is not None and grid.ndim == batch["image"].ndim for grid in grids)

    def _join(self, signals: Tensors, count: int) -> Tensor:
        maps, image_sides = [], self.network.settings.image_shape[1:]
        for name, trunk in self.network.trunks.items():
            grid = trunk.grid(signals[name])
            assert grid is not None
            aligned = isinstance(trunk.stages, LayerStages)  # its strides are the decoder's
            maps.append(grid if aligned else on_grid(grid, image_sides))
        sides = np.max([one.shape[2:] for one in maps], axis=0).tolist()
        # Trunks of one stride differ only at the far edges.
        maps = [
            fit(one, sides) if one.shape[-1] >= sides[-1] - 1 else interpolate(one, sides)
            for one in maps
        ]
        for name, means in signals.items():
            if name.rpartition(".")[0] in self.network.trunks:
                spread = means.to(maps[0].dtype).view(*means.shape, *[1] * len(sides))
                maps.append(spread.expand(-1, -1, *sides))
        # An image's negative, if it is sent too, follows in the second half of the batch.
        return torch.cat(torch.cat(maps, dim=1).split(count), dim=1)

    def _draw(self, role: str, most: int) -> Images:
        """A seeded sample that takes an image of every person before a second of any."""
        assert self.dataset.pixels is not None
        pictures, rows = self.dataset.pixels.array, self.dataset.cohort.rows
        has_image = self.dataset.manifest.rows["image"] != ""
        pictured = rows[(rows["role"] == role) & has_image].sort_values("image")
        if pictured.empty:
            raise DataError(f"Nobody with the role '{role}' has an image, and the audit needs some")
        samples = pictured.loc[pictured.index.repeat(pictures.shape[1]), ["subject"]]
        samples["slice"] = np.tile(np.arange(pictures.shape[1]), len(pictured))
        samples = samples.sample(frac=1, random_state=generator(self.config.seed, "privacy", role))
        samples["turn"] = samples.groupby("subject").cumcount().to_numpy()
        samples = samples.sort_values("turn", kind="stable").head(most)
        at = samples.index.to_numpy()
        arrays = Arrays(
            has_image=np.ones(len(at), bool),
            pictures=np.array(pictures[at, samples["slice"].to_numpy()])[:, None],
            table=None if self.table is None else self.table[at],
        )
        return Images(arrays, samples["subject"].factorize()[0])
