"""From image files to one cached array, redoing only the images that changed."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from fedad.config.preprocess import ImageSettings
from fedad.console import progress
from fedad.data.cache import cached_rows, writing
from fedad.data.imaging import remarks
from fedad.data.imaging.files import PICTURES
from fedad.data.imaging.image_cache import DecodeJob, ImageCache, ImageInfo
from fedad.data.imaging.memory import MemoryBudget
from fedad.data.pixels import Pixels, join, row_shape
from fedad.errors import ConfigError, DataError
from fedad.notes import Note
from fedad.seeds import digest

_Make = Callable[[Path, DecodeJob], ImageInfo]
_MOST_THREADS = 16
_MOST_VALUES_AT_ONCE = 2**27  # over all threads: 512 MiB as float32, of which each holds copies


def load_images(columns: Sequence[Sequence[Path | None]], views: Sequence[ImageSettings]) -> Pixels:
    """Every view of every column of files, as the images of one row."""
    files = (file for column in columns for file in column if file)
    if len(views) > 1 and {file.name.lower().endswith(PICTURES) for file in files} == {True}:
        raise ConfigError(
            "Several views need 3D scans, and these are flat pictures. For pictures of several "
            "planes, give each a column, as in 'data.columns.image=[axial,coronal]'."
        )
    parts = [load_pixels(column, view) for column in columns for view in views]
    return join(parts, views[0].cache_dir)


def load_pixels(images: Sequence[Path | None], settings: ImageSettings) -> Pixels:
    """A row for each file or DICOM series folder, and a row of zeros for each None.

    Raises a DataError that lists every image that cannot be used.
    """
    cache, shape = ImageCache(settings), row_shape(settings)
    task = "Registering scans" if settings.preprocess.register else "Reading images"
    found = _gather(task, images, cache.find_pixels, cache.make_pixels, settings.cache_dir)
    rows = [found[image] if image else None for image in images]
    key = digest(shape, [row and row.key for row in rows])
    arrays = (cache.load(row) if row else np.zeros(shape, np.float16) for row in rows)
    return Pixels(
        array=cached_rows(settings.cache_dir, key, (len(rows), *shape), np.float16, arrays),
        fingerprints=tuple(row.fingerprint if row else "" for row in rows),
        key=key,
        notes=_notes(found),
        channels=3 if settings.preprocess.colour else 1,
    )


def fingerprints(images: Sequence[Path | None], settings: ImageSettings) -> tuple[str, ...]:
    """`load_pixels(images, settings).fingerprints`, without cutting or storing any slice."""
    cache, task = ImageCache(settings), "Checking images"
    found = _gather(task, images, cache.find_content, cache.make_content, settings.cache_dir)
    return tuple(found[image].fingerprint if image else "" for image in images)


def _gather(
    task: str,
    images: Sequence[Path | None],
    find: Callable[[Path], ImageInfo | None],
    make: _Make,
    cache_dir: str | None,
) -> dict[Path, ImageInfo]:
    known = {image: find(image) for image in dict.fromkeys(images) if image}
    problems = []
    if None in known.values():
        # The jobs of a sweep start together: one works, and the others then find its results.
        with writing(cache_dir, digest([str(image) for image in known])) as scratch:
            known = {image: info or find(image) for image, info in known.items()}
            problems = _make_missing(task, known, make, scratch)
    if problems:
        raise DataError.listing(f"{len(problems)} of {len(known)} images cannot be used", problems)
    return {image: info for image, info in known.items() if info}


def _make_missing(
    task: str, known: dict[Path, ImageInfo | None], make: _Make, scratch: Path
) -> list[str]:
    """Fill in `known`, and return a line for each image that cannot be used."""
    missing = [image for image, info in known.items() if info is None]
    budget, problems = MemoryBudget(_MOST_VALUES_AT_ONCE), []

    def attempt(image: Path) -> ImageInfo | str:
        with budget.job() as reserve:
            try:
                return make(image, DecodeJob(reserve, scratch))
            except DataError as error:  # only its text is kept: its frames hold the whole scan
                return f"{image}: {error}"

    # Threads, because the decoders release the GIL and a sweep's workers cannot have children.
    pool = ThreadPoolExecutor(min(_cores(), _MOST_THREADS))
    try:
        with progress(task, len(known), len(known) - len(missing)) as advance:
            for image, result in zip(missing, pool.map(attempt, missing), strict=True):
                if isinstance(result, str):
                    problems.append(result)
                else:
                    known[image] = result
                advance()
    finally:
        pool.shutdown(cancel_futures=True)
    return problems


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _notes(found: dict[Path, ImageInfo]) -> tuple[Note, ...]:
    """A note for each kind of remark, with the files that it applies to."""
    files = defaultdict(list)
    for image, info in found.items():
        for text in info.notes:
            files[text].append(image)
    return tuple(
        Note(text, _short_names(images), important=text.startswith(remarks.IMPORTANT))
        for text, images in files.items()
    )


def _short_names(images: list[Path]) -> list[str]:
    """Folder and file name or, if that does not tell the images apart, their whole paths."""
    names = [f"{image.parent.name}/{image.name}" for image in images]
    return names if len(set(names)) == len(names) else list(map(str, images))
