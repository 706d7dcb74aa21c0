"""Synthetic scans as a network sees them, cut and scaled by the same code as real ones."""

import nibabel as nib
import numpy as np

from fedad.config.preprocess import GRID, ImageSettings
from fedad.data.demo.atlas import AXES
from fedad.data.demo.render import render
from fedad.data.demo.subjects import DemoScan
from fedad.data.imaging import slicing
from fedad.data.imaging.intensity import rescale
from fedad.data.imaging.scan import PLANES
from fedad.errors import ConfigError


def nifti(scan: DemoScan) -> nib.Nifti1Image:
    image = nib.Nifti1Image(render(scan).round().astype(np.int16), slicing.MNI_AFFINE)
    image.header.set_xyzt_units("mm")
    image.header["descrip"] = "fedad demo: synthetic, not a real person"
    return image


def row(scan: DemoScan, config: ImageSettings) -> np.ndarray:
    """A row of `Pixels.array`. Only the planes in it are drawn."""
    settings = config.preprocess
    centre = slicing.MNI_CENTRE  # every head is drawn around it
    if settings.centre == "grid":
        centre = slicing.bounds(GRID, slicing.MNI_AFFINE).mean(axis=0)
    if config.view == "volume":
        moved = [line + by for line, by in zip(AXES, centre - slicing.MNI_CENTRE, strict=True)]
        return rescale(render(scan, moved), settings.intensity)[None]
    steps = np.arange(settings.slices) - (settings.slices - 1) / 2
    points = centre + np.outer(settings.position + steps * settings.spacing, PLANES[config.view][0])
    return rescale(np.stack([_plane(scan, point, config) for point in points]), settings.intensity)


def _plane(scan: DemoScan, point: np.ndarray, config: ImageSettings) -> np.ndarray:
    axis = int(PLANES[config.view][0].argmax())
    if not AXES[axis][0] <= point[axis] <= AXES[axis][-1]:
        raise ConfigError(
            "A slice lies outside the demo's scans: check preprocess.position, preprocess.slices "
            "and preprocess.spacing"
        )
    grid, affine = list(AXES), slicing.MNI_AFFINE.copy()
    grid[axis], affine[axis, 3] = point[[axis]], point[axis]
    field_of_view = config.preprocess.field_of_view
    return slicing.cut(
        render(scan, grid), affine, config.view, point, config.image_size, field_of_view
    )
