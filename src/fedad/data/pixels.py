"""Decoded images, ready for a network."""

from dataclasses import dataclass

import numpy as np

from fedad.config.preprocess import GRID, ImageSettings


@dataclass(frozen=True)
class Pixels:
    """`array` is float16 from 0 to 1, memory-mapped, and shaped (rows, slices, *sides).

    With `channels` = 3 it is (rows, slices, 3, *sides): red, green and blue.
    A row without an image is all zeros. `fingerprints` identify each row's source pixels whatever
    the file format, view or size, and are empty for such a row. `key` identifies the whole array.
    """

    array: np.ndarray
    fingerprints: tuple[str, ...]
    key: str
    notes: tuple[str, ...] = ()
    channels: int = 1


def row_shape(settings: ImageSettings) -> tuple[int, ...]:
    """The shape of one row of `Pixels.array`."""
    channels = (3,) if settings.preprocess.colour else ()
    if settings.view == "volume":
        return (1, *channels, *GRID)
    return (settings.preprocess.slices, *channels, settings.image_size, settings.image_size)
