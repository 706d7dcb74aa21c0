"""A synthetic cohort drawn from the MNI template: for trying fedad out, never for a result.

Drawing needs nibabel and scipy, which are imported only when the cache does not have the pixels.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from fedad.config import identity
from fedad.config.data import Data
from fedad.config.preprocess import ImageSettings
from fedad.console import progress
from fedad.data.cache import cached_rows
from fedad.data.demo import subjects
from fedad.data.manifest import COLUMNS, Manifest
from fedad.data.pixels import Pixels, row_shape
from fedad.errors import ConfigError
from fedad.seeds import digest

if TYPE_CHECKING:
    from nibabel import Nifti1Image

MAX_PEOPLE = 50_000
_FEATURES = ("age", "sex", "apoe4")
_VERSION = 2  # raise it with any change to the people or their pictures: caches and runs key on it


def manifest(data: Data) -> Manifest:
    """The first `data.people` people, less those whose label is not in `data.classes`."""
    _refuse_files(data)
    if data.people is None or data.people > MAX_PEOPLE:
        raise ConfigError(f"data.people must be a number of people, up to {MAX_PEOPLE:,}")
    classes = _classes(data)
    people = map(subjects.subject, range(1, data.people + 1))
    everything = [subjects.Scan(one, visit + 1) for one in people for visit in range(one.visits)]
    scans = [scan for scan in everything if scan.subject.label in classes]
    rows = [(scan.name, scan.subject.name, scan.subject.site, scan.subject.label) for scan in scans]
    return Manifest(
        rows=pd.DataFrame(rows, columns=list(COLUMNS)),
        features=_features(scans, data),
        classes=classes,
        root=Path(),
        synthetic=True,
        left_out=tuple(
            (scan.name, f"the label '{scan.subject.label}' is not in data.classes")
            for scan in everything
            if scan.subject.label not in classes
        ),
    )


def fingerprints(manifest: Manifest) -> tuple[str, ...]:
    """A scan follows from its name, so nothing is drawn."""
    return tuple(digest("demo", _VERSION, image) for image in manifest.rows["image"])


def pixels(manifest: Manifest, config: ImageSettings) -> Pixels:
    _refuse_preprocessing(config)
    images, identities = manifest.rows["image"], fingerprints(manifest)
    shape = row_shape(config)
    key = digest(identities, config.view, shape, identity(config.preprocess))

    def rows() -> Iterator[np.ndarray]:
        from fedad.data.demo.views import row

        with progress("Drawing synthetic scans", len(images)) as advance:
            for image in images:
                grey = row(subjects.scan(image), config)
                yield np.stack([grey] * 3, axis=1) if config.preprocess.colour else grey
                advance()

    array = cached_rows(config.cache_dir, key, (len(images), *shape), np.float16, rows())
    return Pixels(array, identities, key, channels=3 if config.preprocess.colour else 1)


def volume(image: str) -> "Nifti1Image":
    """The whole head behind an image name, such as synthetic-00001_visit-1, at 2 mm."""
    from fedad.data.demo.views import nifti

    return nifti(subjects.scan(image))


def _classes(data: Data) -> tuple[str, ...]:
    if data.classes is None:
        return subjects.CLASSES
    classes = tuple(name.upper() for name in data.class_names)
    if len(set(classes) & set(subjects.CLASSES)) < max(len(classes), 2):
        raise ConfigError(
            f"data.classes must list two or three of the demo's {', '.join(subjects.CLASSES)}"
        )
    return classes


def _features(scans: list[subjects.Scan], data: Data) -> pd.DataFrame:
    if unknown := [name for name in data.features if name.lower() not in _FEATURES]:
        raise ConfigError(
            f"data.features lists {', '.join(unknown)}, but the demo has {', '.join(_FEATURES)}"
        )
    table = pd.DataFrame(
        [(scan.age, scan.subject.sex, scan.subject.apoe4) for scan in scans],
        columns=list(_FEATURES),
    )
    text = {"sex", *map(str.lower, data.categorical)}
    table = table.astype({name: str if name in text else float for name in _FEATURES})
    return pd.DataFrame({name: table[name.lower()] for name in data.features}, index=table.index)


def _refuse_files(data: Data) -> None:
    """Whoever names their own data and forgets `data=` must not get a result on synthetic scans."""
    given = {
        "data.root": data.root is not None,
        "data.table": data.table is not None,
        "data.missing": bool(data.missing),
        **{f"data.columns.{name}": getattr(data.columns, name) != name for name in COLUMNS},
    }
    if keys := [key for key, found in given.items() if found]:
        raise ConfigError(
            f"data=demo is synthetic and reads no file, so it cannot use {', '.join(keys)}. "
            "For your own data, name its kind too, as in data=table"
        )


def _refuse_preprocessing(config: ImageSettings) -> None:
    settings = config.preprocess
    given = {
        "preprocess.register=true": settings.register,
        f"preprocess.slicer={settings.slicer}": settings.slicer != "anatomical",
        f"preprocess.orientation={settings.orientation}": settings.orientation is not None,
        "preprocess.window": settings.window is not None,
    }
    if keys := [key for key, found in given.items() if found]:
        raise ConfigError(
            f"data=demo draws its scans in MNI space, so it cannot honour {', '.join(keys)}"
        )
