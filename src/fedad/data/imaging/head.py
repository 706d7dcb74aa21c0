"""Finding the brain in a scan that may also hold the face, the neck and the shoulders."""

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage

from fedad.data.imaging.intensity import rescale
from fedad.data.imaging.scan import voxel_sizes
from fedad.data.imaging.slicing import bounds

_STEP_MM = 3.0
_TISSUE = 0.12  # of the intensity range: above the noise in air, below grey matter
_CROWN_TO_CENTRE_MM = 82.0


def brain_centre(values: np.ndarray, affine: np.ndarray) -> np.ndarray:
    """An RAS point near the thalami, measured from the top of the head.

    The middle of the stored volume will not do: the more neck a scan holds, the lower it lies.
    """
    steps = np.clip(
        np.round(_STEP_MM / voxel_sizes(affine)), 1, np.ceil(np.divide(values.shape, 16))
    )
    x, y, z = steps.astype(int)
    tissue = rescale(values[::x, ::y, ::z], "percentile") > _TISSUE
    # Opening removes noise and ghosts; the largest piece that remains is the head.
    pieces, count = ndimage.label(ndimage.binary_opening(tissue))
    if not count:
        return bounds(values.shape, affine).mean(axis=0)
    head = pieces == 1 + np.bincount(pieces.ravel())[1:].argmax()
    points = apply_affine(affine, np.argwhere(head) * steps)
    bottom, top = points[:, 2].min(), points[:, 2].max()
    level = top - min((top - bottom) / 2, _CROWN_TO_CENTRE_MM)
    # The nose, the ears and the shoulders all lie below that level.
    low, high = np.percentile(points[points[:, 2] >= level, :2], [0.5, 99.5], axis=0)
    return np.array([*(low + high) / 2, level])
