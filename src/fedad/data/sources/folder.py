"""`data=folder`: a folder for each class, with people recognised from the files' names."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from fedad.config.data import Data, Task
from fedad.data import cells
from fedad.data.imaging.files import DICOMS, PICTURES, files_of
from fedad.data.sources import labels, tree
from fedad.data.sources.listing import Listing, pattern
from fedad.data.sources.names import bids_id, study_id
from fedad.data.tables import Table
from fedad.errors import ConfigError, DataError
from fedad.notes import Note, some

BARRED: dict[str, str] = {}

_SPLIT = re.compile(r"(train(ing)?|val(id(ation)?)?|test(ing)?)[ _-]?(set|data|images)?", re.I)


def read(data: Data, task: Task) -> Listing:
    root = tree.root_of(data)
    if data.features:
        raise ConfigError(
            "data=folder has no features. Add them to the manifest.csv that `fedad prepare` "
            "writes, and read that with data=table."
        )
    if data.pattern and data.one_file_per_person:
        raise ConfigError("Give data.pattern or data.one_file_per_person=true, not both.")
    own = pattern("data.pattern", data.pattern) if data.pattern else None
    splits = _splits(root)
    depth = 2 if splits else 1

    left_out: list[tuple[str, str]] = []
    records, unknown = [], []
    found = list(_images(root, splits, left_out))
    _refuse_deeper_classes(found, depth)
    for parts in found:
        image, name = "/".join(parts), "/".join(parts[depth:])
        subject, site = _person(name, own)
        if not subject and data.one_file_per_person:
            subject = image
        if not subject:
            unknown.append(image)
        records.append((image, subject, site, cells.tidy(parts[depth - 1])))
    if not records:
        raise DataError(f"Found no images in {root}. Expected a folder for each class in it.")
    if unknown:
        raise DataError(_unrecognised(unknown, len(records), data))

    rows = pd.DataFrame(records, columns=["image", "subject", "site", "label"], dtype=str)
    if (rows["site"] == "").any():
        rows["site"] = ""
    if data.columns.role and not splits:
        raise DataError(f"data.columns.role needs folders such as train and test in {root}.")
    columns = {"split": [parts[0] for parts in found]} if data.columns.role else {}
    listing = Listing(root, rows, Table.gather(root, len(rows), columns), left_out=left_out)
    if splits and not data.columns.role:
        said = f"The folders {', '.join(splits)} are pooled and split anew."
        advice = "To keep their split, add data.columns.role=split."
        listing.notes.append(Note(f"{said} {advice}", important=True))
    if data.one_file_per_person:
        said = "You stated that each file is another person. If not, the test scores are too high."
        listing.notes.append(Note(said, important=True))
    return listing


def _splits(root: Path) -> list[str]:
    """The folders of a ready-made split. Alone among others, `test` or `valid` is a class."""
    tops = sorted(path.name for path in root.glob("[!._]*") if path.is_dir())
    splits = list(filter(_SPLIT.fullmatch, tops))
    trains = any(name.casefold().startswith("train") for name in splits)
    return splits if trains or splits == tops else []


def _images(
    root: Path, splits: Sequence[str], left_out: list[tuple[str, str]]
) -> Iterator[tuple[str, ...]]:
    """Each image's path below `root`. A folder of DICOM files inside a class is one series."""
    for folder, names in tree.walk(root):
        parts = folder.relative_to(root).parts
        # The class's folder and what lies below it; nothing, for a folder beside the splits.
        below = (parts[1:] if parts[:1] and parts[0] in splits else ()) if splits else parts
        dicoms = {name for name in names if _is_dicom(folder / name)}
        if len(below) > 1 and len(dicoms) > 1:
            yield parts
            names = sorted(set(names) - dicoms)
        images = dicoms | set(tree.ending(names, (*tree.VOLUMES, *PICTURES)))
        pairs = {file.name for name in images for file in files_of(folder / name)}
        for name in names:
            if name in images and below:
                yield *parts, name
            elif name in images:
                left_out.append(("/".join([*parts, name]), "no label: not in a class's folder"))
            elif name not in pairs:
                left_out.append(("/".join([*parts, name]), "not an image that fedad reads"))


def _is_dicom(file: Path) -> bool:
    """Scanners export files named like IM0001, or by a dotted number, with no ending."""
    if file.suffix[1:].isalpha() or file.name.upper() == "DICOMDIR":
        return file.suffix.lower() in DICOMS
    from pydicom.misc import is_dicom

    try:
        return is_dicom(file)
    except OSError as error:
        raise DataError(f"Cannot read {file}: {error.strerror}.") from None


def _refuse_deeper_classes(images: Sequence[tuple[str, ...]], depth: int) -> None:
    """With a folder for each hospital or view, those would be taken for the classes."""
    outer = {parts[depth - 1] for parts in images}
    inner = set(filter(labels.is_known, {parts[depth] for parts in images if parts[depth + 1 :]}))
    if len(inner) > 1 and not any(map(labels.is_known, outer)):
        raise DataError(
            f"The classes would be {some(outer)}, but {some(inner)} inside them look like the "
            "diagnoses. Set data.root to the folder that holds those, or list the images with "
            "their labels and sites for data=table."
        )


def _person(name: str, own: re.Pattern[str] | None) -> tuple[str, str]:
    """The subject and the site in a path below its class's folder; empty when not found."""
    if own:
        if not (found := own.search(name)):
            return "", ""
        named = found.groupdict()
        unnamed = [i for i in range(1, own.groups + 1) if i != own.groupindex.get("site")]
        subject = named["subject"] if "subject" in named else found[unnamed[0] if unnamed else 0]
        return subject or "", named.get("site") or ""
    subject, site = study_id(name)
    return subject or bids_id(name), site


def _unrecognised(images: list[str], total: int, data: Data) -> str:
    shown = "".join(f"\n  {image}" for image in images[:20])
    more = f"\n  and {len(images) - 20:,} more" if len(images) > 20 else ""
    tried = "data.pattern" if data.pattern else "ADNI's, OASIS's or BIDS's names"
    return (
        f"Cannot tell from {tried} whose these are ({len(images):,} of {total:,} images):"
        f"{shown}{more}\n"
        "One person's images in both training and test would inflate every score. Give a regular "
        "expression whose group is the person, as in 'data.pattern=(patient\\d+)', or state that "
        "each file is another person with data.one_file_per_person=true."
    )
