"""Table values as network input, fitted from summaries that each client could send."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd
from msgspec import Struct

from fedad.errors import DataError
from fedad.seeds import derive_seed, random_bits

MAX_CATEGORIES = 200
_FEWEST_TO_JUDGE = 8  # among fewer values, an extreme one may be chance
_FAR = 3.0  # widths of the central 90 % beyond which a value is a gross outlier
_LARGEST = 1e100  # squares and their sums stay finite


class Moments(Struct, frozen=True):
    """A client's numbers without its gross outliers.

    `squares` sums squared distances from the client's own mean, which a large offset cannot swamp.
    """

    count: int
    total: float
    squares: float


class ColumnSummary(Struct, frozen=True):
    """A column with no values has neither `moments` nor `categories`."""

    missing: int
    moments: Moments | None = None
    categories: dict[str, int] = {}


class Summary(Struct, frozen=True):
    columns: dict[str, ColumnSummary]
    format: Literal[1] = 1


def summarize(frame: pd.DataFrame) -> Summary:
    """Counts and sums of one client's training rows."""
    return Summary({name: _summarize(frame[name]) for name in frame.columns})


def _summarize(column: pd.Series) -> ColumnSummary:
    is_numeric = pd.api.types.is_numeric_dtype(column)
    values = _numbers(column) if is_numeric else column.to_numpy(object)
    present = values[~pd.isna(values)]
    missing = len(column) - len(present)
    if not len(present):
        return ColumnSummary(missing)
    if not is_numeric:
        return ColumnSummary(missing, categories=dict(sorted(Counter(map(str, present)).items())))
    values = _without_outliers(np.sort(present))
    total = math.fsum(values)
    squares = math.fsum((values - total / len(values)) ** 2)
    return ColumnSummary(missing, Moments(len(values), total, squares))


def _without_outliers(ordered: np.ndarray) -> np.ndarray:
    if len(ordered) < _FEWEST_TO_JUDGE:
        return ordered
    tail = math.ceil(len(ordered) / 20)
    low, high = ordered[tail], ordered[-1 - tail]
    if low == high:  # a rare flag, whose few other values are all that the column says
        return ordered
    reach = _FAR * (high - low)
    return ordered[(ordered >= low - reach) & (ordered <= high + reach)]


def _numbers(column: pd.Series) -> np.ndarray:
    values = given = column.to_numpy()
    if given.dtype != np.float64:
        values = pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)
    bad = ~pd.isna(given) & ~(np.abs(values) <= _LARGEST)
    if bad.any():
        raise DataError(
            f"The feature '{column.name}' must hold numbers within ±{_LARGEST:g}, "
            f"but has '{column[bad].iloc[0]}'"
        )
    return values


class Number(Struct, frozen=True, tag="number"):
    """One standardised input. `scale` is 0 for a constant, which then always reads as 0."""

    name: str
    flagged: bool
    mean: float
    scale: float

    @property
    def width(self) -> int:
        return 1

    def encode(self, column: pd.Series, clip: float | None) -> tuple[np.ndarray, np.ndarray]:
        values = _numbers(column)
        scores = np.nan_to_num((values - self.mean) / (self.scale or np.inf))
        limit = clip or float(np.finfo(np.float32).max)
        return scores.clip(-limit, limit)[:, None], np.isnan(values)


class Category(Struct, frozen=True, tag="category"):
    """An input per category. A missing or unseen one reads as the training shares, their mean."""

    name: str
    flagged: bool
    shares: dict[str, float]

    @property
    def width(self) -> int:
        return len(self.shares)

    def encode(self, column: pd.Series, clip: float | None) -> tuple[np.ndarray, np.ndarray]:
        levels = sorted(self.shares)
        codes = pd.Index(levels, dtype=object).get_indexer(column.astype("string").astype(object))
        table = np.vstack([np.eye(len(levels)), [self.shares[level] for level in levels]])
        return table[codes], codes < 0


class Hashed(Struct, frozen=True, tag="hashed"):
    """Categories whose names may not be known. Each reads as signs drawn from a hash of its name.

    A linear layer can give about as many categories as there are signs any value each.
    """

    name: str
    flagged: bool = False
    width: int = 32

    def encode(self, column: pd.Series, clip: float | None) -> tuple[np.ndarray, np.ndarray]:
        codes, levels = pd.factorize(column.astype("string"))
        seeds = np.array([derive_seed(self.name, level) for level in levels], np.uint64)
        signs = 2 * (random_bits(seeds[:, None], np.arange(self.width)) % 2) - 1
        return np.vstack([signs / math.sqrt(self.width), np.zeros(self.width)])[codes], codes < 0


class Empty(Struct, frozen=True, tag="empty"):
    """A column with no value in training: it always reads as 0, whatever it holds later."""

    name: str
    flagged: bool = False

    @property
    def width(self) -> int:
        return 1

    def encode(self, column: pd.Series, clip: float | None) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros((len(column), 1)), np.ones(len(column), bool)


class TableEncoder(Struct, frozen=True):
    """Turns a table into numbers, and never drives an input that training left still.

    So a feature has a missing flag only if training saw it both missing and present.
    `optional` says that some clients had no table. A row without any value then has no table,
    rather than one of imputed values.
    """

    features: tuple[Number | Category | Hashed | Empty, ...]
    clip: float | None
    format: Literal[1] = 1
    optional: bool = False

    @classmethod
    def fit(cls, summaries: Sequence[Summary], clip: float | None) -> "TableEncoder":
        names = summaries[0].columns.keys()
        for summary in summaries:
            if odd := names ^ summary.columns.keys():
                raise DataError(f"The clients differ in data.features: {', '.join(sorted(odd))}")
        return cls(
            tuple(_fit(name, [summary.columns[name] for summary in summaries]) for name in names),
            clip,
        )

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(feature.name for feature in self.features)

    @property
    def numeric(self) -> tuple[str, ...]:
        """The columns that must hold numbers. The others are read as text."""
        return tuple(feature.name for feature in self.features if isinstance(feature, Number))

    @property
    def width(self) -> int:
        return sum(feature.width + feature.flagged for feature in self.features)

    def present(self, frame: pd.DataFrame) -> np.ndarray:
        """Whether each row has a table."""
        if not self.optional:
            return np.ones(len(frame), bool)
        learned = [feature.name for feature in self.features if not isinstance(feature, Empty)]
        return frame[learned].notna().any(axis=1).to_numpy()

    def transform(self, frame: pd.DataFrame) -> np.ndarray:
        """float32, shaped (rows, width). A row without a table is all zeros."""
        if absent := [name for name in self.columns if name not in frame.columns]:
            raise DataError.listing("The table lacks columns that the model reads", absent)
        blocks = [np.zeros((len(frame), 0))]
        for feature in self.features:
            values, missing = feature.encode(frame[feature.name], self.clip)
            blocks += [values, missing[:, None]] if feature.flagged else [values]
        encoded = np.hstack(blocks, dtype=np.float32)
        encoded[~self.present(frame)] = 0
        return encoded


def _fit(name: str, parts: Sequence[ColumnSummary]) -> Number | Category | Empty:
    flagged = any(part.missing for part in parts)
    moments = [part.moments for part in parts if part.moments]
    counts: Counter[str] = Counter()
    for part in parts:
        counts.update(part.categories)
    if moments and counts:
        raise DataError(f"The feature '{name}' holds numbers at one client and text at another")
    if len(counts) > MAX_CATEGORIES:
        raise DataError(
            f"The feature '{name}' has {len(counts)} categories, and the limit is "
            f"{MAX_CATEGORIES}. If it is an ID, a date or free text, take it out of data.features"
        )
    if counts:
        known = counts.total()
        return Category(name, flagged, {level: counts[level] / known for level in sorted(counts)})
    if not moments:
        return Empty(name)
    count = sum(part.count for part in moments)
    mean = math.fsum(part.total for part in moments) / count
    squares = math.fsum(
        part.squares + part.count * (part.total / part.count - mean) ** 2 for part in moments
    )
    scale = math.sqrt(squares / count)
    # Rounding alone gives a constant such as 0.1 a spread of a few units in the last place.
    return Number(name, flagged, mean, scale if scale > 8 * math.ulp(mean) else 0.0)
