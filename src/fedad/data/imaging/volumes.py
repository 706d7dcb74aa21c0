"""NIfTI, Analyze and MGH volumes."""

import math
import re
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel import orientations
from nibabel.openers import ImageOpener
from numpy.lib.recfunctions import structured_to_unstructured

from fedad.data.imaging import remarks
from fedad.data.imaging.files import PAIRS, files_of
from fedad.data.imaging.scan import ReadOptions, Scan, check_size, from_colour, placed
from fedad.errors import DataError

# OASIS-1 documents its atlas-space files as LAS. Its raw and native-space files are not.
_OASIS_ATLAS = re.compile(r"OAS1_\d+_MR\d.*_t88_", re.IGNORECASE)
_MILLIMETRES = {1: 1000.0, 3: 0.001}  # by NIfTI's code for metres and for microns


def read_volume(path: Path, options: ReadOptions) -> Scan:
    _check_name(path)
    image: Any = nibabel.load(path, mmap=False)
    shape, rest = (*image.shape, 1, 1)[:3], image.shape[3:]
    size, per_voxel = check_size(shape), math.prod(map(int, rest))
    # NIfTI keeps time in the fourth axis, and a voxel's components in the fifth.
    is_colour = rest in ((1, 3), (1, 4))
    if per_voxel != 1 and not is_colour:
        raise DataError(
            f"it is a 4D series of {per_voxel} volumes ({' x '.join(map(str, image.shape))}), "
            "where one volume is needed"
        )
    options.reserve(size * (len(image.dataobj.dtype) or per_voxel))
    values = _values(image).reshape((*shape, -1), order="F")
    if is_colour and values.min() < 0:
        raise DataError("it holds a vector field, not an image: save one component or the length")
    scan = from_colour(values) if values.shape[-1] > 1 else Scan(values[..., 0])
    notes = (remarks.MIRRORED,) if _sides_disagree(image) else ()
    return placed(scan.values, _affine(image, path, options.orientation), notes, scan.display)


def _check_name(path: Path) -> None:
    """nibabel goes by a file's name, and would call a misnamed one damaged."""
    name = path.name.lower()
    if name.endswith(PAIRS) and len(files_of(path)) < 2:
        raise DataError("it is half of a pair: both its .hdr and its .img file are needed")
    with path.open("rb") as file:
        start = file.read(348)
    if name.endswith(".nii") and start.startswith(b"\x1f\x8b"):
        raise DataError("it is compressed with gzip: rename it to end in .nii.gz")
    if name.endswith(".nii.gz") and start[344:] == b"n+1\0":
        raise DataError("it is not compressed: rename it to end in .nii")


def _sides_disagree(image: Any) -> bool:
    """Whether a NIfTI header's two transforms differ on which side is the patient's left."""
    if not isinstance(image, nibabel.Nifti1Pair):
        return False
    try:
        forms = [image.get_qform(coded=True)[0], image.get_sform(coded=True)[0]]
    except (ValueError, nibabel.spatialimages.HeaderDataError):  # an unusable qform says nothing
        return False
    if any(form is None or not np.isfinite(form).all() for form in forms):
        return False
    qform, sform = (form[:3, :3] for form in forms)
    is_mirrored = np.linalg.det(qform) * np.linalg.det(sform) < 0
    # A first row says how each array axis runs from left to right.
    is_turned = qform[0] @ sform[0] < -0.5 * np.linalg.norm(qform[0]) * np.linalg.norm(sform[0])
    return bool(is_mirrored or is_turned)


def _values(image: Any) -> np.ndarray:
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
        return structured_to_unstructured(raw.T)
    values = raw.T.astype(np.float32, copy=False)
    if (stored.slope, stored.inter) != (1, 0):
        values *= np.float32(stored.slope)
        values += np.float32(stored.inter)
    return values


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
