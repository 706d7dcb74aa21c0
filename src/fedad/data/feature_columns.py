"""From a table's columns to features: floats for numbers, upper-case text for categories."""

from collections.abc import Collection, Mapping, Sequence

import pandas as pd

from fedad.config.data import Data
from fedad.data import cells
from fedad.data.tables import Problem, Table, column_key
from fedad.errors import ConfigError, DataError

MAX_CATEGORIES = 30  # of a column that is not declared categorical
CHOOSE_FEATURES = "Choose the features with 'data.features=[NAME,...]'."


def read_features(
    table: Table,
    columns: Sequence[str],
    categorical: Collection[str] = (),
    missing: Collection[object] = (),
    *,
    infer: bool = True,
) -> tuple[pd.DataFrame, list[Problem]]:
    """The features, indexed by row number, and the bad cells, for `table.refuse`.

    With `infer`, a column without any number is categorical too. Without it, as for a model that
    is already trained, every column outside `categorical` must hold numbers.
    """
    table.require(columns, *([CHOOSE_FEATURES] if infer else []))
    declared = set(map(column_key, categorical))
    features, problems = pd.DataFrame(index=list(table.rows)), []
    for name in columns:
        column = table.values(name, missing)
        texts = set(column) - {""}
        if column_key(name) in declared:
            features[name] = categories(column)
        elif infer and texts and not any(map(cells.readings, texts)):
            features[name] = categories(column)
            if (count := features[name].nunique()) > MAX_CATEGORIES:
                raise DataError(
                    f"{table.path}: {name} holds {count} different texts, such as '{min(texts)}', "
                    "like an ID, a date or a number with its unit. If they are categories, add "
                    f"'data.categorical=[{name}]'."
                )
        else:
            features[name], wrong = table.numbers(column)
            hint = f" (for categories, add 'data.categorical=[{name}]')" if infer else ""
            problems += [(row, problem + hint) for row, problem in wrong]
    return features, problems


def categories(column: pd.Series) -> pd.Series:
    """Upper case, so that sites and later tables agree however each spells a category."""
    spellings = {text: cells.code(text).upper() for text in set(column) - {""}}
    return column.map(spellings).astype(object)


def check_features(data: Data, barred: Mapping[str, str]) -> None:
    """Refuse a feature that gives the answer away. `barred` says what each such column is."""
    roles = {
        "image": "the image's name",
        "subject": "an ID",
        "label": "the label",
    }
    named = {getattr(data.columns, role) or role: what for role, what in roles.items()}
    reasons = {column_key(name): what for name, what in {**roles, **named, **barred}.items()}
    keys = [column_key(name) for name in data.features]
    for name, key in zip(data.features, keys, strict=True):
        if key in reasons:
            raise ConfigError(f"data.features must not include {name}: it is {reasons[key]}.")
        if keys.count(key) > 1:
            raise ConfigError(f"data.features lists {name} twice.")
    for name in data.categorical:
        if column_key(name) not in keys:
            raise ConfigError(f"data.categorical lists {name}, which is not in data.features.")
