"""A site's own data, and the little that may be said about it."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from fedad.config import Config
from fedad.config.data import Data
from fedad.data import dataset as datasets
from fedad.data import holdout, people, sources
from fedad.data.cohort import Cohort
from fedad.data.dataset import Dataset
from fedad.data.features import Summary, summarize
from fedad.data.manifest import COLUMNS, Manifest
from fedad.errors import DataError
from fedad.seeds import digest


def kit_name(site: str) -> str:
    """A site's name in what a certificate allows: without accents, other letters in Punycode."""
    bare = "".join(c for c in unicodedata.normalize("NFKD", site) if not unicodedata.combining(c))
    return re.sub(r"[^\w-]+", "-", bare).encode("punycode").decode().strip("-_")[:50]


def read(data: Data, name: str) -> Manifest:
    """The rows that bear the site's name or, if none does, all of them."""
    manifest = sources.read(data, partial=True)
    rows = manifest.rows
    own = rows["site"].map(kit_name).str.casefold() == kit_name(name).casefold()
    if not own.any():
        # Roles are drawn by site name, as in a simulation of the pooled tables.
        return replace(manifest, rows=rows.assign(site=rows["site"].replace("", name)))
    if shared := set(rows.loc[own, "subject"]) & set(rows.loc[~own, "subject"]):
        raise DataError(f"People who are both at {name} and elsewhere: {people.some(shared)}")
    return replace(
        manifest,
        rows=rows[own].reset_index(drop=True),
        features=manifest.features[own].reset_index(drop=True),
        row_numbers=tuple(n for n, kept in zip(manifest.row_numbers, own, strict=False) if kept),
    )


def load(config: Config, name: str) -> Dataset:
    """One site may lack a class, or be too small to hold anybody out."""

    def split(manifest: Manifest, fingerprints: Sequence[str], config: Config) -> Cohort:
        rows = manifest.rows[list(COLUMNS)]
        found = people.gather(rows, fingerprints)
        roles = np.array(holdout.ROLES)[holdout.assign_roles(found, config.seed, config.fold)]
        return Cohort(rows.assign(role=roles[found.of_row], client=name), (name,), found.notes)

    return datasets.build(read(config.data, name), config, split)


def identity(dataset: Dataset) -> str:
    """Unlike `Dataset.id`, the same when two sites have been given the same rows."""
    rows = dataset.cohort.rows
    return digest(sorted(zip(rows["subject"], rows["label"], dataset.fingerprints, strict=True)))


def headcount(dataset: Dataset, rows: np.ndarray) -> int:
    return dataset.cohort.rows["subject"].iloc[rows].nunique()


def guarded_summary(dataset: Dataset, fewest: int) -> tuple[Summary, tuple[str, ...]]:
    """The training rows' summary, and the features in which it counts rare values as missing.

    A category is rare if fewer than `fewest` people have it; a number, if so few have any.
    """
    train = dataset.cohort.indices("train")
    frame, subjects = dataset.manifest.features.iloc[train], dataset.cohort.rows["subject"]
    masked = {}
    for name, column in frame.items():
        groups = column.notna() if pd.api.types.is_numeric_dtype(column) else column
        holders = subjects.iloc[train].groupby(groups, dropna=False).transform("nunique")
        if (rare := column.notna() & (holders < fewest)).any():
            masked[name] = column.mask(rare)
    return summarize(frame.assign(**masked)), tuple(masked)
