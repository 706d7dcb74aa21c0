"""The one description of a data set that all later code reads."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from fedad.config.data import Task

COLUMNS = ("image", "subject", "site", "label")
EVENTS = ("censored", "event")
_STRATA = 4


@dataclass(frozen=True)
class Manifest:
    """A row per image, indexed from 0.

    `rows` has the text columns `image` (relative to `root`; empty when the person has none),
    `subject`, `site` (empty when unknown), `label` and `role` (`train`, `val` or `test` from
    `data.columns.role`, and empty without it). `features` has the same index and the columns of
    `data.features`: floats for numbers, strings for categories, NA where missing. `covariates`
    has the same form, and the columns that describe people in reports, such as age and sex.

    For classification, `label` is one of `classes`; of two, the second is the positive one. For
    regression it is a number, as text, and `classes` is empty. For survival, `classes` is `EVENTS`
    and `rows` also has the floats `time`. `targets` gives all three as numbers.

    With several image columns, `images` has them all, and `image` is the first that a row has.
    """

    rows: pd.DataFrame
    features: pd.DataFrame
    classes: tuple[str, ...]
    root: Path
    synthetic: bool = False
    left_out: tuple[tuple[str, str], ...] = ()  # (file or row, reason)
    notes: tuple[str, ...] = ()
    row_numbers: tuple[int, ...] = ()  # of each row in the user's table, if one lists the images
    covariates: pd.DataFrame = field(default_factory=pd.DataFrame)
    task: Task = "classification"
    images: pd.DataFrame = field(default_factory=pd.DataFrame)

    def __post_init__(self) -> None:
        if "role" not in self.rows:
            object.__setattr__(self, "rows", self.rows.assign(role=""))
        object.__setattr__(self, "covariates", self.covariates.reindex(self.rows.index))
        object.__setattr__(self, "images", self.images.reindex(self.rows.index))
        # Faults in users' files are explained by the readers; these would be faults in a reader.
        rows = self.rows
        if not rows.index.equals(pd.RangeIndex(len(rows))) or len(self.features) != len(rows):
            raise ValueError("rows and features must both be indexed from 0, a row per image")
        if rows[list(COLUMNS)].isna().any(axis=None) or (rows["subject"] == "").any():
            raise ValueError("every row needs a subject, and text in each other column")
        if self.task != "regression" and not set(rows["label"]) <= set(self.classes):
            raise ValueError("every label must be one of the classes")

    @property
    def paths(self) -> list[Path | None]:
        return self._paths(self.rows["image"])

    @property
    def path_columns(self) -> list[list[Path | None]]:
        """`paths` for each image column."""
        return [self._paths(names) for _, names in self.images.items()] or [self.paths]

    def _paths(self, names: pd.Series) -> list[Path | None]:
        return [self.root / name if name else None for name in names]

    @property
    def targets(self) -> np.ndarray:
        """What the model predicts for each row.

        The class's position (int64), the number (float64), or for survival two float64 columns:
        the time, and 1 for an event or 0 for censoring.
        """
        labels = self.rows["label"]
        if self.task == "regression":
            return labels.astype(float).to_numpy(copy=True)
        codes = pd.Index(self.classes).get_indexer(labels).astype(np.int64)
        return np.column_stack([self.rows["time"], codes]) if self.task == "survival" else codes

    @property
    def strata(self) -> pd.Series:
        """The group that a split balances, for each row: its class, event or target's quartile."""
        if self.task != "regression":
            return self.rows["label"]
        values = self.targets
        edges = np.quantile(values, np.arange(1, _STRATA) / _STRATA)
        return pd.Series([f"quartile {number + 1}" for number in np.searchsorted(edges, values)])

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


def first_image(images: pd.DataFrame) -> pd.Series:
    """The first name in each row that is not empty."""
    names = images.to_numpy(str)
    return pd.Series(names[np.arange(len(names)), (names != "").argmax(axis=1)], images.index, str)
