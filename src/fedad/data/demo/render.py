"""Drawing a synthetic head: the template, reshaped for a person, shrunk by disease and scanned.

Every step works point by point, so a plane costs a hundredth of a volume and equals its slice.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from fedad.config.preprocess import GRID
from fedad.data.demo.atlas import AXES, ORIGIN, VOXEL, atlas
from fedad.data.demo.subjects import SITES, DemoScan
from fedad.data.imaging.slicing import MNI_CENTRE
from fedad.seeds import generator

_FLUID, _BONE = 0.22, 0.08
_BEYOND = 16.0  # mm from the brain, outside any scalp
_NOISE = generator("demo", "noise").standard_normal(2 * np.prod(GRID), np.float32)


@dataclass(frozen=True)
class _Scanner:
    gamma: float
    shading: tuple[float, float, float]  # change in brightness per 100 mm along each axis
    fat: float
    noise: float


_SCANNERS = dict(
    zip(
        SITES,
        (
            _Scanner(1.0, (0.0, 0.04, 0.0), 0.95, 0.015),
            _Scanner(1.25, (0.1, 0.0, -0.08), 0.7, 0.025),
            _Scanner(0.85, (-0.04, -0.12, 0.08), 1.15, 0.035),
        ),
        strict=True,
    )
)


def render(scan: DemoScan, grid: Sequence[np.ndarray] = AXES) -> np.ndarray:
    """The scan at every combination of these x, y and z coordinates, in RAS millimetres."""
    person = generator("demo", "anatomy", scan.subject.number)
    visit = generator("demo", "visit", scan.name)
    scanner = _SCANNERS[scan.subject.site]

    # The head lies a little differently at each visit.
    head = [line - shift for line, shift in zip(grid, visit.normal(0, 0.7, 3), strict=True)]
    voxels = _in_template(head, person, visit)
    depth = _sample(atlas().brain, voxels)
    near = depth < _BEYOND
    texture = _field(head, 12, person)[near]
    image = np.zeros(depth.shape, np.float32)
    image[near] = _tissue(voxels[:, near], depth[near], texture, scan.severity, scanner.fat, person)

    image **= scanner.gamma
    image *= 1 + _linear(np.array(scanner.shading) / 100, grid)
    # Noise is looked up by voxel, so that it is the same whichever planes are asked for.
    nearest = (
        np.rint((line - at) / VOXEL).astype(int) for line, at in zip(grid, ORIGIN, strict=True)
    )
    voxel = np.ravel_multi_index(np.ix_(*nearest), GRID, mode="wrap")
    image += scanner.noise * _NOISE[visit.integers(len(_NOISE) // 2) + voxel]
    return 1000 * np.abs(image)


def _in_template(
    head: Sequence[np.ndarray], person: np.random.Generator, visit: np.random.Generator
) -> np.ndarray:
    """Where each point of this head lies in the template, in voxels: (3, *sides)."""
    # The head is a little smaller than the template, so that its scalp fits in the grid.
    stretch = np.diag(person.normal((1.06, 1.08, 1.03), 0.022))
    tilt = np.cross(np.eye(3), person.normal(0, 0.02, 3) + visit.normal(0, 0.012, 3))
    centred = [line - centre for line, centre in zip(head, MNI_CENTRE, strict=True)]
    return np.stack(
        [
            _linear(row / VOXEL, centred)
            + float((centre - origin) / VOXEL)
            + 1.6 / VOXEL * _field(head, 40, person)
            + 0.9 / VOXEL * _field(head, 14, person)
            for row, centre, origin in zip(stretch + tilt, MNI_CENTRE, ORIGIN, strict=True)
        ]
    )


def _tissue(
    voxels: np.ndarray,
    depth: np.ndarray,
    texture: np.ndarray,
    severity: float,
    fat: float,
    person: np.random.Generator,
) -> np.ndarray:
    maps = atlas()
    # Disease does not take the three structures in step, and nobody starts with the same ones.
    ventricles, hippocampi, cortex = (severity + 0.5 + person.normal(0, 0.2, 3)).clip(0).tolist()
    skull, scalp = person.uniform(3, 6), person.uniform(3, 6)

    t1 = _sample(maps.t1, voxels) * (1 + 0.04 * texture)
    # The darkest cortex lines the sulci, so they widen as the threshold rises.
    t1 = _blend(t1, _FLUID, 0.75 * _step(0.42 + 0.1 * cortex - t1, 0.3) * _step(depth + 30, 10))
    t1 = _blend(t1, _FLUID, _step(1.9 * ventricles - _sample(maps.ventricles, voxels) - 1, 2.5))
    t1 = _blend(t1, _FLUID, _step(1.3 * hippocampi - _sample(maps.horns, voxels), 2.5))

    t1 = _blend(t1, _BONE, _step(depth - 1.5, 2))
    beyond_skull = depth - 1.5 - skull - 0.6 * texture
    t1 = _blend(t1, fat * (1 + 0.15 * texture), _step(beyond_skull, 2))
    return _blend(t1, 0, _step(np.maximum(beyond_skull - scalp, depth - _BEYOND + 1), 2)).clip(0)


def _field(lines: Sequence[np.ndarray], spacing: float, rng: np.random.Generator) -> np.ndarray:
    """Smooth noise with a deviation near 1, that changes over about `spacing` mm."""
    knots = [np.arange(axis[0] - spacing, axis[-1] + 2 * spacing, spacing) for axis in AXES]
    field = rng.standard_normal([len(line) for line in knots], np.float32)
    for axis in np.argsort([len(line) for line in lines], kind="stable"):
        weights = np.exp(-2 * ((lines[axis][:, None] - knots[axis]) / spacing) ** 2)
        weights[weights < 1e-6] = 0  # or float32 meets denormals, which are slow
        weights /= np.linalg.norm(weights, axis=1, keepdims=True)
        field = (field.swapaxes(axis, 2) @ weights.T.astype(np.float32)).swapaxes(axis, 2)
    return field


def _linear(slopes: np.ndarray, lines: Sequence[np.ndarray]) -> np.ndarray:
    x, y, z = np.ix_(*(np.float32(s * line) for s, line in zip(slopes, lines, strict=True)))
    return x + y + z


def _sample(values: np.ndarray, voxels: np.ndarray) -> np.ndarray:
    return ndimage.map_coordinates(values, voxels, order=1, mode="nearest")


def _step(distance: np.ndarray, width: float) -> np.ndarray:
    """0 well below zero, 1 well above, and a ramp `width` wide between."""
    return (distance / width + 0.5).clip(0, 1)


def _blend(old: np.ndarray, new: np.ndarray | float, share: np.ndarray) -> np.ndarray:
    return old + (new - old) * share
