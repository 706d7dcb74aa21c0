"""From image files to one cached array, redoing only the images that changed."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np

from fedad.config import Config
from fedad.console import progress
from fedad.data.cache import cached_array, writing
from fedad.data.imaging.store import Entry, Store
from fedad.data.pixels import Pixels, row_shape
from fedad.errors import DataError
from fedad.seeds import digest

_Result = TypeVar("_Result")
_MOST_THREADS = 16  # each holds a few copies of one scan
_NAMES_IN_A_NOTE = 5


def load_pixels(images: Sequence[Path | None], config: Config) -> Pixels:
    """A row for each file or DICOM series folder, and a row of zeros for each None."""
    store = Store(config)
    task = "Registering scans" if config.preprocess.register else "Reading images"
    entries = _gather(task, images, store.known_entry, store.make_entry, config)
    rows = [entries[image] if image else None for image in images]
    key = digest(row_shape(config), [row and row.key for row in rows])

    def fill(array: np.ndarray) -> None:
        for index, row in enumerate(rows):
            if row:
                array[index] = store.pixels(row)

    return Pixels(
        array=cached_array(config, key, (len(rows), *row_shape(config)), np.float16, fill),
        fingerprints=tuple(row.fingerprint if row else "" for row in rows),
        key=key,
        notes=_notes(entries),
    )


def fingerprints(images: Sequence[Path | None], config: Config) -> tuple[str, ...]:
    """`load_pixels(images, config).fingerprints`, without cutting or storing any slice."""
    store = Store(config)
    sources = _gather("Checking images", images, store.known_source, store.make_source, config)
    return tuple(sources[image].fingerprint if image else "" for image in images)


def _gather(
    task: str,
    images: Sequence[Path | None],
    look_up: Callable[[Path], _Result | None],
    make: Callable[[Path], _Result],
    config: Config,
) -> dict[Path, _Result]:
    """A result for each image, or one error that lists every image that has none."""
    known = {image: look_up(image) for image in dict.fromkeys(images) if image}
    missing = [image for image, result in known.items() if result is None]
    problems = []
    if missing:
        # Threads, because the decoders release the GIL and a sweep's workers cannot have children.
        pool = ThreadPoolExecutor(min(_cores(), _MOST_THREADS))
        try:
            with writing(config), progress(task, len(known), len(known) - len(missing)) as advance:
                for image, job in [(image, pool.submit(make, image)) for image in missing]:
                    try:
                        known[image] = job.result()
                    except DataError as error:
                        problems.append(f"{image}: {error}")
                        _forget_frames(error)
                    advance()
        finally:
            pool.shutdown(cancel_futures=True)
    if problems:
        raise DataError.listing(f"{len(problems)} of {len(known)} images cannot be used", problems)
    return {image: result for image, result in known.items() if result is not None}


def _forget_frames(error: BaseException) -> None:
    """A job keeps its error, whose frames would keep the whole scan in memory."""
    error.__traceback__ = error.__context__ = error.__cause__ = None


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _notes(entries: dict[Path, Entry]) -> tuple[str, ...]:
    """A line for each kind of remark, with the files that it applies to."""
    remarked = defaultdict(list)
    for image, entry in entries.items():
        for note in entry.notes:
            remarked[note].append(f"{image.parent.name}/{image.name}")
    lines = []
    for note, names in remarked.items():
        shown = ", ".join(names[:_NAMES_IN_A_NOTE])
        rest = len(names) - _NAMES_IN_A_NOTE
        lines.append(f"{note}: {shown}" + (f" and {rest} more" if rest > 0 else ""))
    return tuple(lines)
