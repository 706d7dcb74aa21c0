"""The MNI template that nilearn ships, with the maps that say where atrophy takes tissue."""

from dataclasses import dataclass
from functools import cache
from importlib.metadata import distribution

import nibabel as nib
import numpy as np
from scipy import ndimage

from fedad.config.preprocess import GRID
from fedad.data.imaging.slicing import MNI_AFFINE

VOXEL = float(MNI_AFFINE[0, 0])
ORIGIN = MNI_AFFINE[:3, 3]
AXES = tuple(ORIGIN[axis] + VOXEL * np.arange(side) for axis, side in enumerate(GRID))


@dataclass(frozen=True)
class Atlas:
    """Maps on the grid. Distances are in mm, and negative inside a structure."""

    t1: np.ndarray  # white matter is near 1
    brain: np.ndarray  # distance from the brain's smoothed outline
    ventricles: np.ndarray  # distance from the lateral and third ventricles
    horns: np.ndarray  # distance from the slit over each hippocampus, which opens as that shrinks


@cache
def atlas() -> Atlas:
    t1, grey, white = (_template(kind) for kind in ("t1", "gm", "wm"))
    t1 /= np.median(t1[white > 0.9 * white.max()])
    tissue = grey / grey.max() + white / white.max()
    x, y, z = np.ix_(*AXES)
    central = (x / 36) ** 2 + ((y + 16) / 58) ** 2 + ((z - 14) / 24) ** 2 < 1
    # Near the midline, the fluid in front of, behind and above these bounds lies in cisterns.
    central &= (abs(x) > 13) | ((y > -30) & (y < 26) & (z < 28) & (z > -4))
    along = np.clip((-10 - y) / 26, 0, 1)  # from the head of the hippocampus to its tail
    outward, upward = abs(x) - 26 - 3 * np.sin(np.pi * along), z + 22 - 18 * along
    radius = np.sqrt((0.8 * outward) ** 2 + (y + 10 + 26 * along) ** 2 + upward**2)
    horns = np.hypot(radius - 6, 0.6 * np.maximum(2 - upward - 0.4 * outward, 0)) + 0.8
    return Atlas(
        t1=t1,
        brain=_distance(ndimage.gaussian_filter((t1 > 0.1).astype(np.float32), 2.5) > 0.5, 2.0),
        ventricles=_distance(central & (tissue < 0.45), 0.6),
        horns=horns.astype(np.float32),
    )


def _template(kind: str) -> np.ndarray:
    # Read as a file, because importing nilearn.datasets takes longer than drawing the cohort.
    name = f"nilearn/datasets/data/mni_icbm152_{kind}_tal_nlin_sym_09a_converted.nii.gz"
    image = nib.Nifti1Image.from_filename(str(distribution("nilearn").locate_file(name)))
    start = nib.affines.apply_affine(np.linalg.inv(image.affine), ORIGIN).round().astype(int)
    every_other = tuple(slice(at, at + 2 * side, 2) for at, side in zip(start, GRID, strict=True))
    return np.asarray(image.dataobj[every_other], np.float32, order="C")


def _distance(inside: np.ndarray, smoothing: float) -> np.ndarray:
    signed = ndimage.distance_transform_edt(~inside) - ndimage.distance_transform_edt(inside)
    return ndimage.gaussian_filter((VOXEL * signed).astype(np.float32), smoothing)
