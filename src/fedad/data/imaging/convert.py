"""Applying the settings to one scan."""

import numpy as np

from fedad.config import Config
from fedad.data.imaging import slicing
from fedad.data.imaging.intensity import rescale
from fedad.data.imaging.record import Record
from fedad.data.imaging.scan import PLANES, Scan, to_ras
from fedad.errors import DataError


def convert(
    scan: Scan, config: Config, registration: Record | None = None
) -> tuple[np.ndarray, tuple[str, ...]]:
    """A row of `Pixels.array`, and any remarks on how it was made.

    `registration` is what `register` found for this scan before, if anything.
    """
    notes: tuple[str, ...] = ()
    if scan.affine is None:
        row = _picture(scan, config)
    elif config.preprocess.slicer == "med2image":
        from fedad.data.imaging.med2image import med2image_slices

        row = med2image_slices(scan.values, scan.affine, config)
    else:
        row, notes = _volume(*to_ras(scan.values, scan.affine), config, registration)
    row = row.astype(np.float16)
    if not all(part.any() for part in row):
        raise DataError(
            "it is blank where it is cut: check view, preprocess.position, preprocess.centre, "
            "preprocess.slices and preprocess.spacing"
        )
    return row, notes


def _picture(scan: Scan, config: Config) -> np.ndarray:
    settings = config.preprocess
    needs_volume = {
        "view=volume": config.view == "volume",
        f"preprocess.slices={settings.slices}": settings.slices > 1,
        "preprocess.register=true": settings.register,
    }
    for setting, chosen in needs_volume.items():
        if chosen:
            raise DataError(f"it is a 2D image, and {setting} needs a volume")
    scaled = rescale(scan.values, settings.intensity)
    return slicing.fit(scaled, config.image_size, scan.aspect)[None]


def _volume(
    values: np.ndarray, affine: np.ndarray, config: Config, registration: Record | None
) -> tuple[np.ndarray, tuple[str, ...]]:
    # These import scipy and SimpleITK, which pictures do without.
    from fedad.data.imaging.head import brain_centre

    settings = config.preprocess
    notes: tuple[str, ...] = ()
    if settings.register:
        from fedad.data.imaging.registration import register, to_template

        found = registration or register(values, affine)
        values, affine = to_template(values, affine, found, 2.0 if config.view == "volume" else 1.0)
        centre, notes = slicing.MNI_CENTRE, found.notes
    elif settings.centre == "brain":
        centre = brain_centre(values, affine)
    else:
        centre = slicing.bounds(values.shape, affine).mean(axis=0)

    if config.view == "volume":
        return rescale(slicing.to_grid(values, affine, centre), settings.intensity)[None], notes
    steps = np.arange(settings.slices) - (settings.slices - 1) / 2
    points = centre + np.outer(settings.position + steps * settings.spacing, PLANES[config.view][0])
    slices = [
        slicing.cut(values, affine, config.view, point, config.image_size, settings.field_of_view)
        for point in points
    ]
    return rescale(np.stack(slices), settings.intensity), notes
