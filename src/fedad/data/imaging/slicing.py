"""Resampling in millimetres, so that neither axis order, tilt nor voxel shape shows."""

import itertools
import math
from functools import reduce

import numpy as np
from nibabel.affines import apply_affine
from PIL import Image

from fedad.config.preprocess import GRID
from fedad.data.imaging.scan import PLANES, voxel_sizes

MNI_AFFINE = np.array([[2.0, 0, 0, -90], [0, 2, 0, -126], [0, 0, 2, -72], [0, 0, 0, 1]])
MNI_CENTRE = np.array([0.0, -18, 8])  # between the thalami; its coronal plane cuts the hippocampi
_MOST_SAMPLES = 1024  # along a slice's side


def fit(picture: np.ndarray, size: int, aspect: float = 1.0) -> np.ndarray:
    """Resize to fit a square, in true proportions, and pad with zeros."""
    sides = np.array([picture.shape[0] * aspect, picture.shape[1]])
    height, width = (max(1, round(side)) for side in sides * size / sides.max())
    image = Image.fromarray(np.ascontiguousarray(picture, np.float32))
    square = np.zeros((size, size), np.float32)
    top, left = (size - height) // 2, (size - width) // 2
    resized = image.resize((width, height), Image.Resampling.BILINEAR)
    square[top : top + height, left : left + width] = np.asarray(resized)
    return square


def bounds(shape: tuple[int, ...], affine: np.ndarray) -> np.ndarray:
    """The lowest and the highest RAS coordinates that a volume reaches."""
    corners = apply_affine(affine, list(itertools.product(*[(-0.5, n - 0.5) for n in shape])))
    return np.stack([corners.min(axis=0), corners.max(axis=0)])


def cut(
    values: np.ndarray,
    affine: np.ndarray,
    view: str,
    through: np.ndarray,
    size: int,
    field_of_view: float | None = None,
) -> np.ndarray:
    """The square slice through an RAS point, with NaN outside the volume.

    It shows `field_of_view` millimetres around the point or, without one, the whole volume.
    """
    normal, down, right = PLANES[view]
    if field_of_view is None:
        low, high = bounds(values.shape, affine)
        field_of_view = float((high - low)[normal == 0].max())
        through = np.where(normal, through, (low + high) / 2)
    # Several samples a pixel, where pixels are larger than voxels, keep fine detail from aliasing.
    fine = math.ceil(min(field_of_view / voxel_sizes(affine).min(), _MOST_SAMPLES) / size - 1e-3)
    samples = size * max(fine, 1)
    step = field_of_view / samples
    grid = np.eye(4)
    grid[:3, :3] = np.column_stack([normal, down, right]) * step
    grid[:3, 3] = through - (down + right) * step * (samples - 1) / 2
    plane = resample(values, affine, grid, (1, samples, samples))
    return plane.reshape(size, samples // size, size, -1).mean(axis=(1, 3))


def to_grid(values: np.ndarray, affine: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """The 2 mm grid, moved so that `centre` lies where a registered brain's centre would."""
    grid = MNI_AFFINE.copy()
    grid[:3, 3] += centre - MNI_CENTRE
    return resample(*coarsen(values, affine, 2.0), grid, GRID)


def coarsen(values: np.ndarray, affine: np.ndarray, mm: float) -> tuple[np.ndarray, np.ndarray]:
    """Average whole blocks of voxels, as many as fit into about `mm` along each axis."""
    factors = np.clip((mm / voxel_sizes(affine) + 0.2).astype(int), 1, values.shape)
    for axis in np.argsort(np.abs(values.strides))[::-1]:
        if (factor := int(factors[axis])) > 1:
            rows = np.moveaxis(values, axis, 0)
            end = len(rows) - len(rows) % factor
            total = reduce(np.add, (rows[start:end:factor] for start in range(factor)))
            values = np.moveaxis(total / np.float32(factor), 0, axis)
    blocks = np.diag([*factors, 1.0])
    blocks[:3, 3] = (factors - 1) / 2
    return values, affine @ blocks


def resample(
    values: np.ndarray, affine: np.ndarray, grid: np.ndarray, shape: tuple[int, ...]
) -> np.ndarray:
    """Linear interpolation onto the voxels that the affine `grid` places, NaN outside."""
    from scipy import ndimage  # slow to import, and pictures do without it

    mapping = np.linalg.solve(affine, grid)
    result = ndimage.affine_transform(
        values, mapping, output_shape=shape, output=np.float32, order=1, mode="nearest"
    )
    indices = np.indices(shape, np.float32, sparse=True)
    for row, side in zip(mapping[:3].tolist(), values.shape, strict=True):
        position = sum((row[axis] * indices[axis] for axis in range(3)), start=row[3])
        result[np.abs(position - (side - 1) / 2) > side / 2] = np.nan
    return result
