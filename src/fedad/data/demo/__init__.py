"""A synthetic cohort drawn from the MNI template: for trying fedad out, never for a result.

Drawing needs nibabel and scipy, which are imported only when the cache does not have the pixels.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from fedad.config import identity
from fedad.config.data import Data, Task
from fedad.config.preprocess import ImageSettings
from fedad.console import progress
from fedad.data import sources
from fedad.data.cache import cached_rows
from fedad.data.demo import subjects
from fedad.data.feature_columns import matches
from fedad.data.manifest import COLUMNS, EVENTS, Manifest
from fedad.data.pixels import Pixels, row_shape
from fedad.data.sources.listing import Listing
from fedad.data.tables import Table
from fedad.errors import ConfigError
from fedad.seeds import digest

if TYPE_CHECKING:
    from nibabel import Nifti1Image

BARRED = {"diagnosis": "the label", "mmse": "a score that follows from the diagnosis"}
MAX_PEOPLE = 50_000
_FEATURES = ("age", "sex", "apoe4")
_VERSION = 2  # raise it with any change to the people or their pictures: caches and runs key on it


def manifest(data: Data, task: Task = "classification") -> Manifest:
    """The first `data.people` people, less those whom the settings leave out."""
    return sources.read(data, task=task)


def read(data: Data, task: Task) -> Listing:
    """The targets are the diagnosis, an MMSE score, and the years from MCI to dementia."""
    _refuse_files(data)
    if data.people is None or data.people > MAX_PEOPLE:
        raise ConfigError(f"data.people must be a number of people, up to {MAX_PEOPLE:,}")
    _check_names(data)
    people = map(subjects.subject, range(1, data.people + 1))
    scans = [subjects.DemoScan(one, visit + 1) for one in people for visit in range(one.visits)]
    rows = pd.DataFrame(
        [(scan.name, scan.subject.name, scan.subject.site, scan.subject.label) for scan in scans],
        columns=list(COLUMNS),
    )
    columns = {
        "age": [str(scan.age) for scan in scans],
        "sex": [scan.subject.sex for scan in scans],
        "apoe4": [str(scan.subject.apoe4) for scan in scans],
        "diagnosis": rows["label"].tolist(),
        "mmse": [str(scan.mmse) for scan in scans],
    }
    table = Table.gather(Path("data=demo"), len(scans), columns)
    listing = Listing(Path(), rows, table, synthetic=True)
    if task == "regression":
        name = "mmse" if data.columns.label == "label" else data.columns.label
        rows["label"] = listing.column(name, "data.columns.label")
    elif task == "survival":
        rows["label"] = [EVENTS[scan.subject.converts] for scan in scans]
        rows["time"] = [f"{scan.follow_up:.2f}" for scan in scans]
        others = table["diagnosis"][table["diagnosis"] != "MCI"]
        listing.leave_out("not MCI at the scan: " + others)
    return listing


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


def _check_names(data: Data) -> None:
    chosen = {name.upper() for name in data.class_names}
    if not data.relabel and not chosen <= set(subjects.CLASSES):
        raise ConfigError(
            f"data.classes must list two or three of the demo's {', '.join(subjects.CLASSES)}"
        )
    if unknown := [n for n in data.features if not any(matches(n, own) for own in _FEATURES)]:
        raise ConfigError(
            f"data.features lists {', '.join(unknown)}, but the demo has {', '.join(_FEATURES)}"
        )


def _refuse_files(data: Data) -> None:
    """Whoever names their own data and forgets `data=` must not get a result on synthetic scans."""
    given = {
        "data.root": data.root is not None,
        "data.table": data.table is not None,
        "data.missing": bool(data.missing),
        **{f"data.columns.{name}": getattr(data.columns, name) is None for name in COLUMNS},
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
        "preprocess.invert_negatives=true": settings.invert_negatives,
    }
    if keys := [key for key, found in given.items() if found]:
        raise ConfigError(
            f"data=demo draws its scans in MNI space, so it cannot honour {', '.join(keys)}"
        )
