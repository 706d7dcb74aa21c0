"""DICOM: a folder that holds one series, an enhanced multi-frame file, or a single image."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pydicom

from fedad.data.imaging import dicom_pixels, remarks
from fedad.data.imaging.files import PICTURES, VOLUMES, files_of
from fedad.data.imaging.scan import ReadOptions, Scan, check_size, placed
from fedad.errors import DataError

_NOT_DICOM = (".xml", ".txt", ".json", ".csv", ".html", ".pdf", ".log", ".db", ".ini", ".md")
_LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])
_STEP_TOLERANCE = 0.2  # as a share of the step between slices
_SHORTEST_BLOCK = 3  # fewer wide steps in a row are missing slices, not thicker ones

# Anonymisers often write UIDs that break the standard, and pydicom would warn about each one.
pydicom.config.settings.reading_validation_mode = pydicom.config.IGNORE


@dataclass(frozen=True)
class _Frame:
    series: str
    image: Scan
    inverted: bool
    spacing: np.ndarray  # mm between rows, then between columns
    directions: np.ndarray | None  # along a row, then down a column, in LPS
    position: np.ndarray | None


def read_dicom(path: Path, options: ReadOptions) -> Scan:
    frames = _series(path, options) if path.is_dir() else list(_frames(path, options))
    if not frames:
        raise DataError("it holds no DICOM image")
    first = frames[0]
    if (series := len({frame.series for frame in frames})) > 1:
        raise DataError(f"it holds {series} DICOM series: give each a folder of its own")
    if len({frame.image.values.shape for frame in frames}) > 1:
        raise DataError("its slices differ in size")
    frames, heights = _in_order(frames) if len(frames) > 1 else (frames, np.zeros(1))
    images, levels = [frame.image for frame in frames], _even_levels(heights)
    notes = tuple(dict.fromkeys(note for image in images for note in image.notes))
    if levels is not heights:
        notes += (remarks.UNEVEN,)
        check_size((*first.image.values.shape, len(levels)))

    def stack(planes: list[np.ndarray]) -> np.ndarray:
        values = np.stack(planes) if levels is heights else _interpolated(planes, heights, levels)
        return np.nanmax(values) + np.nanmin(values) - values if first.inverted else values

    values, display = stack([image.values for image in images]), None
    if any(image.display is not None for image in images):
        display = stack([i.values[..., None] if i.display is None else i.display for i in images])
    if first.directions is None:
        aspect = float(first.spacing[0] / first.spacing[1])
        return Scan(values[0], None, aspect, notes, None if display is None else display[0])
    affine = np.eye(4)
    affine[:3, :2] = first.directions.T * first.spacing[::-1]
    affine[:3, 2] = np.cross(*first.directions)
    if (start := frames[0].position) is not None:
        affine[:3, 3] = start
        if len(frames) > 1:
            affine[:3, 2] = (frames[-1].position - start) / (len(levels) - 1)
    display = None if display is None else display.swapaxes(0, 2)
    return placed(values.T, _LPS_TO_RAS @ affine, notes, display)


def _series(folder: Path, options: ReadOptions) -> list[_Frame]:
    others = _NOT_DICOM + PICTURES + VOLUMES
    files = [file for file in files_of(folder) if not file.name.lower().endswith(others)]
    frames: list[_Frame] = []
    for file in files:
        try:
            frames += _frames(file, options, len(files))
        except DataError as error:
            raise DataError(f"{file.name}: {error}") from error
        except Exception as error:  # on damaged bytes pydicom raises errors of every kind
            raise DataError(f"{file.name} is truncated, damaged or unreadable ({error})") from error
        if frames:
            check_size((*frames[0].image.values.shape, len(frames)))
    return frames


def _frames(file: Path, options: ReadOptions, files_in_series: int = 1) -> Iterator[_Frame]:
    # Older files lack the preamble. Large pixel data waits until there is memory for it.
    header = pydicom.dcmread(file, force=True, defer_size=2**22)
    if not _has_image(header):
        return
    if "MOSAIC" in (header.get("ImageType") or ()):
        raise DataError("it is a mosaic from a 4D series, where one volume is needed")
    count = int(header.get("NumberOfFrames") or 1)
    check_size((header.Rows, header.Columns))
    size = check_size((header.Rows, header.Columns, count))
    options.reserve(size * header.SamplesPerPixel * files_in_series)
    for index, stored in enumerate(dicom_pixels.decompress(header, count)):
        plane = _group(header, index, "PlaneOrientationSequence").get("ImageOrientationPatient")
        position = _group(header, index, "PlanePositionSequence").get("ImagePositionPatient")
        spacing = _group(header, index, "PixelMeasuresSequence").get("PixelSpacing")
        spacing = spacing or header.get("ImagerPixelSpacing") or header.get("PixelAspectRatio")
        sizes = np.array(spacing or (1, 1), float)
        if not (np.isfinite(sizes) & (sizes > 0)).all():
            raise DataError(f"its header claims an impossible pixel spacing, {spacing}")
        units = _group(header, index, "PixelValueTransformationSequence")
        is_alone = count == 1 and (files_in_series == 1 or not position)
        curve = _group(header, index, "FrameVOILUTSequence") if is_alone else None
        yield _Frame(
            series=str(header.get("SeriesInstanceUID")),
            image=dicom_pixels.to_image(stored, header, units, curve, options),
            inverted=header.PhotometricInterpretation == "MONOCHROME1",
            spacing=sizes,
            directions=np.array(plane, float).reshape(2, 3) if plane else None,
            position=np.array(position, float) if position else None,
        )


def _has_image(header: pydicom.Dataset) -> bool:
    """False for a report, an index or a vendor's own data, which lie among the slices."""
    if any(name in header for name in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        return True
    kind = header.file_meta.get("MediaStorageSOPClassUID") or header.get("SOPClassUID")
    if kind is None:
        raise DataError("it is damaged, or not NIfTI, Analyze, DICOM, PNG, JPEG or TIFF")
    is_vendors = kind.is_private and "SOPClassUID" in header and "BitsAllocated" not in header
    if is_vendors or ("Storage" in kind.name and "Image" not in kind.name):
        return False
    raise DataError("the file is truncated: it ends before its pixels")


def _group(header: pydicom.Dataset, frame: int, name: str) -> Any:
    """Where a frame's attribute is: enhanced files keep it per frame, or once for all."""
    places = (("PerFrameFunctionalGroupsSequence", frame), ("SharedFunctionalGroupsSequence", 0))
    for place, index in places:
        if (groups := header.get(place)) and (found := groups[index].get(name)):
            return found[0]
    return header


def _in_order(frames: list[_Frame]) -> tuple[list[_Frame], np.ndarray]:
    """The frames by position, whatever their names and numbers, and their heights in mm."""
    if any(frame.position is None or frame.directions is None for frame in frames):
        raise DataError(f"its {len(frames)} frames have no positions, so they are not a volume")
    directions = np.array([frame.directions for frame in frames])
    if np.ptp(directions, axis=0).max() > 0.01:
        raise DataError("its slices lie in different planes, as a localizer's do")
    heights = np.array([frame.position for frame in frames]) @ np.cross(*directions[0])
    order = heights.argsort()
    if (places := 1 + int((np.diff(heights[order]) > 0.01).sum())) < len(frames):
        raise DataError(
            f"it has {len(frames)} images at {places} positions: it is a 4D series (several "
            "times or echoes) or holds copies, where one volume is needed"
        )
    return [frames[index] for index in order], heights[order]


def _even_levels(heights: np.ndarray) -> np.ndarray:
    """`heights` itself if they are even, or else even ones at about their finest step.

    A head CT often has thin slices through the skull base and thick ones above. A few steps that
    are wider than those on either side are instead a gap, where files are missing.
    """
    steps = np.diff(heights)
    if not steps.size or np.ptp(steps) <= _STEP_TOLERANCE * np.median(steps):
        return heights
    changes = abs(np.diff(steps)) > _STEP_TOLERANCE * np.minimum(steps[:-1], steps[1:])
    blocks = np.split(steps, np.flatnonzero(changes) + 1)
    widths = [0.0, *(block.mean() for block in blocks), 0.0]
    ends = itertools.accumulate(map(len, blocks))
    for index, (block, end) in enumerate(zip(blocks, ends, strict=True)):
        if len(block) < _SHORTEST_BLOCK and block.mean() > max(widths[index], widths[index + 2]):
            raise DataError(
                f"slices are missing after number {end - len(block) + 1} of {len(heights)}: they "
                f"lie {steps.min():.3g} to {steps.max():.3g} mm apart. Copy the whole series again"
            )
    finest = max(steps.min(), np.median(steps) / 8)
    return np.linspace(heights[0], heights[-1], round(steps.sum() / finest) + 1)


def _interpolated(planes: list[np.ndarray], heights: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """The planes at `levels`, each a linear blend of the two nearest."""
    result = np.empty((len(levels), *planes[0].shape), np.float32)
    for level, position in enumerate(np.interp(levels, heights, range(len(planes)))):
        below, above = planes[int(position)], planes[int(np.ceil(position))]
        result[level] = below * (1 - position % 1) + above * (position % 1)
    return result
