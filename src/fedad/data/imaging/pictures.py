"""PNG, JPEG and TIFF, at their full bit depth."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from fedad.data.imaging.scan import MOST_PIXELS, Scan, check_size, to_grey
from fedad.errors import DataError

_FORMATS = ["PNG", "JPEG", "TIFF", "BMP"]
_WHITE_IS_ZERO = 0  # a TIFF's photometric interpretation


def read_picture(path: Path) -> Scan:
    try:
        # Given a path, Pillow memory-maps an uncompressed TIFF, and garbles a rotated one.
        with path.open("rb") as stream, Image.open(stream, formats=_FORMATS) as file:
            check_size(file.size)
            # A camera's JPEG may carry previews as further frames.
            if file.format != "MPO" and (pages := getattr(file, "n_frames", 1)) > 1:
                raise DataError(
                    f"it has {pages} pages and no orientation: save a volume as NIfTI or DICOM"
                )
            return _decode(file, path)
    except Image.UnidentifiedImageError as error:
        raise DataError("the file is truncated, damaged or not a picture") from error
    except Image.DecompressionBombError as error:
        raise DataError(
            f"its header claims a size above the limit of {MOST_PIXELS:,} values"
        ) from error


def _decode(file: Any, path: Path) -> Scan:
    deep_colour = file.mode.startswith("RGB") and ";16" in str(file.tile[0].args)
    image = ImageOps.exif_transpose(file)
    if image.mode == "L":
        return Scan(np.asarray(image, np.float32))
    if image.mode.startswith(("I", "F")):  # Pillow's conversions would clip these at 255
        values = np.asarray(image, np.float32)
        tags = getattr(file, "tag_v2", {})
        inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO
        return Scan(np.nanmax(values) - values if inverted else values)
    if deep_colour and file.format != "BMP":
        return _deep_colour(path, file.info)
    return _flatten(np.asarray(image.convert("RGBA")))


def _deep_colour(path: Path, info: dict[Any, Any]) -> Scan:
    """Pillow keeps the high byte of each 16-bit channel, which leaves 12-bit data 16 levels."""
    import SimpleITK as sitk

    scan = _flatten(sitk.GetArrayFromImage(sitk.ReadImage(path)))
    image = Image.fromarray(scan.values)
    image.info = info
    return Scan(np.asarray(ImageOps.exif_transpose(image)), notes=scan.notes)


def _flatten(channels: np.ndarray) -> Scan:
    """Grey or colour, with or without alpha, as grey over black."""
    count = channels.shape[-1]
    grey, notes = to_grey(channels if count > 2 else channels[..., [0, 0, 0]])
    if count % 2 == 0:
        grey *= channels[..., -1] / np.float32(np.iinfo(channels.dtype).max)
    return Scan(grey, notes=notes)
