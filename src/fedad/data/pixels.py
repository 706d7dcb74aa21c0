"""Decoded images, ready for a network."""

from dataclasses import dataclass

import numpy as np

from fedad.config import Config

GRID = (91, 109, 91)  # 2 mm voxels, running to the right, the front and the top


@dataclass(frozen=True)
class Pixels:
    """`array` is float16 from 0 to 1, memory-mapped, and shaped (rows, slices, *sides).

    A row without an image is all zeros. `fingerprints` identify each row's source pixels whatever
    the file format, view or size, and are empty for such a row. `key` identifies the whole array.
    """

    array: np.ndarray
    fingerprints: tuple[str, ...]
    key: str
    notes: tuple[str, ...] = ()


def row_shape(config: Config) -> tuple[int, ...]:
    """The shape of one row of `Pixels.array`."""
    if config.view == "volume":
        return (1, *GRID)
    return (config.preprocess.slices, config.image_size, config.image_size)
