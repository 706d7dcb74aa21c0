"""Fitting the table's encoder from sums over the clients' training rows.

It takes two passes, since squares about zero would lose a small spread around a large mean.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from fedad.data.features import ColumnSummary, Moments, Summary, TableEncoder
from fedad.errors import DataError
from fedad.training.sums import Sums, from_numbers

# Each feature's categories, in order. A numeric feature has none.
Vocabulary = dict[str, tuple[str, ...]]


def vocabulary_of(summary: Summary) -> Vocabulary:
    return {name: tuple(column.categories) for name, column in summary.columns.items()}


def merge(vocabularies: Iterable[Vocabulary]) -> Vocabulary:
    first, *others = vocabularies
    levels = {name: set(own) for name, own in first.items()}
    for other in others:
        if odd := first.keys() ^ other.keys():
            raise DataError(f"The clients differ in data.features: {', '.join(sorted(odd))}")
        for name, own in other.items():
            levels[name].update(own)
    return {name: tuple(sorted(own)) for name, own in levels.items()}


def counts_and_totals(summaries: Sequence[Summary], vocabulary: Vocabulary) -> Sums:
    """The first pass. Every array follows the order of `vocabulary`."""
    count, total, _ = _moments(summaries, vocabulary)
    missing = [[summary.columns[name].missing for name in vocabulary] for summary in summaries]
    levels = [(name, level) for name, own in vocabulary.items() for level in own]
    categories = [[s.columns[n].categories.get(level, 0) for n, level in levels] for s in summaries]
    return from_numbers(
        {
            "count": count.sum(axis=0),
            "total": total.sum(axis=0),
            "missing": np.reshape(missing, count.shape).sum(axis=0),
            "categories": np.reshape(categories, (len(summaries), len(levels))).sum(axis=0),
        }
    )


def spread(summaries: Sequence[Summary], vocabulary: Vocabulary, means: Sequence[float]) -> Sums:
    """The second pass: the summed distances from `means`, and their squares."""
    count, total, squares = _moments(summaries, vocabulary)
    offset = total / count.clip(1) - np.asarray(means)
    return from_numbers(
        {
            "distance": (count * offset).sum(axis=0),
            "squares": (squares + count * offset**2).sum(axis=0),
        }
    )


def fit_encoder(
    vocabulary: Vocabulary,
    first_pass: Sums,
    second_pass: Callable[[list[float]], Sums],
    clip: float | None,
) -> TableEncoder:
    """The encoder of all the clients' rows. `second_pass` asks them for their `spread`."""
    sums = {name: tensor.cpu().numpy() for name, tensor in first_pass.items()}
    count = sums["count"].round()
    means = sums["total"] / count.clip(1)
    sums |= {name: tensor.cpu().numpy() for name, tensor in second_pass(means.tolist()).items()}
    # What rounding left in the first pass would otherwise give a constant a spread.
    error = sums["distance"] / count.clip(1)
    totals, squares = (means + error) * count, (sums["squares"] - count * error**2).clip(0)

    columns, category_counts = {}, iter(sums["categories"].tolist())
    for i, (name, levels) in enumerate(vocabulary.items()):
        moments = Moments(int(count[i]), float(totals[i]), float(squares[i])) if count[i] else None
        categories = {level: round(next(category_counts)) for level in levels}
        columns[name] = ColumnSummary(round(sums["missing"][i]), moments, categories)
    return TableEncoder.fit([Summary(columns)], clip)


def _moments(summaries: Sequence[Summary], vocabulary: Vocabulary) -> np.ndarray:
    """Counts, totals and squares, each shaped (clients, features)."""
    none = Moments(0, 0.0, 0.0)
    found = [s.columns[name].moments or none for s in summaries for name in vocabulary]
    values = np.array([(m.count, m.total, m.squares) for m in found], float)
    return values.reshape(len(summaries), len(vocabulary), 3).transpose(2, 0, 1)
