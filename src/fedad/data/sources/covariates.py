"""The columns that describe people in a report, such as age and sex: never IDs, dates or text."""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd

from fedad.data import cells
from fedad.data.feature_columns import MAX_CATEGORIES, is_id, measurements, words
from fedad.data.sources.labels import unify
from fedad.data.tables import Table, column_key

MAX_COVARIATES = 60
_LONGEST = 50  # characters in a category's name
_READABLE = 0.9  # the share of a numeric column that must be numbers; the rest counts as missing

_FAMILIAR = re.compile(r"\b(pt)?(age\b|sex\b|gender|rac[ce]|ethn|ethcat|educ|apoe|diagnosis$)")
_PRIVATE = re.compile(
    r"\b((first|last|sur|full|patient|subject) ?)?name$|date\b|"
    r"\b(dob|birth\w*|born|initials|address|zip|post ?code|phone|e ?mail|ssn|nhs|"
    r"remarks?|notes?|comments?|path|file\w*|url|stamp|acq time)\b"
)
_FILE = re.compile(r"\\|/.*/|@|\.(nii|gz|png|jpe?g|tiff?|dcm|hdr|img|mgz|csv)$", re.IGNORECASE)


def read_covariates(
    table: Table,
    subjects: pd.Series,
    features: pd.DataFrame,
    excluded: Collection[str],
    missing: Collection[object],
) -> pd.DataFrame:
    """Floats for numbers and strings for categories, from the columns that are not `excluded`.

    Of a wide table, demographics come first, and then the columns that are not `features`.
    """
    keys = set(map(column_key, excluded))
    typed = {column_key(name): features[name].dtype for name in features}
    titles = [title for title in table.titles() if column_key(title) not in keys]
    titles = [title for title in titles if not is_id(title) and not _PRIVATE.search(words(title))]
    titles.sort(key=lambda title: (not _FAMILIAR.search(words(title)), column_key(title) in typed))
    found: dict[str, pd.Series] = {}
    for title in titles:
        if len(found) == MAX_COVARIATES:
            break
        if not any(table.raw(title)):
            continue
        dtype = typed.get(column_key(title))
        is_coded = dtype is not None and not pd.api.types.is_numeric_dtype(dtype)
        is_familiar = dtype is not None or bool(_FAMILIAR.search(words(title)))
        numbers = None if is_coded else _numbers(table, title, missing)
        if numbers is None:
            if _is_category(column := table.values(title, missing), subjects, is_familiar):
                found[title] = unify(column.map(cells.code)).mask(column == "").astype(object)
        elif is_familiar or _is_amount(numbers, subjects):
            found[title] = numbers
    ordered = {title: found[title] for title in table.header if title in found}
    return pd.DataFrame(ordered, index=subjects.index)


def _numbers(table: Table, title: str, missing: Collection[object]) -> pd.Series | None:
    if (plain := table.plain_numbers(title, missing)) is not None:
        numbers = pd.Series(plain, index=table.rows)
    else:
        column = table.values(title, missing)
        if not any(map(cells.readings, set(column))):
            return None
        numbers, problems = measurements(table, column.str.removesuffix("+"))
        if numbers.count() < _READABLE * (numbers.count() + len(problems)):
            return None
    return numbers if numbers.count() else None


def _is_amount(numbers: pd.Series, subjects: pd.Series) -> bool:
    """Whole numbers may be dates such as 20190320, or tell everybody apart as an ID does."""
    known = numbers.dropna()
    if (known != np.floor(known)).any():
        return True
    people = subjects[known.index].nunique()
    is_unique = known.nunique() >= people > MAX_CATEGORIES
    return not is_unique and not known.between(19_000_101, 21_001_231).all()


def _is_category(column: pd.Series, subjects: pd.Series, is_familiar: bool) -> bool:
    """A few short names. Unless the column is a familiar one, people must share them."""
    known = column[column != ""]
    texts = set(known)
    names = len(set(map(cells.key, texts)))
    most = MAX_CATEGORIES if is_familiar else subjects[known.index].nunique() // 2
    if not 0 < names <= min(MAX_CATEGORIES, most):
        return False
    formats = (*cells.DAY_FIRST, *cells.MONTH_FIRST)
    return not any(
        len(text) > _LONGEST or _FILE.search(text) or (text[5:] and cells.parse_date(text, formats))
        for text in texts
    )
