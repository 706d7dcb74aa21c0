"""From what a source found to a checked Manifest, in the same way for every source."""

from collections.abc import Collection

import pandas as pd

from fedad.config.data import Data, Task
from fedad.data import cells
from fedad.data.feature_columns import expand, matches, read_features
from fedad.data.manifest import COLUMNS, Manifest
from fedad.data.sources import checks, labels, selection, targets
from fedad.data.sources.covariates import read_covariates
from fedad.data.sources.listing import Listing
from fedad.data.tables import Table, column_key
from fedad.errors import ConfigError
from fedad.notes import Note, some

UNUSED_SPLIT = "fedad makes its own split, by person."


def assemble(
    listing: Listing, data: Data, task: Task, barred: Collection[str], partial: bool
) -> Manifest:
    """Choose the rows, read their targets and features, and refuse all bad rows at once."""
    _read_named_columns(listing, data, task)
    written = listing.rows
    selection.keep_where(listing, data.where, data.missing, partial)
    if listing.rows.empty:
        listing.refuse_problems()
    if data.relabel:
        selection.relabel(listing, data.relabel, partial)
    _unify_names(listing, data)
    classes = targets.read_targets(listing, data, task, partial)
    if data.columns.role:
        selection.read_roles(listing, data.columns.role)

    rows, table = listing.rows, listing.table.take(listing.rows.index)
    splits = selection.split_columns(table)
    excluded = [*barred, *splits, "site", data.columns.site or "site"]
    features = _read_features(listing, table, data, excluded)
    listing.problems += checks.gaps(listing)
    if not listing.synthetic:
        files = checks.files(listing) if listing.has_files else ()
        listing.problems += [*files, *checks.people(listing)]
    listing.refuse_problems()

    if not partial:
        targets.require_variation(rows, task)
    checks.refuse_copies(table, features, written.loc[rows.index])
    if task == "regression":
        checks.refuse_rescaled(features, rows["label"].astype(float), "label")
    else:
        checks.refuse_coded_labels(features, rows)
    if task == "survival":
        checks.refuse_rescaled(features, rows["time"], "follow-up time")
    listing.notes += _unused_splits(splits, features.columns, data)

    if task == "regression":  # the diagnosis describes people, once it is not the target
        excluded = [n for n in excluded if n != "diagnosis" or n == data.columns.label.casefold()]
    covariates = read_covariates(table, rows["subject"], features, excluded, data.missing)
    return Manifest(
        rows=rows.filter([*COLUMNS, "role", "time"]).reset_index(drop=True),
        features=features.reset_index(drop=True),
        covariates=covariates.reset_index(drop=True),
        images=listing.images.reindex(rows.index).reset_index(drop=True),
        classes=classes,
        task=task,
        root=listing.root,
        synthetic=listing.synthetic,
        left_out=tuple(listing.left_out),
        notes=tuple(listing.notes),
        row_numbers=tuple(rows.index) if listing.numbered else (),
    )


def _read_named_columns(listing: Listing, data: Data, task: Task) -> None:
    """Take the label and the time from the table, unless the source has worked them out."""
    missing = data.missing if task != "classification" else ()
    for job in ("label", "time") if task == "survival" else ("label",):
        if job not in listing.rows:
            name = getattr(data.columns, job) or job
            listing.rows[job] = listing.column(name, f"data.columns.{job}", missing)


def _unify_names(listing: Listing, data: Data) -> None:
    written = listing.rows["subject"]
    listing.rows = listing.rows.assign(
        subject=labels.unify(written),
        site=labels.unify(listing.rows["site"].map(cells.code)) if data.columns.site else "",
    )
    if respelled := set(written) - set(listing.rows["subject"]):
        said = "Subject IDs that differ only in case count as one person"
        listing.notes.append(Note(said, respelled))


def _read_features(
    listing: Listing, table: Table, data: Data, excluded: Collection[str]
) -> pd.DataFrame:
    names = expand(data.features, table, excluded)
    categorical = []
    for name in data.categorical:
        if not (found := [feature for feature in names if matches(name, feature)]):
            raise ConfigError(f"data.categorical lists {name}, which is not in data.features.")
        categorical += found
    features, problems = read_features(table, names, categorical, data.missing, notes=listing.notes)
    listing.problems += problems
    if empty := some(features.columns[features.count() == 0]):
        listing.notes.append(
            Note(f"Features that nobody has a value for: {empty}.", important=True)
        )
    return features


def _unused_splits(splits: Collection[str], features: Collection[str], data: Data) -> list[Note]:
    columns = data.columns
    used = [*features, columns.label, columns.subject, columns.site, columns.role]
    keys = {column_key(name) for name in used if name}
    advice = UNUSED_SPLIT + " To follow yours, add data.columns.role={}"
    if columns.role:
        advice = f"the split follows '{columns.role}'"
    return [
        Note(
            f"The column '{name}' is not used: {advice.replace('{}', name)}.",
            important=not columns.role,
        )
        for name in splits
        if column_key(name) not in keys
    ]
