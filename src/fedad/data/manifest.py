"""The one description of a data set that all later code reads."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd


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
