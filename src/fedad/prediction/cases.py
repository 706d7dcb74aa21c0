"""What to predict: the user's files, folders or table, as one row per scan."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from fedad.config import Config
from fedad.data import tables
from fedad.data.feature_columns import read_features
from fedad.data.features import Category, TableEncoder
from fedad.data.imaging.files import DICOMS, PICTURES
from fedad.data.manifest import first_image
from fedad.data.sources import adni_columns, tree
from fedad.errors import ConfigError, DataError
from fedad.notes import Note, some


@dataclass(frozen=True)
class Cases:
    """`paths` has the files that the model will read, for each image column.

    `images` has each row's first image, as the user wrote it.
    """

    subjects: list[str]
    images: list[str]
    paths: list[list[Path | None]]
    features: pd.DataFrame
    missing: list[str]  # the inputs that each row lacks
    notes: tuple[str, ...] = ()


def read_cases(
    files: Sequence[Path], root: Path | None, config: Config, encoder: TableEncoder | None
) -> Cases:
    if not files:
        raise ConfigError("Name the images, the folders or the table to predict.")
    if any(file.suffix.lower() in tables.SUFFIXES for file in files):
        if len(files) > 1:
            raise ConfigError("Give either images or one table, which lists its images.")
        return _from_table(files[0], root or files[0].parent, config, encoder)
    images = config.data.columns.images if config.backbone.networks else ()
    if (encoder and not encoder.optional) or len(images) > 1:
        columns = [*(name or "image" for name in images), *(encoder.columns if encoder else ())]
        what = "a table" if encoder else "several images a row"
        raise ConfigError(
            f"This model reads {what}: give {'one' if encoder else 'a table'} with the columns "
            f"{', '.join(columns)}. Its cells may be empty."
        )
    if root:
        raise ConfigError("--root says where a table's images are, and no table is given.")
    paths = [image for file in files for image in _images(file)]
    blanks = [""] * len(paths)
    missing = ["table" if encoder else ""] * len(paths)
    return Cases(blanks, list(map(str, paths)), [[*paths]], pd.DataFrame(), missing)


def _images(given: Path) -> list[Path]:
    if not given.is_dir():
        return [given]
    # A series' files need not have an ending, so the DICOM reader gets the last word.
    return list(_below(given)) or [given]


def _below(top: Path) -> Iterator[Path]:
    """As in `data=folder`, a folder's DICOM files are one series."""
    for folder, names in tree.walk(top):
        images = tree.ending(names, (*tree.VOLUMES, *PICTURES))
        dicoms = [name for name in names if _is_dicom(folder / name)]
        if len(dicoms) > 1:
            yield folder
        else:
            images += dicoms
        yield from (folder / name for name in images)


def _is_dicom(path: Path) -> bool:
    from pydicom.misc import is_dicom

    try:
        return path.name != "DICOMDIR" and (path.suffix.lower() in DICOMS or is_dicom(path))
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None


def _from_table(path: Path, root: Path, config: Config, encoder: TableEncoder | None) -> Cases:
    columns, reads_images = config.data.columns, bool(config.backbone.networks)
    several, subject_names = len(columns.images) > 1, (columns.subject, "subject")
    image_names = [name or "image" for name in columns.images]
    wanted = encoder.columns if encoder else ()
    table = tables.read_table(path, [*image_names, "image", *subject_names, *wanted])
    if not several:
        image_names = [table.first(*image_names, "image") or image_names[0]]
    subject = table.first(*subject_names)
    table.require([*wanted, *(image_names if reads_images else [])])

    blank = pd.Series("", index=list(table.rows))
    named = pd.DataFrame({n: table.paths(n) if n in table else blank for n in image_names})
    images = first_image(named)
    paths = [[root / n if n and reads_images else None for n in own] for _, own in named.items()]
    text = [name for name in wanted if encoder and name not in encoder.numeric]
    features, problems = read_features(table, wanted, text, config.data.missing, infer=False)
    if config.data.name == "adni":
        features = adni_columns.without_codes(features)
    if encoder:
        bare = images.index[(images == "") & ~encoder.present(features)]
        problems += [(row, "has neither an image nor a table value") for row in bare]
    else:
        problems += [(row, "has no image") for row in images.index[images == ""]]
    files = [pair for own in paths for pair in zip(images.index, own, strict=True) if pair[1]]
    absent = [(row, f"cannot find {file}") for row, file in files if file and not file.exists()]
    if absent and len(absent) == len(files):
        raise DataError(
            f"{path}: none of its images is under {root} ({absent[0][1]}). "
            "Name their folder with --root DIR."
        )
    table.refuse([*problems, *absent])

    gaps = features.isna()
    notes = []
    for feature in encoder.features if encoder else ():
        if isinstance(feature, Category):
            notes += unseen_categories(feature, features[feature.name], path)
            gaps[feature.name] = ~features[feature.name].isin(list(feature.shares))
    if reads_images:
        gaps = pd.concat([(named if several else images.to_frame("image")) == "", gaps], axis=1)
    missing = [";".join(gaps.columns[row]) for row in gaps.to_numpy(bool)]
    subjects = table.values(subject) if subject else blank
    return Cases(subjects.tolist(), images.tolist(), paths, features, missing, tuple(notes))


def unseen_categories(feature: Category, column: pd.Series, path: Path) -> list[Note]:
    """A rare category may be new to the model. If all are, the table spells them differently."""
    given = set(column.dropna())
    if not (new := given - set(feature.shares)):
        return []
    if new == given:
        finding = f"{feature.name} holds {some(new)}, but the model knows {some(feature.shares)}"
        raise DataError(f"{path}: {finding}. Use those, or empty the cells.")
    # As names, which a report only counts: a stray cell may hold a remark about a person.
    text = f"Values of {feature.name} that the model does not know, which count as missing"
    return [Note(text, new, important=True)]
