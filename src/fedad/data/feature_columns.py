"""From a table's columns to features: floats for numbers, upper-case text for categories."""

import re
from collections.abc import Collection, Mapping, Sequence

import pandas as pd

from fedad.data import cells
from fedad.data.tables import Problem, Table, column_key
from fedad.errors import ConfigError, DataError
from fedad.notes import Note, some

MAX_CATEGORIES = 30  # of a column that is not declared categorical
CHOOSE_FEATURES = "Choose the features with 'data.features=[NAME,...]'."

_LIMIT = re.compile(r"^(?:[<>]=?|[\u2264\u2265]) ?(?=[-+]?[.,]?\d)")
_ID = re.compile(
    r"(.* )?(ids?|uid|guid|uuid|mrn|ptid|rid|pid|eid|accession|identifier)( .*)?|unnamed.*|"
    r"(row|record|case|patient|subject|participant|person|scan|image)? ?(no|nr|number|id|index)?"
)


def read_features(
    table: Table,
    columns: Sequence[str],
    categorical: Collection[str] = (),
    missing: Collection[object] = (),
    *,
    infer: bool = True,
    notes: list[Note] | None = None,
) -> tuple[pd.DataFrame, list[Problem]]:
    """The features, indexed by row number, and the bad cells, for `table.refuse`.

    With `infer`, a column without any number is categorical too. Without it, as for a model that
    is already trained, every column outside `categorical` must hold numbers. What the user should
    know is added to `notes`.
    """
    table.require(columns, *([CHOOSE_FEATURES] if infer else []))
    declared = set(map(column_key, categorical))
    features, problems = {}, []
    for name in columns:
        if column_key(name) in declared:
            features[name] = categories(table.values(name, missing))
        elif (plain := table.plain_numbers(name, missing)) is not None:
            features[name] = plain
        elif infer and _is_text(column := table.values(name, missing)):
            features[name] = categories(column)
            if (count := features[name].nunique()) > MAX_CATEGORIES:
                raise DataError(
                    f"{table.path}: {name} holds {count} different texts, such as "
                    f"'{min(set(column) - {''})}', like an ID, a date or a number with its unit. "
                    f"If they are categories, add 'data.categorical=[{name}]'."
                )
        else:
            features[name], wrong = measurements(table, table.values(name, missing), notes)
            hint = f" (for categories, add 'data.categorical=[{name}]')" if infer else ""
            problems += [(row, problem + hint) for row, problem in wrong]
    return pd.DataFrame(features, index=list(table.rows)), problems


def measurements(
    table: Table, column: pd.Series, notes: list[Note] | None = None
) -> tuple[pd.Series, list[Problem]]:
    """As `Table.numbers`, but a value beyond an assay's range, such as `>1700`, is that limit."""
    bare = column.map(lambda text: _LIMIT.sub("", text))
    numbers, problems = table.numbers(bare)
    beyond = column[(bare != column) & numbers.notna()]
    if notes is not None and len(beyond):
        said = f"Values of {column.name} that are read as their limit ({some(beyond)})"
        notes.append(Note(f"{said}: {len(beyond):,}."))
    return numbers, problems


def categories(column: pd.Series) -> pd.Series:
    """Upper case, so that sites and later tables agree however each spells a category."""
    spellings = {text: cells.code(text).upper() for text in set(column) - {""}}
    return column.map(spellings).astype(object)


def check_features(features: Sequence[str], barred: Mapping[str, str]) -> None:
    """Refuse a feature that gives the answer away. `barred` says what each such column is."""
    reasons = {column_key(name): what for name, what in barred.items()}
    seen = set()
    for name in features:
        key = name if is_pattern(name) else column_key(name)
        if key in reasons:
            raise ConfigError(f"data.features must not include {name}: it is {reasons[key]}.")
        if key in seen:
            raise ConfigError(f"data.features lists {name} twice.")
        seen.add(key)


def is_pattern(name: str) -> bool:
    return "*" in name or "?" in name


def matches(name: str, title: str) -> bool:
    """Whether a column's title is `name` or, in any case, fits it as a pattern with * and ?."""
    if column_key(name) == column_key(title):
        return True
    if not is_pattern(name):
        return False
    pattern = re.sub(r"(\\\*)+", ".*", re.escape(cells.fold(name))).replace(r"\?", ".")
    return bool(re.fullmatch(pattern, cells.fold(title)))


def expand(names: Sequence[str], table: Table, excluded: Collection[str]) -> tuple[str, ...]:
    """`names`, with each pattern replaced by its columns, which are never IDs or `excluded`."""
    keys = set(map(column_key, excluded))
    chosen: dict[str, str] = {}
    for name in names:
        found = [name]
        if is_pattern(name) and name not in table:
            found = [title for title in table.header if title and matches(name, title)]
            found = [title for title in found if column_key(title) not in keys and not is_id(title)]
        if not found:
            titles = ", ".join(title[:40] for title in table.header[:60] if title)
            raise DataError(
                f"data.features has the pattern {name}, which fits no column that can be a "
                f"feature. The columns of {table.path} are: {titles}"
            )
        for title in found:
            chosen.setdefault(column_key(title), title)
    return tuple(chosen.values())


def words(title: str) -> str:
    """A column's name as lower-case words: `PatientID` and `patient_id` are `patient id`."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", title))).casefold()


def is_id(title: str) -> bool:
    """Whether a column's name says that it numbers people, scans or rows."""
    return bool(_ID.fullmatch(words(title)))


def _is_text(column: pd.Series) -> bool:
    texts = set(column) - {""}
    return bool(texts) and not any(map(cells.readings, texts))
