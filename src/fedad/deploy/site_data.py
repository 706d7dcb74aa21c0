"""A site's own data, and the little that may be said about it."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import msgspec
import numpy as np
import pandas as pd

from fedad.config import Config
from fedad.config.data import Data, Task
from fedad.data import dataset as datasets
from fedad.data import sources
from fedad.data.cohort import Cohort
from fedad.data.dataset import Dataset
from fedad.data.features import Summary, summarize
from fedad.data.manifest import Manifest
from fedad.data.splitting import SplitSettings, split_site, subset
from fedad.deploy.job import kit_name
from fedad.errors import DataError
from fedad.notes import some
from fedad.seeds import digest


def read(
    data: Data,
    name: str,
    task: Task = "classification",
    lacks: sources.Lacks = None,
    vertical: bool = False,
) -> Manifest:
    """The rows that bear the site's name, or all rows if the data names at most one site.

    A party of a `vertical` job, which usually `lacks` something, may hold people of many sites.
    """
    manifest = sources.read(data, task=task, partial=True, lacks=lacks)
    rows = manifest.rows
    own = rows["site"].map(kit_name).str.casefold() == kit_name(name).casefold()
    if not own.any():
        if len(named := set(rows["site"]) - {""}) > 1 and not (vertical or lacks):
            raise DataError(
                f"The data names the sites {some(named)}, but not {name}, so its people may be "
                f"another site's too. Write {name} in the site column of this site's rows. If "
                "all rows are this site's alone, add data.columns.site=null."
            )
        # Roles are drawn by site name, as in a simulation of the pooled tables.
        return replace(manifest, rows=rows.assign(site=rows["site"].replace("", name)))
    if shared := set(rows.loc[own, "subject"]) & set(rows.loc[~own, "subject"]):
        raise DataError(f"People who are both at {name} and elsewhere: {some(shared)}")
    return subset(manifest, np.flatnonzero(own))


def load(config: Config, name: str, by_id: bool = False, left_out: Collection[str] = ()) -> Dataset:
    """The site's data, with the roles that a simulation of all the sites would give it.

    With `by_id`, roles are drawn from the IDs alone. The subjects `left_out` get none.
    """

    def split(manifest: Manifest, fingerprints: Sequence[str], settings: SplitSettings) -> Cohort:
        settings = msgspec.structs.replace(settings, by_id=by_id)
        cohort = split_site(manifest, fingerprints, settings, name, config.test_site == name)
        return replace(cohort, rows=cohort.rows[~cohort.rows["subject"].isin(left_out)])

    manifest = read(config.data, name, config.task, vertical=config.setting == "vertical")
    return datasets.build(manifest, config, split)


def rows_digest(dataset: Dataset) -> str:
    """Unlike `Dataset.id`, the same when two sites have been given the same rows."""
    rows = dataset.cohort.rows
    return digest(sorted(zip(rows["subject"], rows["label"], dataset.fingerprints, strict=True)))


def count_people(dataset: Dataset, rows: np.ndarray) -> int:
    return dataset.cohort.rows["subject"].iloc[rows].nunique()


def summary_without_rare(dataset: Dataset, min_people: int) -> tuple[Summary, tuple[str, ...]]:
    """The training rows' summary, and the features in which it counts rare values as missing.

    A category is rare if fewer than `min_people` have it; a number, if so few have any.
    """
    train = dataset.cohort.indices("train")
    frame, subjects = dataset.manifest.features.iloc[train], dataset.cohort.rows["subject"]
    subjects, hidden = subjects.iloc[train], {}
    for name, column in frame.items():
        if pd.api.types.is_numeric_dtype(column):
            holders = subjects[column.notna()].nunique()
        else:
            holders = subjects.groupby(column, dropna=False).transform("nunique")
        if (rare := column.notna() & (holders < min_people)).any():
            hidden[name] = column.mask(rare)
    return summarize(frame.assign(**hidden)), tuple(hidden)
