"""N4 bias correction, then affine and non-linear registration to the MNI152 template.

The template shows a brain without a skull, so every comparison is confined to its brain mask.
That lets whole heads and skull-stripped scans take the same path.
"""

from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from nibabel.affines import from_matvec
from scipy import ndimage

from fedad.config.preprocess import GRID
from fedad.data.imaging.head import brain_centre
from fedad.data.imaging.intensity import rescale
from fedad.data.imaging.read import read
from fedad.data.imaging.record import Record
from fedad.data.imaging.remarks import POOR_REGISTRATION
from fedad.data.imaging.scan import to_ras, voxel_sizes
from fedad.data.imaging.slicing import MNI_AFFINE, MNI_CENTRE, coarsen, resample
from fedad.errors import DataError

_TEMPLATE = "datasets/data/mni_icbm152_t1_tal_nlin_sym_09a_converted.nii.gz"
_POOR_MATCH = 0.55
_PLAUSIBLE_SCALE = (0.7, 1.3)
_LEAST_COVERED = 0.9

# Sums split over threads differ in their last digits from run to run, and an optimizer magnifies
# that. Scans run side by side instead.
sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)


def register(values: np.ndarray, affine: np.ndarray) -> Record:
    """A scan's bias field and its way to the template, with a note if the fit is poor."""
    values, affine = to_ras(values, affine)
    centre = brain_centre(values, affine)
    head = _image(*coarsen(_unit_range(values), affine, 2.0))
    try:
        linear: Any = _align(head, _as_affine(_start(head, centre)), shrink=3, step_mm=2.0)
        bias = _log_bias(head, linear)
        head = _corrected(head, bias)
        linear = _align(head, linear, shrink=2, step_mm=1.0)
        field = _deform(_onto_template(head, linear))
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[-1].split("): ")[-1]
        raise DataError(f"it cannot be registered to a brain template ({cause})") from error
    arrays = {
        "linear": np.array(linear.GetParameters()),
        # The field is smooth, so every second voxel describes it.
        "field": sitk.GetArrayFromImage(field)[::2, ::2, ::2].astype(np.float16),
        "log_bias": sitk.GetArrayFromImage(bias).T.astype(np.float16),
        "log_bias_affine": _affine_of(bias),
    }
    return Record(arrays, _judge(head, linear, _warp(arrays)))


def to_template(
    values: np.ndarray, affine: np.ndarray, found: Record, mm: float
) -> tuple[np.ndarray, np.ndarray]:
    """The corrected scan in MNI space, interpolated once onto voxels of `mm`, and its affine."""
    bias = _image(found.arrays["log_bias"].astype(np.float32), found.arrays["log_bias_affine"])
    source = _corrected(_image(*coarsen(_unit_range(values), affine, mm)), bias)
    grid = MNI_AFFINE @ np.diag([mm / 2, mm / 2, mm / 2, 1])
    shape = tuple(round((side - 1) * 2 / mm) + 1 for side in GRID)
    result = sitk.Resample(source, _image(np.zeros(shape, np.float32), grid), _warp(found.arrays))
    return sitk.GetArrayFromImage(result).T, grid


def _unit_range(values: np.ndarray) -> np.ndarray:
    return (values - values.min()) / np.ptp(values)


def _warp(arrays: dict[str, np.ndarray]) -> sitk.Transform:
    linear: Any = sitk.AffineTransform(3)
    linear.SetCenter(MNI_CENTRE.tolist())
    linear.SetParameters(arrays["linear"].tolist())
    field = sitk.GetImageFromArray(arrays["field"].astype(np.float64), isVector=True)
    field.SetOrigin(MNI_AFFINE[:3, 3].tolist())
    field.SetSpacing((2 * voxel_sizes(MNI_AFFINE)).tolist())
    return sitk.CompositeTransform([linear, sitk.DisplacementFieldTransform(field)])


def _affine_of(image: sitk.Image) -> np.ndarray:
    axes = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    return from_matvec(axes, image.GetOrigin())


def _image(values: np.ndarray, affine: np.ndarray) -> sitk.Image:
    """ITK would call these coordinates LPS. They are RAS in every image here, which is as good."""
    image = sitk.GetImageFromArray(np.ascontiguousarray(values.T))
    sizes = voxel_sizes(affine)
    image.SetSpacing(sizes.tolist())
    image.SetDirection((affine[:3, :3] / sizes).ravel().tolist())
    image.SetOrigin(affine[:3, 3].tolist())
    return image


@cache
def _template_values() -> np.ndarray:
    # Importing nilearn takes seconds, and only its file is needed.
    package: Any = find_spec("nilearn")
    scan = read(Path(package.origin).parent / _TEMPLATE)
    assert scan.affine is not None
    values, affine = to_ras(scan.values, scan.affine)
    return rescale(resample(*coarsen(values, affine, 2.0), MNI_AFFINE, GRID), "minmax")


def _template() -> sitk.Image:
    """A new image each time, because ITK's filters write to their inputs' metadata."""
    return _image(_template_values(), MNI_AFFINE)


@cache
def _brain_values() -> np.ndarray:
    return ndimage.binary_fill_holes(ndimage.binary_closing(_template_values() > 0.2, iterations=2))


def _brain(margin: bool = False) -> sitk.Image:
    brain = ndimage.binary_dilation(_brain_values()) if margin else _brain_values()
    return _image(brain.astype(np.uint8), MNI_AFFINE)


def _onto_template(image: sitk.Image, transform: sitk.Transform) -> sitk.Image:
    return sitk.Resample(image, _template(), transform)


def _start(head: sitk.Image, centre: np.ndarray) -> sitk.Transform:
    """The best of several nods of the head, the one direction in which people lie far apart."""
    candidates = []
    for degrees in range(-45, 46, 15):
        start: Any = sitk.Similarity3DTransform()
        start.SetCenter(MNI_CENTRE.tolist())
        start.SetTranslation((centre - MNI_CENTRE).tolist())
        start.SetRotation((1, 0, 0), np.radians(degrees))
        start.SetScale(0.9)  # the template is larger than most brains
        candidates.append(_align(head, start, shrink=4, step_mm=4.0))
    return max(candidates, key=lambda transform: _match(head, transform))


def _align(head: sitk.Image, start: sitk.Transform, shrink: int, step_mm: float) -> sitk.Transform:
    method: Any = sitk.ImageRegistrationMethod()
    method.SetMetricAsMattesMutualInformation(32)
    method.SetMetricFixedMask(_brain(margin=True))
    method.SetInterpolator(sitk.sitkLinear)
    method.SetShrinkFactorsPerLevel([shrink])
    # More blur would merge the scalp with the brain, and draw the template's edge out to it.
    method.SetSmoothingSigmasPerLevel([min(shrink / 2, 2)])
    method.SetOptimizerAsRegularStepGradientDescent(
        learningRate=1.0,
        minStep=1e-3,
        numberOfIterations=70,
        relaxationFactor=0.7,
        gradientMagnitudeTolerance=1e-10,
        estimateLearningRate=method.EachIteration,
        maximumStepSizeInPhysicalUnits=step_mm,
    )
    method.SetOptimizerScalesFromPhysicalShift()
    method.SetInitialTransform(start, inPlace=True)
    method.Execute(_template(), head)
    return start


def _as_affine(transform: Any) -> sitk.Transform:
    return sitk.AffineTransform(
        transform.GetMatrix(), transform.GetTranslation(), transform.GetCenter()
    )


def _log_bias(head: sitk.Image, linear: sitk.Transform) -> sitk.Image:
    """N4, fitted inside the brain, which the first alignment has found."""
    small = sitk.BinShrink(head, [max(1, round(4 / size)) for size in head.GetSpacing()])
    brain = sitk.Resample(_brain(), small, linear.GetInverse(), sitk.sitkNearestNeighbor)
    n4: Any = sitk.N4BiasFieldCorrectionImageFilter()
    n4.SetMaximumNumberOfIterations([30, 30, 20])
    n4.Execute(small, brain & (small > 0))
    return n4.GetLogBiasFieldAsImage(small)


def _corrected(image: sitk.Image, log_bias: sitk.Image) -> sitk.Image:
    field = sitk.Resample(log_bias, image, useNearestNeighborExtrapolator=True)
    return image * sitk.ExpNegative(field)


def _deform(aligned: sitk.Image) -> sitk.Image:
    """Diffeomorphic demons, kept smooth: the ventricles' size is evidence, not misalignment."""
    template, brain = _template(), _brain()
    moving = sitk.HistogramMatching(sitk.Mask(aligned, brain), template, 256, 7)
    field = sitk.Image(GRID, sitk.sitkVectorFloat64)
    for shrink, iterations in ((2, 30), (1, 15)):
        fixed = sitk.BinShrink(template, [shrink] * 3)
        demons: Any = sitk.DiffeomorphicDemonsRegistrationFilter()
        demons.SetNumberOfIterations(iterations)
        demons.SetStandardDeviations(2.0)
        start = sitk.Resample(field, fixed)
        field = demons.Execute(fixed, sitk.BinShrink(moving, [shrink] * 3), start)
    return field


def _match(head: sitk.Image, transform: sitk.Transform) -> float:
    """The correlation with the template inside the brain."""
    template = _template_values()
    inside = template > 0.2
    moved = sitk.GetArrayFromImage(_onto_template(head, transform)).T[inside]
    return float(np.corrcoef(moved, template[inside])[0, 1]) if np.ptp(moved) else 0.0


def _judge(head: sitk.Image, linear: Any, warp: sitk.Transform) -> tuple[str, ...]:
    scales = np.linalg.svd(np.reshape(linear.GetMatrix(), (3, 3)), compute_uv=False)
    seen = sitk.GetArrayFromImage(_onto_template(head * 0 + 1, linear)).T
    covered, match = seen[_brain_values()].mean(), _match(head, warp)
    smallest, largest = _PLAUSIBLE_SCALE
    # The texts hold no figure of one scan, so that all scans with a fault share one note.
    faults = {
        f"the correlation with the template is below {_POOR_MATCH}": match < _POOR_MATCH,
        f"the brain is not {smallest} to {largest} times the template's size": (
            scales.min() < smallest or scales.max() > largest
        ),
        f"under {_LEAST_COVERED:.0%} of the brain is covered": covered < _LEAST_COVERED,
    }
    found = "; ".join(fault for fault, present in faults.items() if present)
    return (f"{POOR_REGISTRATION} ({found})",) if found else ()
