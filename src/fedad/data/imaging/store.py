"""The cache's record of each image, so that a second run reads no file that has not changed."""

import time
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np
from safetensors.numpy import load_file

from fedad.config import Config
from fedad.data.cache import cache_root
from fedad.data.imaging.files import files_of
from fedad.data.imaging.record import Record, stored_notes
from fedad.files import atomic
from fedad.seeds import digest

if TYPE_CHECKING:
    from fedad.data.imaging.scan import Scan

_VERSION = 1  # raise it whenever the same file and settings would give other pixels
# Some file systems count time in steps of two seconds. A file younger than that could change
# again without its times changing.
_SETTLED_NS = 2 * 10**9


class Source(msgspec.Struct, frozen=True):
    """What was learned by reading a file. `content` covers its geometry as well as its values."""

    fingerprint: str
    content: str
    notes: tuple[str, ...]


class Entry(msgspec.Struct, frozen=True):
    """One image converted with one group of settings."""

    key: str
    fingerprint: str
    notes: tuple[str, ...]


class Store:
    """Two maps: from a file's path, size and times to its content, and from that to pixels.

    So a file that was moved or touched is read again, but never converted or registered again.
    `known_*` read no image and return None when `make_*` is needed.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._root = cache_root(config)
        size = None if config.view == "volume" else config.image_size
        self._recipe = digest(_VERSION, config.view, size, msgspec.to_builtins(config.preprocess))

    def known_source(self, image: Path) -> Source | None:
        try:
            memo = self._memo(image)
            return msgspec.json.decode(memo.read_bytes(), type=Source) if memo else None
        except (OSError, msgspec.DecodeError):
            return None

    def known_entry(self, image: Path) -> Entry | None:
        source = self.known_source(image)
        return self._stored(source) if source else None

    def make_source(self, image: Path) -> Source:
        return self._read(image)[1]

    def make_entry(self, image: Path) -> Entry:
        from fedad.data.imaging.convert import convert

        scan, source = self._read(image)
        if entry := self._stored(source):
            return entry
        row, notes = convert(scan, self._config, self._registration(scan, source))
        Record({"row": row}, notes).save(self._file(key := self._key(source)))
        return Entry(key, source.fingerprint, source.notes + notes)

    def pixels(self, entry: Entry) -> np.ndarray:
        return load_file(self._file(entry.key))["row"]

    def _registration(self, scan: "Scan", source: Source) -> Record | None:
        """Kept apart from the pixels, because it is slow and serves every view and size."""
        if not self._config.preprocess.register or scan.affine is None:
            return None
        from fedad.data.imaging.registration import register

        file = self._file(digest(_VERSION, "registration", source.content)[:32])
        if (notes := stored_notes(file)) is not None:
            return Record(load_file(file), notes)
        found = register(scan.values, scan.affine)
        found.save(file)
        return found

    def _read(self, image: Path) -> tuple["Scan", Source]:
        from fedad.data.imaging.read import fingerprint, read

        memo, known = self._memo(image), self.known_source(image)
        scan = read(image, self._config.preprocess.orientation)
        if known:
            return scan, known
        values = fingerprint(scan)
        geometry = scan.aspect if scan.affine is None else scan.affine.tolist()
        source = Source(values, digest(values, geometry), scan.notes)
        if memo:
            with atomic(memo) as scratch:
                scratch.write_bytes(msgspec.json.encode(source))
        return scan, source

    def _memo(self, image: Path) -> Path | None:
        """Where the file is remembered as it is now, if its times can be trusted."""
        try:
            stats = {str(file.absolute()): file.stat() for file in files_of(image)}
        except (OSError, ValueError):
            return None
        if not stats or any(time.time_ns() - s.st_ctime_ns < _SETTLED_NS for s in stats.values()):
            return None
        stamps = {name: (s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats.items()}
        key = digest(_VERSION, image.name, stamps, self._config.preprocess.orientation)
        return self._root / "files" / key[:2] / f"{key[2:32]}.json"

    def _stored(self, source: Source) -> Entry | None:
        key = self._key(source)
        notes = stored_notes(self._file(key))
        return None if notes is None else Entry(key, source.fingerprint, source.notes + notes)

    def _key(self, source: Source) -> str:
        return digest(self._recipe, source.content)[:32]

    def _file(self, key: str) -> Path:
        return self._root / "images" / key[:2] / f"{key[2:]}.safetensors"
