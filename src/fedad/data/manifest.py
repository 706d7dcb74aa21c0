"""The one description of a data set that all later code reads."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

COLUMNS = ("image", "subject", "site", "label")


@dataclass(frozen=True)
class Manifest:
    """A row per image, indexed from 0.

    `rows` has the text columns `image` (relative to `root`; empty when the person has none),
    `subject`, `site` (empty when unknown) and `label`. `features` has the same index and the
    columns of `data.features`: floats for numbers, strings for categories, NA where missing.
    With two classes, the second is the positive one.
    """

    rows: pd.DataFrame
    features: pd.DataFrame
    classes: tuple[str, ...]
    root: Path
    synthetic: bool = False
    left_out: tuple[tuple[str, str], ...] = ()  # (file or row, reason)
    notes: tuple[str, ...] = ()
    row_numbers: tuple[int, ...] = ()  # of each row in the user's table, if one lists the images

    def __post_init__(self) -> None:
        # Faults in users' files are explained by the readers; these would be faults in a reader.
        rows = self.rows
        if not rows.index.equals(pd.RangeIndex(len(rows))) or len(self.features) != len(rows):
            raise ValueError("rows and features must both be indexed from 0, a row per image")
        if rows[list(COLUMNS)].isna().any(axis=None) or (rows["subject"] == "").any():
            raise ValueError("every row needs a subject, and text in each other column")
        if not set(rows["label"]) <= set(self.classes):
            raise ValueError("every label must be one of the classes")

    @property
    def paths(self) -> list[Path | None]:
        return [self.root / image if image else None for image in self.rows["image"]]

    def left_out_by_kind(self) -> dict[str, list[str]]:
        """What follows a reason's colon is particular to one file, and goes with its name."""
        kinds = defaultdict(list)
        for name, reason in self.left_out:
            kind, _, detail = reason.partition(": ")
            kinds[kind].append(f"{name} ({detail})" if detail else name)
        return dict(sorted(kinds.items(), key=lambda item: -len(item[1])))

    def name(self, row: int) -> str:
        """What the user calls a row."""
        return f"row {self.row_numbers[row]}" if self.row_numbers else self.rows.at[row, "image"]
