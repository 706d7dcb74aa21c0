"""NIfTI, Analyze and MGH volumes."""

import re
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel import orientations
from nibabel.openers import ImageOpener
from numpy.lib.recfunctions import structured_to_unstructured

from fedad.data.imaging.files import PAIRS, files_of
from fedad.data.imaging.scan import Scan, check_size, placed, to_grey
from fedad.errors import DataError

# OASIS-1 documents its atlas-space files as LAS. Its raw and native-space files are not.
_OASIS_ATLAS = re.compile(r"OAS1_\d+_MR\d.*_t88_", re.IGNORECASE)
_MILLIMETRES = {1: 1000.0, 3: 0.001}  # by NIfTI's code for metres and for microns


def read_volume(path: Path, orientation: str | None) -> Scan:
    if path.name.lower().endswith(PAIRS) and len(files_of(path)) < 2:
        raise DataError("it is half of a pair: both its .hdr and its .img file are needed")
    image: Any = nibabel.load(path, mmap=False)
    check_size(image.shape[:3])
    if (volumes := np.prod(image.shape[3:], dtype=object)) != 1:
        raise DataError(
            f"it is a 4D series of {volumes} volumes ({' x '.join(map(str, image.shape))}), "
            "where one volume is needed"
        )
    values, notes = _values(image)
    values = values.reshape((*image.shape, 1, 1)[:3], order="F")
    return placed(values, _affine(image, path, orientation), notes)


def _values(image: Any) -> tuple[np.ndarray, tuple[str, ...]]:
    stored = image.dataobj
    if stored.dtype.kind == "c":
        raise DataError("it holds complex numbers: save their magnitude")
    raw = np.empty(stored.shape[::-1], stored.dtype)
    with ImageOpener(image.file_map["image"].filename) as file:
        file.seek(stored.offset)
        found = file.readinto(raw.reshape(-1).view(np.uint8).data)
        file.read(1)  # gzip verifies its checksum only at the end, where nibabel never goes
    if found != raw.nbytes:
        raise DataError(f"the file is truncated: it holds {found:,} of {raw.nbytes:,} bytes")
    if raw.dtype.names:
        return to_grey(structured_to_unstructured(raw.T))
    values = raw.T.astype(np.float32, copy=False)
    if (stored.slope, stored.inter) != (1, 0):
        values *= np.float32(stored.slope)
        values += np.float32(stored.inter)
    return values, ()


def _affine(image: Any, path: Path, orientation: str | None) -> np.ndarray:
    header, unit = image.header, 1.0
    if isinstance(image, nibabel.Nifti1Pair):
        oriented = bool(header["sform_code"] or header["qform_code"])
        unit = _MILLIMETRES.get(int(header["xyzt_units"]) & 7, 1.0)
    elif isinstance(image, nibabel.AnalyzeImage):
        oriented = any(file.suffix.lower() == ".mat" for file in files_of(path))
    else:
        oriented = True
    affine = image.affine if oriented else _stated(header.get_zooms(), path, orientation)
    return np.diag([unit, unit, unit, 1]) @ affine


def _stated(zooms: tuple[float, ...], path: Path, orientation: str | None) -> np.ndarray:
    """The affine of a volume whose header gives voxel sizes only."""
    codes = "LAS" if _OASIS_ATLAS.search(path.name) else orientation
    if codes is None:
        raise DataError(
            "its header does not say which way the head lies: give the directions of its "
            "three axes, as in preprocess.orientation=LAS"
        )
    affine = np.diag([0.0, 0, 0, 1])
    for axis, (direction, sign) in enumerate(orientations.axcodes2ornt(tuple(codes))):
        affine[int(direction), axis] = sign * (*zooms, 1)[axis]
    return affine
