"""Applying the settings to one scan."""

import numpy as np

from fedad.config.preprocess import ImageSettings, Preprocess
from fedad.data.imaging import slicing
from fedad.data.imaging.intensity import is_negative, rescale, windowed
from fedad.data.imaging.record import Record
from fedad.data.imaging.scan import PLANES, Scan, to_ras
from fedad.errors import DataError


def convert(
    scan: Scan, settings: ImageSettings, registration: Record | None = None
) -> tuple[np.ndarray, tuple[str, ...]]:
    """A row of `Pixels.array`, and any remarks on how it was made.

    `registration` is what `register` found for this scan before, if anything.
    """
    notes: tuple[str, ...] = ()
    if scan.affine is None:
        row = _picture(scan, settings)
    elif settings.preprocess.invert_negatives:
        raise DataError("it is a volume, and preprocess.invert_negatives is for chest radiographs")
    elif settings.preprocess.slicer == "med2image":
        from fedad.data.imaging.med2image import med2image_slices

        row = med2image_slices(scan.channels[0], scan.affine, settings)[:, None]
    else:
        row, notes = _volume(scan, settings, registration)
    row = row.astype(np.float16)  # (slices, channels, *sides)
    if not all(part.any() for part in row):
        raise DataError(
            "it is blank where it is cut: check view, preprocess.position, preprocess.centre, "
            "preprocess.slices, preprocess.spacing and preprocess.window"
        )
    return row.repeat(3 // row.shape[1], 1) if settings.preprocess.colour else row[:, 0], notes


def _scaled(values: np.ndarray, preprocess: Preprocess) -> np.ndarray:
    """Slices and channels share one scale, so colours keep their balance."""
    if window := preprocess.level_and_width:
        return windowed(values, *window)
    return rescale(values, preprocess.intensity)


def _picture(scan: Scan, settings: ImageSettings) -> np.ndarray:
    preprocess = settings.preprocess
    needs_volume = {
        "view=volume": settings.view == "volume",
        f"preprocess.slices={preprocess.slices}": preprocess.slices > 1,
        "preprocess.register=true": preprocess.register,
    }
    for setting, chosen in needs_volume.items():
        if chosen:
            raise DataError(f"it is a 2D image, and {setting} needs a volume")
    values = np.array(scan.channels)
    if preprocess.invert_negatives and is_negative(values.mean(axis=0)):
        values = -values  # before scaling, so that padding stays black
    channels = _scaled(values, preprocess)
    return np.array([[slicing.fit(one, settings.image_size, scan.aspect) for one in channels]])


def _volume(
    scan: Scan, settings: ImageSettings, registration: Record | None
) -> tuple[np.ndarray, tuple[str, ...]]:
    # These import scipy and SimpleITK, which pictures do without.
    from fedad.data.imaging.head import brain_centre

    assert scan.affine is not None
    preprocess, view = settings.preprocess, settings.view
    channels = [to_ras(channel, scan.affine)[0] for channel in scan.channels]
    grey, affine = to_ras(scan.values, scan.affine)
    grey = channels[0] if len(channels) == 1 else grey
    notes: tuple[str, ...] = ()
    if preprocess.register:
        from fedad.data.imaging.registration import register, to_template

        found = registration or register(grey, affine)
        grey, affine = to_template(grey, affine, found, 2.0 if view == "volume" else 1.0)
        channels, centre, notes = [grey], slicing.MNI_CENTRE, found.notes
    elif preprocess.centre == "brain":
        centre = brain_centre(grey, affine)
    else:
        centre = slicing.bounds(grey.shape, affine).mean(axis=0)

    if view == "volume":
        row = [[slicing.to_grid(channel, affine, centre) for channel in channels]]
    else:
        steps = np.arange(preprocess.slices) - (preprocess.slices - 1) / 2
        offsets = np.outer(preprocess.position + steps * preprocess.spacing, PLANES[view][0])
        frame = (settings.image_size, preprocess.field_of_view)
        row = [
            [slicing.cut(channel, affine, view, point, *frame) for channel in channels]
            for point in centre + offsets
        ]
    return _scaled(np.array(row), preprocess), notes
