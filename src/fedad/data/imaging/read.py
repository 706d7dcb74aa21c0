"""Reading any supported file, or saying why it cannot be used."""

import hashlib
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedad.data.imaging import remarks
from fedad.data.imaging.files import PICTURES, VOLUMES
from fedad.data.imaging.pictures import is_picture, read_picture
from fedad.data.imaging.scan import ReadOptions, Scan, to_ras
from fedad.data.imaging.volumes import read_volume
from fedad.errors import DataError

_DEFAULTS = ReadOptions()
_AIR_HU = (-1100, -900)  # in a CT, with its noise
# Sound files that fedad does not read, by their first bytes.
_OTHER_FORMATS = {
    b"NRRD": "an NRRD volume: save it as NIfTI",
    b"ObjectType": "a MetaImage volume: save it as NIfTI",
    b"\x89HDF": "an HDF5 or MINC file: save it as NIfTI",
    b"\x93NUMPY": "a NumPy array, which has no orientation: save it as NIfTI or PNG",
    b"PK\x03\x04": "a ZIP archive: unpack it",
    b"%PDF": "a PDF document: export its image as PNG",
    b"version https://git-lfs": "a Git LFS pointer: fetch the image with `git lfs pull`",
}


def read(path: Path, options: ReadOptions = _DEFAULTS) -> Scan:
    """Raises a DataError that gives the cause, to which the caller adds the file's name."""
    try:
        return _for_display(_with_contrast(_decode(path, options)), options)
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
    """The same for the same stored values, whatever the format, number type or axis order."""
    values = scan.values if scan.affine is None else to_ras(scan.values, scan.affine)[0]
    hashed = hashlib.sha256(str(values.shape).encode())
    for plane in np.atleast_3d(values).T:
        hashed.update(np.ascontiguousarray(plane).data)
    return hashed.hexdigest()[:32]


def _decode(path: Path, options: ReadOptions) -> Scan:
    """A file's first bytes choose its reader, since names are often wrong."""
    if not path.exists():
        raise DataError("there is no such file")
    if not path.is_dir():
        if not path.stat().st_size:
            raise DataError("the file is empty")
        with path.open("rb") as file:
            start, name = file.read(132), path.name.lower()
        if start[128:] != b"DICM":
            for signature, kind in _OTHER_FORMATS.items():
                if start.startswith(signature):
                    raise DataError(f"it is {kind}")
            if name.endswith(VOLUMES):
                return read_volume(path, options)
            if name.endswith(PICTURES) or is_picture(start):
                return read_picture(path, options)
    from fedad.data.imaging.dicom import read_dicom  # slow to import

    return read_dicom(path, options)


def _with_contrast(scan: Scan) -> Scan:
    """Fill in values that are not numbers, and refuse an image that shows nothing."""
    low, high = scan.values.min(), scan.values.max()
    if not np.isfinite([low, high]).all():
        if not np.isfinite(scan.values).any():
            raise DataError("the image is blank: every value is NaN or infinite")
        scan = replace(scan, values=_filled(scan.values), notes=(*scan.notes, remarks.NOT_FINITE))
        low, high = scan.values.min(), scan.values.max()
    if low == high:
        raise DataError(f"the image is blank: every value is {low:g}")
    return scan


def _for_display(scan: Scan, options: ReadOptions) -> Scan:
    """Keep colour only if it is wanted, and turn padding into background."""
    display, notes = scan.display, scan.notes
    if display is not None and display.shape[-1] == 3:
        if not options.colour:
            display, notes = None, (*notes, remarks.COLOUR) if _is_tinted(scan) else notes
    elif display is None and not options.raw and _has_ct_padding(scan.values):
        display = np.where(scan.values < _AIR_HU[0], np.nan, scan.values)[..., None]
        notes = (*notes, remarks.PADDING)
    return replace(scan, display=None if display is None else _filled(display), notes=notes)


def _filled(values: np.ndarray) -> np.ndarray:
    """With the lowest value in place of each that is not a number."""
    finite = np.isfinite(values)
    if finite.all():
        return values
    return np.where(finite, values, values.min(where=finite, initial=np.inf))


def _is_tinted(scan: Scan) -> bool:
    """Whether the channels differ by more than JPEG's noise does in a grey image."""
    assert scan.display is not None
    green = scan.display[..., 1].astype(np.float32)
    tint = max(np.nanmax(abs(scan.display[..., channel] - green)) for channel in (0, 2))
    return bool(tint > 0.03 * scan.values.max())


def _has_ct_padding(values: np.ndarray) -> bool:
    """Whether much of the image is one value far below air, which a CT's own values never are.

    Converters keep such padding and drop the DICOM attribute that declares it.
    """
    if (lowest := values.min()) > _AIR_HU[0] - 100:
        return False
    padding = int(np.count_nonzero(values == lowest))
    below_air, up_to_air = (int(np.count_nonzero(values < limit)) for limit in _AIR_HU)
    others = max(below_air - padding, values.size / 1000)
    return min(padding, up_to_air - below_air) > 4 * others
