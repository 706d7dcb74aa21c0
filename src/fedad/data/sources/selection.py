"""Choosing rows without editing the table: `data.where`, `data.relabel` and the user's split."""

import operator
import re
from collections.abc import Collection, Sequence

import pandas as pd

from fedad.data import cells
from fedad.data.feature_columns import measurements, words
from fedad.data.sources.listing import Listing
from fedad.data.tables import Table, column_key
from fedad.errors import ConfigError, DataError
from fedad.notes import Note, some

_CONDITION = re.compile(r"([^<>=!]+?)\s*(<=|>=|!=|==?|<|>)\s*(.*)", re.DOTALL)
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_ROLES = {
    "train": r"tr|trn|train(ing)?",
    "val": r"va|val|valid(ate|ation)?|dev|tun(e|ing)",
    "test": r"te|ts|tst|test(ing)?|h[oe]ld ?out",
}
_SPLIT_TITLE = re.compile(
    r"(data ?|cv ?|k ?)?(role|split|fold|set|subset|partition|client)( ?\d+| id)?|"
    r"(is |in )?(train|test)( test)?( set| split)?"
)


def condition(text: str) -> tuple[str, str, str]:
    """The column, the comparison and the value in an item of `data.where`."""
    if not (found := _CONDITION.fullmatch(text.strip())):
        raise ConfigError(
            f"data.where has '{text}', which is not a condition. Write, for example, "
            "'data.where=[view=AP|PA,age>=60,site!=Oslo]'."
        )
    return found[1], found[2], found[3]


def keep_where(listing: Listing, conditions: Sequence[str], missing: tuple, partial: bool) -> None:
    """Leave out the rows that fail a condition."""
    everything = listing.rows
    for text in conditions:
        name, comparison, wanted = condition(text)
        if name not in listing.table and column_key(name) in everything:
            column = everything[column_key(name)]
        else:
            listing.table.require([name], f"data.where={text} asks for it.")
            column = listing.table.values(name, missing)
        if comparison in _COMPARISONS:
            passes = _compare(listing, column[listing.rows.index], comparison, wanted)
        else:
            values = _alternatives(f"data.where={text}", wanted, column, partial)
            passes = column[listing.rows.index].map(cells.key).isin(values) != (comparison == "!=")
        failed = column[passes.index[~passes]]
        listing.leave_out(failed.map(f"excluded by data.where on {name}: it is '".__add__) + "'")


def relabel(listing: Listing, changes: Sequence[str], partial: bool) -> None:
    """Apply the items of `data.relabel`, each like `0.5|1=impaired`, all at once."""
    labels = listing.rows["label"]
    new: dict[str, str] = {}
    for text in changes:
        old, _, label = (cells.tidy(part) for part in text.rpartition("="))
        if not (old and label):
            raise ConfigError(
                f"data.relabel has '{text}', which is not OLD=NEW. Write, for example, "
                "'data.relabel=[0=normal,0.5|1=impaired]'."
            )
        values = _alternatives(f"data.relabel={text}", old, labels, partial)
        if twice := values & new.keys():
            raise ConfigError(f"data.relabel lists {some(twice)} twice.")
        new |= dict.fromkeys(values, label)
        count = labels.map(cells.key).isin(values).sum()
        said = f"Rows relabelled from {old.replace('|', ' or ')} to {label}: {count:,}."
        listing.notes.append(Note(said, important=True))
    listing.rows = listing.rows.assign(label=labels.map(cells.key).map(new).fillna(labels))


def read_roles(listing: Listing, name: str) -> None:
    """Add the user's own split to the rows."""
    column = listing.column(name, "data.columns.role")
    roles = column.map({text: role_of(text) for text in set(column)})
    if len(roles) and not any(roles):
        raise DataError(
            f"data.columns.role={name} should hold train, val or test, but has "
            f"{some(filter(None, column)) or 'no value'}."
        )
    listing.rows = listing.rows.assign(role=roles)
    listing.problems += [
        (row, f"{name} is '{text}', not train, val or test")
        for row, text in column[roles == ""].items()
    ]


def role_of(text: str) -> str:
    """`train`, `val` or `test` for their usual spellings, such as `Training set`; else empty."""
    bare = re.sub(r" ?(set|data|images|split)$", "", words(text.casefold()))
    return next((role for role, names in _ROLES.items() if re.fullmatch(names, bare)), "")


def split_columns(table: Table) -> list[str]:
    """The columns that look like a split, by their name or by their values."""

    def holds_roles(column: Sequence[str]) -> bool:
        if not role_of(next(filter(cells.value, column), "")):
            return False
        return {"train"} < set(map(role_of, set(column))) - {""}

    return [
        title
        for title, column in zip(table.header, table.columns, strict=True)
        if _SPLIT_TITLE.fullmatch(words(title)) or holds_roles(column)
    ]


def _alternatives(setting: str, wanted: str, column: pd.Series, partial: bool) -> Collection[str]:
    """The values in `a|b`. One that no row has is a slip, unless other sites hold other rows."""
    known = set(map(cells.key, set(column)))
    values = {cells.key(cells.value(text)): text for text in wanted.split("|")}
    absent = [text for key, text in values.items() if key and key not in known]
    if absent and not partial:
        raise DataError(
            f"{setting}: no row has {some(absent)}.{cells.suggestion(absent[0], set(column))} "
            f"The values are {some(filter(None, column))}."
        )
    return values.keys()


def _compare(listing: Listing, column: pd.Series, comparison: str, limit: str) -> pd.Series:
    """Rows without a value fail. Unreadable ones stay, to be refused with the other bad rows."""
    if re.fullmatch(r"\d{4}-\d\d-\d\d", limit) and (day := cells.parse_date(limit, ["%Y %m %d"])):
        (values, problems), bound = listing.table.dates(column), pd.Timestamp(day)
    elif numbers := cells.readings(limit):
        values, problems = measurements(listing.table, column.str.removesuffix("+"))
        bound = next(iter(numbers.values()))
    else:
        raise ConfigError(
            f"data.where compares {column.name} with '{limit}', which is neither a number nor a "
            "date like 2020-01-31."
        )
    listing.problems += problems
    return _COMPARISONS[comparison](values, bound) | column.index.isin(dict(problems).keys())
