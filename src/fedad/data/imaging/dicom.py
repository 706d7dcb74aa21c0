"""DICOM: a folder that holds one series, an enhanced multi-frame file, or a single image."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import pixels

from fedad.data.imaging.files import PICTURES, VOLUMES, files_of
from fedad.data.imaging.scan import Scan, check_size, placed, to_grey
from fedad.errors import DataError

_BYSTANDERS = (".xml", ".txt", ".json", ".csv", ".html", ".pdf", ".log", ".db", ".ini")
_LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])

# Anonymisers often write UIDs that break the standard, and pydicom would warn about each one.
pydicom.config.settings.reading_validation_mode = pydicom.config.IGNORE


@dataclass(frozen=True)
class _Frame:
    series: str
    values: np.ndarray
    inverted: bool
    spacing: np.ndarray  # mm between rows, then between columns
    directions: np.ndarray | None  # along a row, then down a column, in LPS
    position: np.ndarray | None
    notes: tuple[str, ...]


def read_dicom(path: Path) -> Scan:
    frames = _series(path) if path.is_dir() else list(_frames(path))
    if not frames:
        raise DataError("it holds no DICOM image")
    first = frames[0]
    if (series := len({frame.series for frame in frames})) > 1:
        raise DataError(f"it holds {series} DICOM series: give each a folder of its own")
    if len({frame.values.shape for frame in frames}) > 1:
        raise DataError("its slices differ in size")
    frames, step = _in_order(frames) if len(frames) > 1 else (frames, None)
    values = np.stack([frame.values for frame in frames])
    if first.inverted:
        values = values.max() + values.min() - values
    notes = tuple(dict.fromkeys(note for frame in frames for note in frame.notes))
    if first.directions is None:
        return Scan(values[0], None, float(first.spacing[0] / first.spacing[1]), notes)
    affine = np.eye(4)
    affine[:3, :2] = first.directions.T * first.spacing[::-1]
    affine[:3, 2] = np.cross(*first.directions) if step is None else step
    affine[:3, 3] = 0 if frames[0].position is None else frames[0].position
    return placed(values.T, _LPS_TO_RAS @ affine, notes)


def _series(folder: Path) -> list[_Frame]:
    frames: list[_Frame] = []
    for file in files_of(folder):
        if file.name.lower().endswith(_BYSTANDERS + PICTURES + VOLUMES):
            continue
        try:
            frames += _frames(file)
        except DataError as error:
            raise DataError(f"{file.name}: {error}") from error
        except Exception as error:  # on damaged bytes pydicom raises errors of every kind
            raise DataError(f"{file.name} is truncated, damaged or unreadable ({error})") from error
        if frames:
            check_size((*frames[0].values.shape, len(frames)))
    return frames


def _frames(file: Path) -> Iterator[_Frame]:
    header = pydicom.dcmread(file, force=True)  # older files lack the preamble
    if "PixelData" not in header and "FloatPixelData" not in header:
        kind = header.file_meta.get("MediaStorageSOPClassUID") or header.get("SOPClassUID")
        if kind is None:
            raise DataError("it is damaged, or not NIfTI, Analyze, DICOM, PNG, JPEG or TIFF")
        if "Storage" in kind.name and "Image" not in kind.name:
            return  # a report or an index beside the images
        raise DataError("the file is truncated: it ends before its pixels")
    if "MOSAIC" in (header.get("ImageType") or ()):
        raise DataError("it is a mosaic from a 4D series, where one volume is needed")
    count = int(header.get("NumberOfFrames") or 1)
    check_size((header.Rows, header.Columns))
    check_size((header.Rows, header.Columns, count))
    stored, notes = _stored(header)
    for index, values in enumerate(stored.reshape(count, header.Rows, header.Columns)):
        plane = _group(header, index, "PlaneOrientationSequence").get("ImageOrientationPatient")
        position = _group(header, index, "PlanePositionSequence").get("ImagePositionPatient")
        spacing = _group(header, index, "PixelMeasuresSequence").get("PixelSpacing")
        spacing = spacing or header.get("ImagerPixelSpacing") or header.get("PixelAspectRatio")
        sizes = np.array(spacing or (1, 1), float)
        if not (np.isfinite(sizes) & (sizes > 0)).all():
            raise DataError(f"its header claims an impossible pixel spacing, {spacing}")
        yield _Frame(
            series=str(header.get("SeriesInstanceUID")),
            values=_rescaled(values, _group(header, index, "PixelValueTransformationSequence")),
            inverted=header.PhotometricInterpretation == "MONOCHROME1",
            spacing=sizes,
            directions=np.array(plane, float).reshape(2, 3) if plane else None,
            position=np.array(position, float) if position else None,
            notes=notes,
        )


def _stored(header: pydicom.Dataset) -> tuple[np.ndarray, tuple[str, ...]]:
    # The standard's default, for files that have no meta information.
    default = pydicom.uid.ImplicitVRLittleEndian
    syntax = header.file_meta.setdefault("TransferSyntaxUID", default).value
    if not pixels.get_decoder(syntax).is_available:
        raise DataError(f"its compression, {syntax.name}, needs `pip install python-gdcm`")
    try:
        values = pixels.pixel_array(header)
    except RuntimeError as error:
        raise DataError(
            f"its pixels, compressed as {syntax.name}, are damaged or need another of pydicom's "
            "decoders: convert it to NIfTI, for example with dcm2niix"
        ) from error
    if header.PhotometricInterpretation == "PALETTE COLOR":
        return to_grey(pixels.apply_color_lut(values, header))
    return to_grey(values) if header.SamplesPerPixel == 3 else (values, ())


def _rescaled(values: np.ndarray, group: pydicom.Dataset) -> np.ndarray:
    if group.get("ModalityLUTSequence"):
        return pixels.apply_modality_lut(values, group).astype(np.float32)
    slope, intercept = group.get("RescaleSlope") or 1, group.get("RescaleIntercept") or 0
    return values.astype(np.float32) * np.float32(slope) + np.float32(intercept)


def _group(header: pydicom.Dataset, frame: int, name: str) -> Any:
    """Where a frame's attribute is: enhanced files keep it per frame, or once for all."""
    places = (("PerFrameFunctionalGroupsSequence", frame), ("SharedFunctionalGroupsSequence", 0))
    for place, index in places:
        if (groups := header.get(place)) and (found := groups[index].get(name)):
            return found[0]
    return header


def _in_order(frames: list[_Frame]) -> tuple[list[_Frame], np.ndarray]:
    """The frames by position, whatever their names and numbers, and the step between them."""
    if any(frame.position is None or frame.directions is None for frame in frames):
        raise DataError(f"its {len(frames)} frames have no positions, so they are not a volume")
    directions = np.array([frame.directions for frame in frames])
    if np.ptp(directions, axis=0).max() > 0.01:
        raise DataError("its slices lie in different planes, as a localizer's do")
    positions = np.array([frame.position for frame in frames])
    heights = positions @ np.cross(*directions[0])
    order = heights.argsort()
    gaps = np.diff(heights[order])
    if (places := 1 + int((gaps > 0.01).sum())) < len(frames):
        raise DataError(
            f"it has {len(frames)} images at {places} positions: it is a 4D series (several "
            "times or echoes) or holds copies, where one volume is needed"
        )
    if np.ptp(gaps) > 0.2 * np.median(gaps):
        raise DataError(
            f"slices are missing or uneven: they lie {gaps.min():.3g} to {gaps.max():.3g} mm apart"
        )
    step = (positions[order[-1]] - positions[order[0]]) / len(gaps)
    return [frames[index] for index in order], step
