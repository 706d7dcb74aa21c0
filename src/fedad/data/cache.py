"""Arrays on disk that are computed once, whichever process asks first."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import DTypeLike
from platformdirs import user_cache_path

from fedad.config import Config
from fedad.errors import RunError
from fedad.files import atomic
from fedad.seeds import digest

_FORMAT = "v1"


def cache_root(config: Config) -> Path:
    chosen = Path(config.cache_dir).expanduser() if config.cache_dir else user_cache_path("fedad")
    return chosen / _FORMAT


@contextmanager
def writing(config: Config) -> Iterator[None]:
    """Explain a cache that is full or read-only."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write to the cache {cache_root(config)}: {error.strerror or error}. "
            "Make room there, or set cache_dir."
        ) from error


def cached_array(
    config: Config,
    key: str,
    shape: tuple[int, ...],
    dtype: DTypeLike,
    fill: Callable[[np.ndarray], None],
) -> np.ndarray:
    """The array stored under `key`, memory-mapped. Changes to it never reach the disk.

    If there is none yet, `fill` writes it into an array of zeros while other processes wait.
    """
    shape = tuple(map(int, shape))
    path = cache_root(config) / "arrays" / f"{digest(key, shape, np.dtype(dtype).str)[:32]}.npy"
    if (stored := _open(path)) is not None:
        return stored
    with writing(config):
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if _open(path) is None:
                for abandoned in path.parent.glob(f".partial-*-{path.name}"):
                    abandoned.unlink()
                with atomic(path) as scratch:
                    array = _allocate(scratch, shape, dtype)
                    fill(array)
                    array.flush()
                    del array
    return np.load(path, mmap_mode="c")


def _open(path: Path) -> np.ndarray | None:
    try:
        return np.load(path, mmap_mode="c")
    except (OSError, ValueError, EOFError):  # absent, or cut short when the cache was copied
        return None


def _allocate(path: Path, shape: tuple[int, ...], dtype: DTypeLike) -> np.memmap:
    # Writing to a sparse file through a memory map kills the process when the disk fills up.
    # Writing the zeros first turns that into an OSError.
    zeros = np.broadcast_to(np.zeros((), dtype), shape)
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(zeros))
        block = memoryview(bytes(2**22))
        for start in range(0, zeros.nbytes, len(block)):
            file.write(block[: zeros.nbytes - start])
    return np.load(path, mmap_mode="r+")
