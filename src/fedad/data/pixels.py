"""Decoded images, ready for a network."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedad.config.preprocess import GRID, ImageSettings
from fedad.data.cache import cached_rows
from fedad.seeds import digest

_BETWEEN_FILES = "+"


@dataclass(frozen=True)
class Pixels:
    """`array` is float16 from 0 to 1, memory-mapped, and shaped (rows, slices, *sides).

    With `channels` = 3 it is (rows, slices, 3, *sides): red, green and blue.
    A row without an image is all zeros. `fingerprints` identify each row's source pixels whatever
    the file format, view or size, and are empty for such a row. `key` identifies the whole array.

    With several images a row it is (rows, slices, images * channels, *sides). `parts` then has
    each image alone, and `present`, shaped (rows, images), says which ones a row has.
    """

    array: np.ndarray
    fingerprints: tuple[str, ...]
    key: str
    notes: tuple[str, ...] = ()
    channels: int = 1
    parts: tuple["Pixels", ...] = ()
    present: np.ndarray | None = None


def join(parts: Sequence[Pixels], cache_dir: str | None) -> Pixels:
    """Each row's images side by side.

    A row's first image stands in for one that it lacks. The head ignores the copy, and BatchNorm's
    statistics are not skewed by blank pictures.
    """
    first, *others = parts
    if not others:
        return first
    present = np.array([part.fingerprints for part in parts]).T != ""
    shown = np.where(present, np.arange(len(parts)), present.argmax(axis=1)[:, None])
    count, slices, *sides = first.array.shape
    shape = (count, slices, len(parts) * first.channels, *sides[first.channels > 1 :])
    rows = (np.stack([parts[i].array[row] for i in own], axis=1) for row, own in enumerate(shown))
    key = digest([part.key for part in parts], present.tolist())
    return replace(
        first,
        array=cached_rows(cache_dir, key, shape, np.float16, rows),
        fingerprints=join_fingerprints([part.fingerprints for part in parts]),
        key=key,
        notes=tuple(dict.fromkeys(note for part in parts for note in part.notes)),
        parts=tuple(parts),
        present=present,
    )


def join_fingerprints(columns: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """One fingerprint for each row, made of those of its different files."""
    rows = zip(*columns, strict=True)
    return tuple(_BETWEEN_FILES.join(dict.fromkeys(filter(None, own))) for own in rows)


def each_file(fingerprint: str) -> Iterator[str]:
    """The fingerprints of a row's files, by any of which its person is recognised."""
    return filter(None, fingerprint.split(_BETWEEN_FILES))


def rename_files(fingerprint: str, rename: Callable[[str], str]) -> str:
    """A row's fingerprint, with that of each of its files replaced."""
    return _BETWEEN_FILES.join(map(rename, each_file(fingerprint)))


def row_shape(settings: ImageSettings) -> tuple[int, ...]:
    """The shape of one row of `Pixels.array`."""
    channels = (3,) if settings.preprocess.colour else ()
    if settings.view == "volume":
        return (1, *channels, *GRID)
    return (settings.preprocess.slices, *channels, settings.image_size, settings.image_size)
