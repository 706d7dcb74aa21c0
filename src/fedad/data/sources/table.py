"""`data=table`: the user's own table, with a row per image."""

from pathlib import Path

import pandas as pd

from fedad.config.data import Data
from fedad.data.feature_columns import read_features
from fedad.data.sources import tree
from fedad.data.sources.listing import Listing
from fedad.data.tables import Table, column_key, read_table
from fedad.errors import ConfigError, DataError

BARRED: dict[str, str] = {}

_SPLITS = ("role", "split", "fold", "set", "subset", "partition", "client")


def read(data: Data) -> Listing:
    path = tree.table_of(data)
    if path is None:
        raise ConfigError("data=table needs its table: add data.table=FILE.")
    return read_rows(path, tree.root_of(data) if data.root else path.parent, data)


def read_rows(path: Path, root: Path, data: Data) -> Listing:
    columns = data.columns
    roles = {"image": columns.image, "subject": columns.subject, "label": columns.label}
    table = read_table(path, [*filter(None, [*roles.values(), columns.site]), *data.features])
    if columns.site != "site" or "site" in table:
        roles["site"] = columns.site
    named = {role: name for role, name in roles.items() if name}
    keys = [f"data.columns.{role}=NAME" for role, name in named.items() if name not in table]
    table.require(named.values(), f"Name the right one with {' '.join(keys)}.")

    rows = pd.DataFrame({"image": "", "site": ""}, index=list(table.rows))
    for role, name in named.items():
        rows[role] = table.paths(name) if role == "image" else table.values(name)
        if role == "site":  # NA can be a site's initials
            rows[role] = rows[role].mask(table[name].str.upper() == "NA", table[name])
    _refuse_copies(table, rows, data)
    features, problems = read_features(table, data.features, data.categorical, data.missing)
    notes = [
        f"The column '{name}' is not used: fedad makes its own split, by person."
        for name in table.header
        if column_key(name) in _SPLITS and name not in [*named.values(), *data.features]
    ]
    return Listing(root, rows, features, table=path, problems=problems, notes=notes)


def _refuse_copies(table: Table, rows: pd.DataFrame, data: Data) -> None:
    for name in data.features:
        for role in ("label", "subject"):
            if name in table and (table[name].str.casefold() == rows[role].str.casefold()).all():
                raise DataError(f"data.features must not include {name}: it repeats the {role}.")
