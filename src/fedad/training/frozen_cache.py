"""What a network's frozen stages make of each image, computed once and kept in the cache."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from fedad.console import progress, say
from fedad.data.cache import cache_root, cached_rows
from fedad.models.network import Network
from fedad.models.stages import PARTS
from fedad.models.tensors import Tensors, prefixed, size_in_bytes
from fedad.seeds import digest
from fedad.training.batches import Arrays, BatchLoader
from fedad.training.hardware import Hardware

_MOST_BYTES = 4 * 2**30  # of activations, for one data set and network
_MOST_OF_FREE_DISK = 0.5
# A GPU computes activations faster than the host could send them, so they have to fit on it.
_MOST_OF_GPU = 0.25


class RowLayout:
    """Packs a batch's signals into one float32 row per image, and back, as they were in memory.

    `example` holds the signals of one image. Their first axis is its views, such as its negative.
    """

    def __init__(self, example: Tensors) -> None:
        self.like = {name: torch.empty_like(t, device="meta") for name, t in example.items()}
        self.sizes = [signal.numel() for signal in example.values()]

    def pack(self, signals: Tensors) -> Tensor:
        parts = (
            signals[name].permute(_axes(like)).unflatten(0, (len(like), -1)).transpose(0, 1)
            for name, like in self.like.items()
        )
        return torch.cat([part.flatten(1).float() for part in parts], dim=1)

    def unpack(self, rows: Tensor) -> Tensors:
        signals = {}
        for (name, like), part in zip(self.like.items(), rows.split(self.sizes, 1), strict=True):
            axes = _axes(like)
            stored = part.unflatten(1, like.permute(axes).shape).transpose(0, 1).flatten(0, 1)
            signals[name] = stored.contiguous().to(like.dtype).permute(*np.argsort(axes))
        return signals


def _axes(signal: Tensor) -> list[int]:
    """The first axis, and then the others in their order in memory."""
    return [0, *sorted(range(1, signal.ndim), key=signal.stride, reverse=True)]


class FrozenCache:
    """For the images in `arrays`, which `pixels_key` identifies."""

    def __init__(
        self,
        arrays: Arrays,
        pixels_key: str,
        network: Network,
        hardware: Hardware,
        cache_dir: str | None,
    ) -> None:
        assert arrays.pictures is not None
        self.arrays, self.network, self.cache_dir = arrays, network, cache_dir
        self.samples, self.device = arrays.pictures.shape[:2], hardware.device
        self.key = (pixels_key, hardware.name, hardware.precision)

    def features(self) -> np.ndarray:
        """The pooled features of a wholly frozen network, shaped (rows, slices, width)."""
        network = self.network
        return self._cached(
            "features",
            PARTS,
            len(network.head.center),
            lambda b: network.image_signals(b)["features"],
        )

    def activations(self, stages: Sequence[str]) -> Arrays | None:
        """The arrays with the signals after `stages` in place of the images, if those fit."""
        example = self._example(stages)
        if any(signal.requires_grad for signal in example.values()):
            return None  # the network uses a later stage's weights early on
        layout = RowLayout(example)
        width = sum(layout.sizes)
        if (size := 4 * width * int(np.prod(self.samples))) > (room := self._room()):
            say(
                f"The frozen stages run at every step: their outputs would take {size / 1e9:.1f} "
                f"GB, and there is room for {room / 1e9:.1f}."
            )
            return None
        rows = self._cached(
            "activations", stages, width, lambda b: layout.pack(self._run(b, stages))
        )
        return replace(self.arrays, pictures=rows, kind="activations", unpack=layout.unpack)

    def bytes_after(self, stages: Sequence[str]) -> int:
        """The size of one image's signals after `stages`."""
        return size_in_bytes(self._example(stages))

    def bytes_of(self, cached: Arrays) -> int:
        """The size of what takes one image's place in a batch."""
        row = torch.empty(1, *cached.sample_shape)
        return size_in_bytes(cached.unpack(row)) if cached.unpack else row.nbytes

    def _run(self, batch: Tensors, stages: Sequence[str]) -> Tensors:
        """The signals after `stages`, under the names from which `Network.advance` goes on."""
        signals = self.network.advance(self.network.enter(batch), stages)
        return prefixed(f"{stages[-1]}/", signals)

    def _example(self, stages: Sequence[str]) -> Tensors:
        return self._run(
            {"image": torch.zeros(1, *self.arrays.sample_shape).to(self.device)}, stages
        )

    def _room(self) -> float:
        root = cache_root(self.cache_dir).absolute()
        free = shutil.disk_usage(next(p for p in (root, *root.parents) if p.exists())).free
        room = min(_MOST_BYTES, _MOST_OF_FREE_DISK * free)
        if self.device.type == "cuda":
            return min(room, _MOST_OF_GPU * torch.cuda.mem_get_info(self.device)[1])
        return room

    def _cached(
        self, kind: str, parts: Sequence[str], width: int, compute: Callable[[Tensors], Tensor]
    ) -> np.ndarray:
        (rows, slices), has_image = self.samples, self.arrays.has_image

        @torch.no_grad()
        def computed() -> Iterator[np.ndarray]:
            batches = BatchLoader(self.arrays, self.device).inference_batches(
                has_image.nonzero()[0]
            )
            vectors = (vector for batch in batches for vector in compute(batch).cpu().numpy())
            with progress(f"Computing frozen {kind}", rows) as advance:
                for present in has_image:
                    yield (
                        np.stack([*islice(vectors, slices)])
                        if present
                        else np.zeros((slices, width))
                    )
                    advance()

        key = digest(kind, self.key, self.network.signals_key(parts))
        return cached_rows(self.cache_dir, key, (rows, slices, width), np.float32, computed())
