"""What a file holds, whatever its format, and the limits that every reader applies."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from nibabel import orientations

from fedad.errors import DataError

MOST_VOXELS = 2**28  # 1 GiB as float32
MOST_PIXELS = 2**26
VOXEL_MM = (0.01, 100.0)

# For each view, the directions in RAS space of a slice's normal, its rows (downwards) and its
# columns (rightwards). This is how radiologists and DICOM viewers show them.
PLANES = {
    "sagittal": np.array([[1, 0, 0], [0, 0, -1], [0, -1, 0]]),
    "coronal": np.array([[0, 1, 0], [0, 0, -1], [-1, 0, 0]]),
    "axial": np.array([[0, 0, 1], [0, -1, 0], [-1, 0, 0]]),
}


@dataclass(frozen=True)
class Scan:
    """A picture or a volume, as float32.

    A volume's `affine` takes an index to RAS millimetres. A picture has none: it is upright
    already, and `aspect` is its pixels' height over their width.

    `values` are grey and as stored: they identify the scan. `display` is what the network sees
    instead, if that differs, with a last axis of 1 or 3 channels. Readers mark padding as NaN.
    """

    values: np.ndarray
    affine: np.ndarray | None = None
    aspect: float = 1.0
    notes: tuple[str, ...] = ()
    display: np.ndarray | None = None

    @property
    def channels(self) -> list[np.ndarray]:
        """What the network sees: one grey array, or red, green and blue."""
        if self.display is None:
            return [self.values]
        return [one.astype(np.float32, copy=False) for one in np.moveaxis(self.display, -1, 0)]


@dataclass(frozen=True)
class ReadOptions:
    """`orientation`, `colour` and `raw` are as in `preprocess`.

    `curve` applies a radiograph's own display curve. A reader calls `reserve` with the number of
    values that it is about to read, which may wait for memory.
    """

    orientation: str | None = None
    colour: bool = False
    raw: bool = False
    curve: bool = True
    reserve: Callable[[int], None] = lambda _: None


def check_size(shape: Sequence[int]) -> int:
    """The number of values. Refuses an absurd header before any memory is set aside for it."""
    limit = MOST_PIXELS if len(shape) == 2 else MOST_VOXELS
    sides = " x ".join(map(str, shape))
    if min(shape, default=0) < 1:
        raise DataError(f"its header claims an impossible size, {sides}")
    if (size := math.prod(map(int, shape))) > limit:
        raise DataError(f"its header claims a size of {sides}, above the limit of {limit:,} values")
    return size


def voxel_sizes(affine: np.ndarray) -> np.ndarray:
    return np.linalg.norm(affine[:3, :3], axis=0)


def placed(
    values: np.ndarray,
    affine: np.ndarray,
    notes: tuple[str, ...] = (),
    display: np.ndarray | None = None,
) -> Scan:
    """A volume or, if it is one slice thick, that slice turned as its view would show it."""
    sizes = voxel_sizes(affine)
    if not np.isfinite(affine).all() or abs(np.linalg.det(affine[:3, :3])) <= sizes.prod() / 10:
        raise DataError("its header holds an impossible orientation (a degenerate affine)")
    if sizes.min() < VOXEL_MM[0] or sizes.max() > VOXEL_MM[1]:
        raise DataError(
            f"its header claims a voxel size of {' x '.join(f'{size:g}' for size in sizes)} mm, "
            f"outside the limits of {VOXEL_MM[0]:g} to {VOXEL_MM[1]:g} mm"
        )
    if 1 not in values.shape:
        return Scan(values, affine, notes=notes, display=display)
    turned, ras = to_ras(values, affine)
    normal = turned.shape.index(1)
    height, width = np.delete(voxel_sizes(ras), normal)[::-1]

    def upright(array: np.ndarray) -> np.ndarray:
        return to_ras(array, affine)[0].squeeze(normal).swapaxes(0, 1)[::-1, ::-1]

    display = None if display is None else upright(display)
    return Scan(upright(values), None, float(height / width), notes, display)


def to_ras(values: np.ndarray, affine: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The same volume, not copied, with its axes running nearest to right, front and top."""
    turn = orientations.io_orientation(affine)
    return (
        orientations.apply_orientation(values, turn),
        affine @ orientations.inv_ornt_aff(turn, values.shape),
    )


def from_colour(rgb: np.ndarray) -> Scan:
    """An array whose last axis is red, green and blue. Its grey values are luma (ITU-R 601)."""
    red, green, blue = (rgb[..., channel].astype(np.float32) for channel in range(3))
    # Written around green, so that grey stored as RGB keeps its exact values.
    return Scan(green + 0.299 * (red - green) + 0.114 * (blue - green), display=rgb[..., :3])
