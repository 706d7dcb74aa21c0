"""Slices as med2image cuts them: along an array axis, blind to orientation and voxel size."""

import numpy as np
from matplotlib import colormaps, colors

from fedad.config.preprocess import ImageSettings
from fedad.data.imaging.scan import voxel_sizes
from fedad.data.imaging.slicing import fit
from fedad.errors import DataError

_AXES = {"sagittal": 0, "coronal": 1, "axial": 2}  # its x, y and z


def med2image_slices(values: np.ndarray, affine: np.ndarray, settings: ImageSettings) -> np.ndarray:
    axis, count = _AXES[settings.view], settings.preprocess.slices
    step = max(1, round(settings.preprocess.spacing / voxel_sizes(affine)[axis]))
    indices = values.shape[axis] // 2 + (np.arange(count) - count // 2) * step
    if indices[0] < 0 or indices[-1] >= values.shape[axis]:
        raise DataError("preprocess.slices and preprocess.spacing reach beyond it")
    planes = np.moveaxis(values, axis, 0)
    return np.stack([fit(_drawn(planes[index]) / 255, settings.image_size) for index in indices])


def _drawn(plane: np.ndarray) -> np.ndarray:
    # med2image saves through this colour map, which is not a straight line from black to white.
    return colormaps["Greys_r"](colors.Normalize()(np.rot90(plane)), bytes=True)[..., 0]
