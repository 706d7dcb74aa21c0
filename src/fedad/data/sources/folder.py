"""`data=folder`: a folder for each class, with people recognised from the files' names."""

import re
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from fedad.config.data import Data
from fedad.data import cells
from fedad.data.imaging.files import DICOMS, PICTURES, files_of
from fedad.data.sources import tree
from fedad.data.sources.listing import Listing, pattern
from fedad.errors import ConfigError, DataError

BARRED: dict[str, str] = {}

_ADNI = re.compile(r"(?<!\d)(\d{3})_?S_?(\d{4,5})(?!\d)", re.IGNORECASE)
_OTHERS = re.compile(r"OAS\d_?\d{4}|(?<![a-z])sub-[a-z\d]+", re.IGNORECASE)
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


def read(data: Data) -> Listing:
    root = tree.root_of(data)
    if data.features:
        raise ConfigError(
            "data=folder has no features. Add them to the manifest.csv that `fedad prepare` "
            "writes, and read that with data=table."
        )
    if data.pattern and data.one_file_per_person:
        raise ConfigError("Give data.pattern or data.one_file_per_person=true, not both.")
    own = pattern("data.pattern", data.pattern) if data.pattern else None
    tops = [path.name for path in root.iterdir() if path.is_dir() and path.name[0] not in "._"]
    depth = 2 if tops and {top.casefold() for top in tops} <= _SPLITS else 1

    left_out: list[tuple[str, str]] = []
    records, unknown = [], []
    for parts in _images(root, depth, left_out):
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
    listing = Listing(root, rows, left_out=left_out)
    if depth == 2:
        listing.notes.append(f"The folders {', '.join(sorted(tops))} are pooled and split anew.")
    if data.one_file_per_person:
        listing.notes.append(
            "You stated that each file is another person. If not, the test scores are too high."
        )
    return listing


def _images(root: Path, depth: int, left_out: list[tuple[str, str]]) -> Iterator[tuple[str, ...]]:
    """Each image's path below `root`. A folder of DICOM files inside a class is one series."""
    for folder, names in tree.walk(root):
        parts = folder.relative_to(root).parts
        series = tree.ending(names, DICOMS) if len(parts) > depth else []
        if len(series) > 1:
            yield parts
            names = sorted(set(names) - set(series))
        images = set(tree.ending(names, (*tree.VOLUMES, *DICOMS, *PICTURES)))
        pairs = {file.name for name in images for file in files_of(folder / name)}
        for name in names:
            if name in images and len(parts) >= depth:
                yield *parts, name
            elif name in images:
                left_out.append(("/".join([*parts, name]), "no label: not in a class's folder"))
            elif name not in pairs:
                left_out.append(("/".join([*parts, name]), "not an image that fedad reads"))


def _person(name: str, own: re.Pattern[str] | None) -> tuple[str, str]:
    """The subject and the site in a path below its class's folder; empty when not found."""
    if own:
        if not (found := own.search(name)):
            return "", ""
        named = found.groupdict()
        unnamed = [i for i in range(1, own.groups + 1) if i != own.groupindex.get("site")]
        subject = named["subject"] if "subject" in named else found[unnamed[0] if unnamed else 0]
        return subject or "", named.get("site") or ""
    if found := _ADNI.search(name):
        return f"{found[1]}_S_{found[2]}", found[1]
    return (found[0] if (found := _OTHERS.search(name)) else ""), ""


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
