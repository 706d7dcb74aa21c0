"""Arrays on disk that are computed once, whichever process asks first."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import DTypeLike
from platformdirs import user_cache_path

from fedad.errors import RunError
from fedad.files import atomic
from fedad.seeds import digest

_FORMAT = "v2"  # v1 could hold one person's pixels under another's key


def cache_root(cache_dir: str | None) -> Path:
    chosen = Path(cache_dir) if cache_dir else user_cache_path("fedad")
    return chosen / _FORMAT


@contextmanager
def writing(cache_dir: str | None, key: str) -> Iterator[Path]:
    """Keep out other processes that write `key`, and explain a cache that is full or read-only.

    Yields a folder for scratch files. What a killed process left there goes too.
    """
    try:
        locks = cache_root(cache_dir) / "locks"
        locks.mkdir(parents=True, exist_ok=True)
        with FileLock(lock := locks / digest(key)[:32]):
            scratch = lock.with_suffix(".scratch")
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir(exist_ok=True)
            yield scratch
            shutil.rmtree(scratch, ignore_errors=True)
    except OSError as error:
        raise RunError(
            f"Cannot write to the cache {cache_root(cache_dir)}: {error.strerror or error}. "
            "Make room there, or set cache_dir."
        ) from error


def cached_rows(
    cache_dir: str | None,
    key: str,
    shape: tuple[int, ...],
    dtype: DTypeLike,
    rows: Iterable[np.ndarray],
) -> np.ndarray:
    """The array stored under `key`, memory-mapped. Changes to it never reach the disk.

    If there is none yet, `rows` are written one at a time while other processes wait.
    """
    name = digest(key, list(map(int, shape)), np.dtype(dtype).str)[:32]
    path = cache_root(cache_dir) / "arrays" / f"{name}.npy"
    if (stored := _open(path)) is not None:
        return stored
    with writing(cache_dir, name) as folder:
        if _open(path) is None:
            with atomic(path, folder) as scratch:
                _write(scratch, shape, dtype, rows)
    return np.load(path, mmap_mode="c")


def _open(path: Path) -> np.ndarray | None:
    try:
        return np.load(path, mmap_mode="c")
    except (OSError, ValueError, EOFError):  # absent, or cut short when the cache was copied
        return None


def _write(
    path: Path, shape: tuple[int, ...], dtype: DTypeLike, rows: Iterable[np.ndarray]
) -> None:
    header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": tuple(map(int, shape))}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for _, row in zip(range(shape[0]), rows, strict=True):
            file.write(np.asarray(row, dtype).reshape(shape[1:]).tobytes())
