"""The cache of decoded images, so that a second run decodes no file that has not changed."""

import os
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec
import numpy as np
from safetensors.numpy import load_file

from fedad.config import identity
from fedad.config.preprocess import ImageSettings
from fedad.data.cache import cache_root
from fedad.data.imaging.files import files_of
from fedad.data.imaging.record import Record, stored_notes
from fedad.files import atomic
from fedad.seeds import digest

if TYPE_CHECKING:
    from fedad.data.imaging.scan import Scan

# Part of every run's data key. A change to decoding needs a setting whose schema default keeps
# the old pixels, as `preprocess.raw` does, so that stored models see what they were trained on.
_VERSION = 1
# Some file systems count time in steps of two seconds. A file younger than that could change
# again without its times changing.
_SETTLED_NS = 2 * 10**9
_SAMPLE_BYTES = 4096


class ImageInfo(msgspec.Struct, frozen=True):
    """What reading an image showed.

    `fingerprint` identifies its stored values. `key` identifies all that its pixels depend on.
    """

    fingerprint: str
    key: str
    notes: tuple[str, ...]


class DecodeJob(NamedTuple):
    """What a thread needs to decode one image."""

    reserve: Callable[[int], None]  # waits for the memory to read so many values
    scratch: Path  # a folder for files that are half written


class ImageCache:
    """Two maps: from a file as it is now to its content, and from content and settings to pixels.

    So a file that was moved or touched is read again, but never converted or registered again.
    `find_*` decode nothing, and return None where `make_*` is needed.
    """

    def __init__(self, settings: ImageSettings) -> None:
        self._settings = settings
        self._root = cache_root(settings.cache_dir)
        size = None if settings.view == "volume" else settings.image_size
        self._recipe = digest(_VERSION, settings.view, size, identity(settings.preprocess))
        preprocess = settings.preprocess
        self._reading = (
            preprocess.orientation,
            preprocess.colour,
            preprocess.raw,
            preprocess.window is None,
        )

    def find_content(self, image: Path) -> ImageInfo | None:
        try:
            index = self._index_file(image)
            return msgspec.json.decode(index.read_bytes(), type=ImageInfo) if index else None
        except (OSError, msgspec.DecodeError):
            return None

    def make_content(self, image: Path, job: DecodeJob) -> ImageInfo:
        return self._read(image, job)[1]

    def find_pixels(self, image: Path) -> ImageInfo | None:
        content = self.find_content(image)
        return self._stored(content) if content else None

    def make_pixels(self, image: Path, job: DecodeJob) -> ImageInfo:
        from fedad.data.imaging.convert import convert

        scan, content = self._read(image, job)
        if stored := self._stored(content):
            return stored
        row, notes = convert(scan, self._settings, self._registration(scan, content, job))
        Record({"row": row}, notes).save(self._file(key := self._pixels_key(content)), job.scratch)
        return ImageInfo(content.fingerprint, key, content.notes + notes)

    def load(self, pixels: ImageInfo) -> np.ndarray:
        """The row of `Pixels.array` behind a result of `find_pixels` or `make_pixels`."""
        return load_file(self._file(pixels.key))["row"]

    def _registration(self, scan: "Scan", content: ImageInfo, job: DecodeJob) -> Record | None:
        """Kept apart from the pixels, because it is slow and serves every view and size."""
        if not self._settings.preprocess.register or scan.affine is None:
            return None
        from fedad.data.imaging.registration import register

        file = self._file(digest(_VERSION, "registration", content.key)[:32])
        if (notes := stored_notes(file)) is not None:
            return Record(load_file(file), notes)
        found = register(scan.channels[0], scan.affine)
        found.save(file, job.scratch)
        return found

    def _read(self, image: Path, job: DecodeJob) -> tuple["Scan", ImageInfo]:
        from fedad.data.imaging.read import fingerprint, read
        from fedad.data.imaging.scan import ReadOptions, Scan

        index = self._index_file(image)
        scan = read(image, ReadOptions(*self._reading, reserve=job.reserve))
        stored = fingerprint(scan)
        geometry = scan.aspect if scan.affine is None else scan.affine.tolist()
        shown = [] if scan.display is None else [fingerprint(Scan(c)) for c in scan.channels]
        content = ImageInfo(stored, digest(stored, geometry, *shown), scan.notes)
        if index and index == self._index_file(image):  # it may have changed while it was read
            with atomic(index, job.scratch) as scratch:
                scratch.write_bytes(msgspec.json.encode(content))
        return scan, content

    def _index_file(self, image: Path) -> Path | None:
        """Where the image's content is recorded, if its files can be told from any others."""
        try:
            state = _state(image)
        except (OSError, ValueError):
            return None
        key = digest(_VERSION, state, self._reading)
        return self._root / "files" / key[:2] / f"{key[2:32]}.json" if state else None

    def _stored(self, content: ImageInfo) -> ImageInfo | None:
        key = self._pixels_key(content)
        notes = stored_notes(self._file(key))
        return None if notes is None else ImageInfo(content.fingerprint, key, content.notes + notes)

    def _pixels_key(self, content: ImageInfo) -> str:
        return digest(self._recipe, content.key)[:32]

    def _file(self, key: str) -> Path:
        return self._root / "images" / key[:2] / f"{key[2:]}.safetensors"


def _state(image: Path) -> list[object] | None:
    """What tells an image's files from any others, short of reading them. None if they are new.

    Path, size and times are not enough: scans from one archive share size and times, and their
    folders can swap names. The inode catches that, and the samples do where inodes are made up.
    """
    files = files_of(image)
    stats = [file.stat() for file in files]
    if not files or any(time.time_ns() - stat.st_ctime_ns < _SETTLED_NS for stat in stats):
        return None
    stamps = [
        (file.name, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        for file, stat in zip(files, stats, strict=True)
    ]
    sampled = sorted({0, len(files) // 2, len(files) - 1})
    samples = [_sample(files[i], stats[i].st_size) for i in sampled if stats[i].st_size]
    return [os.path.realpath(image), image.name, stamps, samples]


def _sample(file: Path, size: int) -> int:
    """A checksum of a file's start, middle and end. A gzip file ends with that of all its data."""
    checksum = 0
    with file.open("rb", buffering=0) as stream:
        for offset in (0, size // 2, max(0, size - _SAMPLE_BYTES)):
            stream.seek(offset)
            checksum = zlib.crc32(stream.read(_SAMPLE_BYTES), checksum)
    return checksum
