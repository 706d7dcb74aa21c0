"""PNG, JPEG and TIFF, at their full bit depth."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fedad.data.imaging.scan import MOST_PIXELS, Scan, check_size, to_grey
from fedad.errors import DataError


def read_picture(path: Path) -> Scan:
    try:
        with Image.open(path, formats=["PNG", "JPEG", "TIFF", "BMP"]) as file:
            check_size(file.size)
            # A camera's JPEG may carry previews as further frames.
            if file.format != "MPO" and (pages := getattr(file, "n_frames", 1)) > 1:
                raise DataError(
                    f"it has {pages} pages and no orientation: save a volume as NIfTI or DICOM"
                )
            image = ImageOps.exif_transpose(file)
    except Image.DecompressionBombError as error:
        raise DataError(
            f"its header claims a size above the limit of {MOST_PIXELS:,} values"
        ) from error
    # Pillow's conversions clip 16-bit and floating-point values at 255.
    if image.mode.startswith(("I", "F")) or image.mode == "L":
        return Scan(np.asarray(image, np.float32))
    rgba = np.asarray(image.convert("RGBA"))
    grey, notes = to_grey(rgba)
    return Scan(grey * (rgba[..., 3] / np.float32(255)), notes=notes)
