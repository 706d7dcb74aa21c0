"""`fedad prepare`: read, check and cache a data set as training would, and show the result."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from fedad.config import Config
from fedad.config.preprocess import ImageSettings
from fedad.console import progress, say
from fedad.data import cells, contact_sheet
from fedad.data.dataset import Dataset, load
from fedad.data.overview import describe
from fedad.data.pixels import Pixels
from fedad.errors import ConfigError
from fedad.files import Outputs, write_outputs
from fedad.notes import Note
from fedad.seeds import digest

_FORMAT = 2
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
    paths = [path for column in manifest.path_columns for path in column]
    key = digest(_FORMAT, dataset.key, list(map(str, paths)), manifest.left_out, dataset.notes)
    folder = home if output else home / f"{config.data.name}-{key[:8]}"
    if output and any(path.resolve().is_relative_to(home) for path in filter(None, paths)):
        raise ConfigError(f"{home} holds images that are being read: give --output another folder.")

    files: dict[str, Writer] = {
        "manifest.csv": partial(_write_table, _manifest(dataset)),
        "left_out.csv": partial(
            _write_table, pd.DataFrame(manifest.left_out, columns=["what", "reason"])
        ),
    }
    guide = {"manifest.csv": "a row per scan", "left_out.csv": "everything left out, and why"}
    if dataset.pixels:
        kind = "Synthetic scans" if manifest.synthetic else f"data={config.data.name}"
        pages = (
            page
            for name, alone, view in _each_image(dataset, config)
            for page in contact_sheet.pages(alone, view, f"{kind}, {name}" if name else kind)
        )
        for number, draw in enumerate(pages, 1):
            files[f"{_SHEETS}/page-{number:03}.png"] = partial(_write_page, draw)
        guide[f"{_SHEETS}/"] = "every scan, to check by eye; # is its row in manifest.csv"
    notes = [note for note in dataset.notes if isinstance(note, Note)]
    if named := [(name, note.text) for note in notes for name in note.names]:
        files["notes.csv"] = partial(_write_table, pd.DataFrame(named, columns=["what", "note"]))
        guide["notes.csv"] = "every person and file that a note is about"
    if export:
        files.update(_exports(dataset, config))
        guide |= {f"{_SLICES}/": "the images, by class", "slices.csv": "lists them for data=table"}
    _write(folder, files, key)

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


def _unrecorded(folder: Path) -> list[str]:
    """The files of release 0.1.0, which marked its folder and kept no record of them."""
    stamp = folder / "prepared.json"
    if not (stamp.is_file() and stamp.read_bytes().startswith(b'{"format": 1, "key": ')):
        return []
    patterns = (f"{_SHEETS}/page-[0-9][0-9][0-9].png", f"{_SLICES}/*/*_row-[0-9]*")
    files = [stamp, *(file for pattern in patterns for file in folder.glob(pattern))]
    # The tables were written beside the images, so a later one has been edited.
    finished = max(file.stat().st_mtime for file in files) + 0.25
    tables = [folder / name for name in ("manifest.csv", "left_out.csv", "slices.csv")]
    files += [table for table in tables if table.is_file() and table.stat().st_mtime <= finished]
    return [file.relative_to(folder).as_posix() for file in files]


def _write(folder: Path, files: Mapping[str, Writer], key: str) -> None:
    with progress("Writing files", len(files)) as advance:

        def write(name: str, path: Path) -> None:
            files[name](path)
            advance()

        writers = {name: partial(write, name) for name in files}
        earlier = partial(_unrecorded, folder)
        write_outputs(Outputs(folder, "prepare", writers, key=key, unrecorded=earlier), threads=4)


def _manifest(dataset: Dataset) -> pd.DataFrame:
    """In the form that `data=table` reads."""
    manifest = dataset.manifest
    files = [[str(path or "") for path in paths] for paths in manifest.path_columns]
    images = pd.DataFrame(dict(zip(list(manifest.images) or ["image"], files, strict=True)))
    rows = _images_first(images, dataset.cohort.rows.drop(columns="image"))
    features = manifest.features.rename(columns={name: f"{name}_feature" for name in rows})
    return rows.join(features)


def _each_image(dataset: Dataset, config: Config) -> Iterator[tuple[str, Dataset, ImageSettings]]:
    """Each of a row's images: its name if there are several, the data with it alone, its view."""
    assert dataset.pixels
    manifest, parts = dataset.manifest, dataset.pixels.parts
    if not parts:
        yield "", dataset, config.views[0]
        return
    columns = [names for _, names in manifest.images.items()] or [manifest.rows["image"]]
    sources = product(columns, config.views)
    for name, part, (names, view) in zip(config.image_names, parts, sources, strict=True):
        rows = manifest.rows.assign(image=names.where(np.array(part.fingerprints) != "", ""))
        yield name, replace(dataset, manifest=replace(manifest, rows=rows), pixels=part), view


def _exports(dataset: Dataset, config: Config) -> Iterator[tuple[str, Writer]]:
    """A file for each slice of each image, and a table with a row for each slice."""
    rows, as_volumes = _manifest(dataset), config.view == "volume"
    write = _write_volume if as_volumes else _write_slice
    names: dict[str, dict[tuple[int, int], str]] = {}
    for image, alone, _ in _each_image(dataset, config):
        assert alone.pixels
        own, tag = names.setdefault(image or "image", {}), f"_{_file_name(image)}" if image else ""
        for row in rows.index[alone.manifest.rows["image"] != ""]:
            label, subject = (_file_name(rows.at[row, column]) for column in ("label", "subject"))
            for index in range(config.preprocess.slices):
                ending = ".nii.gz" if as_volumes else f"_slice-{index + 1}.png"
                own[row, index] = f"{_SLICES}/{label}/{subject}_row-{row + 2}{tag}{ending}"
                yield own[row, index], partial(write, alone.pixels, row, index)
    files = pd.DataFrame(names).sort_index().fillna("")
    others = rows.iloc[[row for row, _ in files.index], len(dataset.manifest.path_columns) :]
    yield "slices.csv", partial(_write_table, _images_first(files, others))


def _images_first(images: pd.DataFrame, others: pd.DataFrame) -> pd.DataFrame:
    images = images.rename(columns={name: f"{name}_image" for name in others})
    return images.reset_index(drop=True).join(others.reset_index(drop=True))


def _file_name(text: str) -> str:
    return re.sub(r"[^\w.+-]+", "_", text).lstrip(".")[:60] or "_"


def _write_table(table: pd.DataFrame, path: Path) -> None:
    table.map(cells.inert).to_csv(path, index=False)


def _write_page(draw: Callable, path: Path) -> None:
    draw().save(path, compress_level=1)


def _write_slice(pixels: Pixels, row: int, index: int, path: Path) -> None:
    contact_sheet.picture(contact_sheet.read_row(pixels, row)[index]).save(path, compress_level=1)


def _write_volume(pixels: Pixels, row: int, index: int, path: Path) -> None:
    from nibabel import Nifti1Image

    from fedad.data.imaging.slicing import MNI_AFFINE

    values = contact_sheet.read_row(pixels, row)[index].astype(np.float32)
    if pixels.channels == 3:
        values = values[..., None, :]  # NIfTI's fourth axis is time
    Nifti1Image(values, MNI_AFFINE).to_filename(path)
