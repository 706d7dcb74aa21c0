"""PNG, JPEG, TIFF and the like, at their full bit depth."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from fedad.data.imaging.scan import MOST_PIXELS, ReadOptions, Scan, check_size, from_colour
from fedad.errors import DataError

# Not all that Pillow knows: some of its formats run other programs.
_FORMATS = ["PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF", "JPEG2000", "PPM", "AVIF"]
_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"II*\0", b"MM\0*", b"RIFF", b"GIF8", b"P5\n", b"P6\n")
_WHITE_IS_ZERO = 0  # a TIFF's photometric interpretation


def is_picture(start: bytes) -> bool:
    """Whether a file that starts with these bytes is for `read_picture`, whatever its name."""
    return start.startswith(_SIGNATURES) or start[4:8] in (b"jP  ", b"ftyp")


def read_picture(path: Path, options: ReadOptions) -> Scan:
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    try:
        # Given a path, Pillow memory-maps an uncompressed TIFF, and garbles a rotated one.
        with path.open("rb") as stream, Image.open(stream, formats=formats) as file:
            options.reserve(check_size(file.size) * len(file.getbands()))
            # A camera's JPEG may carry previews as further frames.
            if file.format != "MPO" and (pages := getattr(file, "n_frames", 1)) > 1:
                raise DataError(
                    f"it has {pages} pages and no orientation: save a volume as NIfTI or DICOM"
                )
            return _decode(file, path)
    except Image.UnidentifiedImageError as error:
        with path.open("rb") as stream:
            if stream.read(8)[4:] == b"ftyp":
                raise DataError("it is a HEIC photo or a video: export it as PNG") from error
        raise DataError("the file is truncated, damaged or not a picture") from error
    except Image.DecompressionBombError as error:
        raise DataError(
            f"its header claims a size above the limit of {MOST_PIXELS:,} values"
        ) from error


def _decode(file: Any, path: Path) -> Scan:
    is_deep = file.format in ("PNG", "TIFF") and ";16" in str(file.tile[0].args)
    deep_colour = is_deep and file.mode.startswith("RGB")
    image = ImageOps.exif_transpose(file)
    if image.mode == "L":
        return Scan(np.asarray(image, np.float32))
    if image.mode.startswith(("I", "F")):  # Pillow's conversions would clip these at 255
        values = np.asarray(image, np.float32)
        tags = getattr(file, "tag_v2", {})
        inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO
        return Scan(np.nanmax(values) - values if inverted else values)
    return _over_black(
        _deep_colour(file, path) if deep_colour else np.asarray(image.convert("RGBA"))
    )


def _deep_colour(file: Any, path: Path) -> np.ndarray:
    """Pillow keeps the high byte of each 16-bit channel, which leaves 12-bit data 16 levels."""
    import SimpleITK as sitk

    channels = sitk.GetArrayFromImage(sitk.ReadImage(path, imageIO=f"{file.format}ImageIO"))
    upright = []
    for channel in np.moveaxis(channels, -1, 0):
        image = Image.fromarray(np.ascontiguousarray(channel))
        image.info = file.info
        upright.append(np.asarray(ImageOps.exif_transpose(image)))
    return np.stack(upright, axis=-1)


def _over_black(channels: np.ndarray) -> Scan:
    """Grey or colour, with or without alpha."""
    count, opaque = channels.shape[-1], np.iinfo(channels.dtype).max
    scan = from_colour(channels[..., :3] if count > 2 else channels[..., [0, 0, 0]])
    if count % 2 or channels[..., -1].min() == opaque:
        return scan
    alpha = channels[..., -1] / np.float32(opaque)
    return replace(scan, values=scan.values * alpha, display=scan.display * alpha[..., None])
