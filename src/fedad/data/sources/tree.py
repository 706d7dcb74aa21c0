"""Finding scans and tables in a folder tree."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from fedad.config.data import Data
from fedad.data import tables
from fedad.data.imaging import files
from fedad.errors import ConfigError, DataError

MAX_DEPTH = 100
NIFTI = (".nii", ".nii.gz")
# An Analyze pair is listed once, by its header.
VOLUMES = tuple(ending for ending in files.VOLUMES if not ending.startswith(".img"))

# What operating systems, archivers and open workbooks leave behind.
_LITTER = (".", "~$", "__MACOSX", "Thumbs.db", "desktop.ini")
# A run, a prepared data set and a report, which data.root=. puts inside the source.
_OUTPUTS = (
    {"result.json", "config.yaml"},
    {"prepared.json", "manifest.csv"},
    {".written.json", "report.html"},
)


def root_of(data: Data) -> Path:
    """`data.root`, for a source that cannot do without it."""
    if data.root is None:
        raise ConfigError(f"data={data.name} needs its folder: add data.root=DIR.")
    root = Path(data.root).resolve()
    if not root.is_dir():
        raise DataError(f"data.root={data.root} is not a folder.")
    return root


def table_of(data: Data) -> Path | None:
    return Path(data.table).absolute() if data.table else None


def walk(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder and its files' names, sorted. Links are followed, except in circles."""

    def refuse(error: OSError) -> None:
        raise DataError(f"Cannot read {error.filename}: {error.strerror}.")

    for top, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        here = Path(top)
        if len(below := here.parts[len(root.parts) :]) > MAX_DEPTH:
            raise DataError(
                f"{root / below[0]} has folders more than {MAX_DEPTH} deep, which is the limit."
            )
        if here != root and any(marks.issubset(names) for marks in _OUTPUTS):
            folders.clear()
            continue
        folders[:] = sorted(
            name for name in folders if not name.startswith(_LITTER) and not _circles(here / name)
        )
        yield here, sorted(name for name in names if not name.startswith(_LITTER))


def ending(names: Sequence[str], suffixes: tuple[str, ...]) -> list[str]:
    return [name for name in names if name.lower().endswith(suffixes)]


def tables_in(folder: Path) -> list[Path]:
    _, names = next(walk(folder))
    return [folder / name for name in ending(names, tables.SUFFIXES)]


def _circles(folder: Path) -> bool:
    return folder.is_symlink() and any(above.samefile(folder) for above in folder.parents)
