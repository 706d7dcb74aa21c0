"""Reading any supported file, or saying why it cannot be used."""

import hashlib
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedad.data.imaging.files import PICTURES, VOLUMES
from fedad.data.imaging.pictures import read_picture
from fedad.data.imaging.scan import Scan, to_ras
from fedad.data.imaging.volumes import read_volume
from fedad.errors import DataError


def read(path: Path, orientation: str | None = None) -> Scan:
    """Raises a DataError that gives the cause, to which the caller adds the file's name."""
    try:
        return _with_contrast(_decode(path, orientation))
    except DataError:
        raise
    except PermissionError as error:
        raise DataError("there is no permission to read it") from error
    except (EOFError, zlib.error) as error:
        raise DataError(f"the file is truncated or damaged ({error})") from error
    except MemoryError as error:
        raise DataError("there is not enough memory to read it") from error
    except Exception as error:  # on damaged bytes the decoders raise errors of every kind
        cause = " ".join(str(error).split()) or type(error).__name__
        raise DataError(f"the file is truncated, damaged or not an image ({cause})") from error


def fingerprint(scan: Scan) -> str:
    """The same for the same values, whatever the format, number type or axis order."""
    values = scan.values if scan.affine is None else to_ras(scan.values, scan.affine)[0]
    hashed = hashlib.sha256(str(values.shape).encode())
    for plane in np.atleast_3d(values).T:
        hashed.update(np.ascontiguousarray(plane).data)
    return hashed.hexdigest()[:32]


def _decode(path: Path, orientation: str | None) -> Scan:
    if not path.exists():
        raise DataError("there is no such file")
    if not path.is_dir():
        if not path.stat().st_size:
            raise DataError("the file is empty")
        if path.name.lower().endswith(VOLUMES):
            return read_volume(path, orientation)
        if path.name.lower().endswith(PICTURES):
            return read_picture(path)
    # DICOM files have any name. The import is slow, so it waits until one is met.
    from fedad.data.imaging.dicom import read_dicom

    return read_dicom(path)


def _with_contrast(scan: Scan) -> Scan:
    """Fill in values that are not numbers, and refuse an image that shows nothing."""
    low, high = scan.values.min(), scan.values.max()
    if not np.isfinite([low, high]).all():
        finite = np.isfinite(scan.values)
        if not finite.any():
            raise DataError("the image is blank: every value is NaN or infinite")
        low = scan.values.min(where=finite, initial=np.inf)
        high = scan.values.max(where=finite, initial=-np.inf)
        scan = replace(
            scan,
            values=np.where(finite, scan.values, low),
            notes=(*scan.notes, "NaN or infinite values were treated as background"),
        )
    if low == high:
        raise DataError(f"the image is blank: every value is {low:g}")
    return scan
