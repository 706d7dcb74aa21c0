"""`fedad prepare`: read, check and cache a data set as training would, and show the result."""

import json
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from fedad.config import Config
from fedad.console import progress, say
from fedad.data import cells, contact_sheet
from fedad.data.dataset import Dataset, load
from fedad.data.overview import describe
from fedad.errors import ConfigError, RunError
from fedad.files import atomic
from fedad.seeds import digest

_FORMAT = 1
_STAMP = "prepared.json"
_SHEETS, _SLICES = "sheets", "slices"

Writer = Callable[[Path], object]


@dataclass(frozen=True, repr=False)
class Prepared:
    path: Path
    dataset: Dataset
    summary: str

    @property
    def sheets(self) -> list[Path]:
        """The contact sheet's pages."""
        return sorted((self.path / _SHEETS).glob("page-*.png"))

    def __repr__(self) -> str:
        return f"Prepared({str(self.path)!r})"


def prepare(config: Config, *, output: Path | None = None, export: bool = False) -> Prepared:
    """Fill the cache, print an overview, and write the manifest and a contact sheet to `output`.

    With `export`, the slices are written too. Files that are there already are not made again.
    """
    if export and not config.backbone.networks:
        raise ConfigError(f"backbone={config.backbone.name} reads no image: nothing to export.")
    home = (output or Path(config.output_dir) / "prepared").resolve()
    _protect_source(home, config, replaces=output is not None)
    dataset = load(config)
    manifest = dataset.manifest
    key = digest(_FORMAT, dataset.key, list(map(str, manifest.paths)), manifest.left_out)
    folder = home if output else home / f"{config.data.name}-{key[:8]}"
    if output and any(path.resolve().is_relative_to(home) for path in filter(None, manifest.paths)):
        raise ConfigError(f"{home} holds images that are being read: give --output another folder.")

    files: dict[str, Writer] = {
        "manifest.csv": partial(_write_table, _manifest(dataset)),
        "left_out.csv": partial(
            _write_table, pd.DataFrame(manifest.left_out, columns=["what", "reason"])
        ),
    }
    guide = {"manifest.csv": "a row per scan", "left_out.csv": "everything left out, and why"}
    if dataset.pixels:
        for number, draw in enumerate(contact_sheet.pages(dataset, config), 1):
            files[f"{_SHEETS}/page-{number:03}.png"] = partial(_write_page, draw)
        guide[f"{_SHEETS}/"] = "every scan, to check by eye; # is its row in manifest.csv"
    if export:
        files.update(_exports(dataset, config))
        guide |= {f"{_SLICES}/": "the images, by class", "slices.csv": "lists them for data=table"}
    try:
        _claim(folder, key)
        _write_missing(folder, files)
    except OSError as error:
        raise RunError(f"Cannot write to {folder}: {error.strerror or error}.") from None

    written = "".join(f"\n  {name:14}{what}" for name, what in guide.items())
    summary = f"{describe(dataset)}\n\nIn {folder}:{written}"
    say(summary)
    return Prepared(folder, dataset, summary)


def _protect_source(home: Path, config: Config, replaces: bool) -> None:
    data = config.data
    for source in (Path(name).resolve() for name in (data.root, data.table) if name):
        # To data=folder, pictures inside its root would be one more class.
        inside = data.name == "folder" and home.is_relative_to(source)
        if inside or (replaces and source.is_relative_to(home)):
            raise ConfigError(
                f"Writing to {home} would change the source {source}: give --output another folder."
            )


def _claim(folder: Path, key: str) -> None:
    """Make `folder` hold this data set's files only. Nothing that fedad did not write is lost."""
    stamp, content = folder / _STAMP, json.dumps({"format": _FORMAT, "key": key})
    if not stamp.exists():
        if folder.exists() and any(not file.name.startswith(".") for file in folder.iterdir()):
            raise ConfigError(f"{folder} holds other files: give --output a new or empty folder.")
    elif stamp.read_text() == content:
        return
    for name in ("manifest.csv", "left_out.csv", "slices.csv"):
        (folder / name).unlink(missing_ok=True)
    for name in (_SHEETS, _SLICES):
        if (folder / name).exists():
            shutil.rmtree(folder / name)
    with atomic(stamp) as scratch:
        scratch.write_text(content)


def _write_missing(folder: Path, files: Mapping[str, Writer]) -> None:
    def write(name: str) -> None:
        with atomic(folder / name) as scratch:
            files[name](scratch)

    missing = [name for name in files if not (folder / name).exists()]
    pool = ThreadPoolExecutor(4)
    try:
        with progress("Writing files", len(files), len(files) - len(missing)) as advance:
            for _ in pool.map(write, missing):
                advance()
    finally:
        pool.shutdown(cancel_futures=True)


def _manifest(dataset: Dataset) -> pd.DataFrame:
    """In the form that `data=table` reads."""
    manifest = dataset.manifest
    rows = dataset.cohort.rows.assign(image=[str(path or "") for path in manifest.paths])
    features = manifest.features.rename(columns={name: f"{name}_feature" for name in rows})
    return rows.join(features)


def _exports(dataset: Dataset, config: Config) -> Iterator[tuple[str, Writer]]:
    assert dataset.pixels
    array, rows = dataset.pixels.array, _manifest(dataset)
    names, origins = [], []
    for row in rows.index[rows["image"] != ""]:
        label, subject = (_file_name(rows.at[row, column]) for column in ("label", "subject"))
        for index in range(array.shape[1]):
            ending = ".nii.gz" if config.view == "volume" else f"_slice-{index + 1}.png"
            names.append(f"{_SLICES}/{label}/{subject}_row-{row + 2}{ending}")
            origins.append(row)
            yield names[-1], partial(_write_image, array, row, index)
    yield "slices.csv", partial(_write_table, rows.loc[origins].assign(image=names))


def _file_name(text: str) -> str:
    return re.sub(r"[^\w.+-]+", "_", text).lstrip(".")[:60] or "_"


def _write_table(table: pd.DataFrame, path: Path) -> None:
    table.map(cells.inert).to_csv(path, index=False)


def _write_page(draw: Callable, path: Path) -> None:
    draw().save(path, compress_level=1)


def _write_image(array: np.ndarray, row: int, index: int, path: Path) -> None:
    values = contact_sheet.read_row(array, row)[index]
    if values.ndim == 2:
        contact_sheet.picture(values).save(path, compress_level=1)
        return

    from nibabel import Nifti1Image

    from fedad.data.imaging.slicing import MNI_AFFINE

    Nifti1Image(values.astype(np.float32), MNI_AFFINE).to_filename(path)
