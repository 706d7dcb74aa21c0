"""`data=oasis`: OASIS-1 from a folder or, with no folder, nilearn's grey-matter maps of it."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import pandas as pd

from fedad.config.data import Data, Task
from fedad.console import say
from fedad.data.sources import tree
from fedad.data.sources.listing import Listing
from fedad.data.tables import SUFFIXES, Table, column_key, read_table
from fedad.errors import DataError
from fedad.notes import Note

BARRED = {"CDR": "the label", "ID": "an ID"}

_SCAN = re.compile(r"OAS1_\d{4}_MR\d")
# In order of preference. The raw and native-space Analyze files are stored sagittally and their
# headers do not say so; only those in atlas space have a known orientation.
_KINDS = {
    "brain-masked atlas-space scan": r"_t88_masked_gfc\.",
    "atlas-space scan": r"_t88_gfc\.",
    "DARTEL grey-matter map": r"^mwrc1",
    "grey-matter map": r"^mwc1",
}
_LABELS = {0.0: "CDR0", 0.5: "CDR0.5", 1.0: "CDR1+", 2.0: "CDR1+", 3.0: "CDR1+"}
_COLUMNS = {"m/f": "sex", "educ": "education"}


def read(data: Data, task: Task) -> Listing:
    root = tree.root_of(data) if data.root else _download()
    kind, images, seen, found = _find(root)
    table = read_table(tree.table_of(data) or _table(root, found), ["ID", "CDR", "Age", "M/F"])
    table.require(["ID", "CDR", "Age"])
    scans = table["ID"].str.upper()
    ratings, problems = table.numbers(table.values("CDR"))
    ages, wrong = table.numbers(table.values("Age"))
    odd = ratings[ratings.notna() & ~ratings.isin(list(_LABELS))]
    wrong += [(row, f"CDR is {rating:g}, not 0, 0.5, 1, 2 or 3") for row, rating in odd.items()]
    facts = pd.DataFrame({"scan": scans, "rating": ratings, "age": ages}).drop_duplicates()
    torn = facts["scan"][facts["scan"].duplicated(keep=False) & (facts["scan"] != "")]
    wrong += [(row, "has no ID") for row in scans.index[scans == ""]]
    wrong += [(row, f"{scan} has conflicting rows") for row, scan in torn.items()]
    table.refuse(problems + wrong)

    listed = facts[facts["scan"].isin(list(images))]
    rows = pd.DataFrame(
        {
            "image": listed["scan"].map(images),
            "subject": listed["scan"].str[:9],
            "site": "",
            "label": listed["rating"].map(_LABELS).fillna(""),
        }
    )
    notes = [Note(f"Each image is OASIS-1's {kind}.")]
    listing = Listing(root, rows, _with_plain_names(table, data), notes=notes)
    for scan in sorted({*facts["scan"], *seen} - set(listed["scan"])):
        reason = f"no {kind}" if scan in seen else "listed but not in the folder"
        if scan in images:
            reason = f"no label: not in {table.path.name}"
        listing.left_out.append((images.get(scan, scan), reason))
    reasons = pd.Series("", index=rows.index, dtype=str)
    reasons[listed["age"] < (data.min_age or 0)] = f"younger than data.min_age={data.min_age}"
    if task == "classification":
        reasons[rows["label"] == ""] = "no label: its CDR is empty"
    else:
        del rows["label"]
    listing.leave_out(reasons)
    return listing


def _find(root: Path) -> tuple[str, dict[str, str], set[str], list[Path]]:
    """The kind of image to use, each scan's file of that kind, every scan, and the tables."""
    kinds: dict[str, dict[str, str]] = defaultdict(dict)
    seen, tables = set(), []
    for folder, names in tree.walk(root):
        tables += [folder / name for name in tree.ending(names, SUFFIXES)]
        for name in tree.ending(names, tree.VOLUMES):
            if scan := _SCAN.search(name):
                seen.add(scan[0])
                for kind in (kind for kind, mark in _KINDS.items() if re.search(mark, name)):
                    kinds[kind].setdefault(scan[0], (folder / name).relative_to(root).as_posix())
    # One kind for everyone, or a model could learn the kind.
    kind = max(_KINDS, key=lambda kind: len(kinds[kind]))
    if not kinds[kind]:
        raise DataError(
            f"Found no OASIS-1 scan in {root}. Expected files such as OAS1_0001_MR1/PROCESSED/"
            "MPRAGE/T88_111/*_t88_masked_gfc.hdr: are the discs unpacked?"
        )
    return kind, kinds[kind], seen, tables


def _table(root: Path, found: list[Path]) -> Path:
    named = [
        path
        for path in found or tree.tables_in(root.parent)
        if re.match(r"oasis.cross.sectional(?!.reliability)", path.name, re.IGNORECASE)
    ]
    if len(named) != 1:
        raise DataError(
            f"Expected one oasis_cross-sectional table in {root} and found {len(named)}. "
            "Name it with data.table=FILE."
        )
    return named[0]


def _with_plain_names(table: Table, data: Data) -> Table:
    """`M/F` is `sex` and `Educ` is `education`. The settings may use either name."""
    header, columns = [*table.header], [*table.columns]
    for position, title in enumerate(table.header):
        if (plain := _COLUMNS.get(column_key(title))) and plain not in table:
            header[position] = plain
            if column_key(title) in map(column_key, data.column_names):
                header.append(title)
                columns.append(columns[position])
    return replace(table, header=header, columns=columns)


def _download() -> Path:
    from nilearn.datasets import fetch_oasis_vbm

    say("Using OASIS-1 through nilearn, which downloads it once. Its terms are in that folder.")
    try:
        agreement = fetch_oasis_vbm(verbose=1).data_usage_agreement
    except OSError as error:
        raise DataError(
            f"nilearn could not download OASIS-1 ({error}). If you have it, add data.root=DIR."
        ) from None
    return Path(agreement).parent
