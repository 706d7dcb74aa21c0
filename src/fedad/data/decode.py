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
from fedad.data.cache import cached_rows, writing
from fedad.data.imaging.record import POOR_REGISTRATION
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
    blank = np.zeros(row_shape(config), np.float16)
    stored = (store.pixels(row) if row else blank for row in rows)
    return Pixels(
        array=cached_rows(config, key, (len(rows), *blank.shape), np.float16, stored),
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
    problems = []
    if None in known.values():
        # The jobs of a sweep start together: one works, and the others then find its results.
        with writing(config, digest([str(image) for image in known])):
            known = {image: result or look_up(image) for image, result in known.items()}
            problems = _make_missing(task, known, make)
    if problems:
        raise DataError.listing(f"{len(problems)} of {len(known)} images cannot be used", problems)
    return {image: result for image, result in known.items() if result is not None}


def _make_missing(
    task: str, known: dict[Path, _Result | None], make: Callable[[Path], _Result]
) -> list[str]:
    missing = [image for image, result in known.items() if result is None]
    problems = []
    # Threads, because the decoders release the GIL and a sweep's workers cannot have children.
    pool = ThreadPoolExecutor(min(_cores(), _MOST_THREADS))
    try:
        with progress(task, len(known), len(known) - len(missing)) as advance:
            for image, job in [(image, pool.submit(make, image)) for image in missing]:
                try:
                    known[image] = job.result()
                except DataError as error:
                    problems.append(f"{image}: {error}")
                    _forget_frames(error)
                advance()
    finally:
        pool.shutdown(cancel_futures=True)
    return problems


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
        # Each poor registration needs a look, so none of those names is left out.
        shown = names if note.startswith(POOR_REGISTRATION) else names[:_NAMES_IN_A_NOTE]
        rest = len(names) - len(shown)
        lines.append(f"{note}: {', '.join(shown)}" + (f" and {rest} more" if rest else ""))
    return tuple(lines)
