"""Finding features that alone all but give the label, as a dementia rating gives the diagnosis.

Each person's class is guessed from the other people with the same value, or with the nearest
ones. That finds categories, ranges and missing values alike, and a value that only tells people
apart, such as an ID, gains nothing.
"""

import numpy as np
import pandas as pd

from fedad.data.people import People, random_numbers
from fedad.notes import Note
from fedad.seeds import generator

_GIVES_LABEL = 0.93  # the balanced accuracy of one class against the rest
_NEIGHBOURS = 2  # on each side of a number that hardly anybody else has
_FEWEST, _MOST = 5, 500  # people of a class
_BEYOND_CHANCE = 40  # with this many people on both sides, luck never reaches the threshold
_SHUFFLES_PER_TEST, _MOST_SHUFFLES, _BATCH = 100, 50_000, 250
_QUARTERS = {  # the strata of a regression
    f"quartile {number}": f"who is in the {name} quarter of the target's values"
    for number, name in enumerate(["lowest", "second", "third", "highest"], start=1)
}


def find(features: pd.DataFrame, labels: pd.Series, people: People) -> list[Note]:
    """An important note for each feature that tells some class from the rest almost perfectly."""
    if features.columns.empty:
        return []
    # One row per person, since somebody's repeat visits would vouch for each other.
    rows = np.unique(people.of_row, return_index=True)[1]
    rows = rows[np.argsort(random_numbers(people.key, "label leaks"))]
    sample = pd.Series(labels.to_numpy()[rows], index=rows)
    sample = sample.groupby(sample).head(_MOST)
    codes, classes = pd.factorize(sample, sort=True)
    targets = codes == np.arange(len(classes))[:, None]
    targets = targets[:1] if len(classes) == 2 else targets
    shuffles = min(_SHUFFLES_PER_TEST * features.shape[1] * len(targets), _MOST_SHUFFLES)

    notes = []
    for name, column in features.iloc[sample.index].items():
        numeric = pd.api.types.is_numeric_dtype(column)
        values = column if numeric else pd.Series(pd.factorize(column)[0]).replace(-1, np.nan)
        numbers = values.to_numpy(dtype=float, na_value=np.nan)
        known = ~np.isnan(numbers)
        scores = _scores(numbers, targets, numeric, shuffles)
        if known.any() and not known.all():
            scores = np.maximum(
                scores, _scores(numbers[known], targets[:, known], numeric, shuffles)
            )
        if scores.any():
            found = classes[scores.argmax()]
            what = "the label" if len(classes) == 2 else f"the label {found}"
            what = _QUARTERS.get(found, what)
            text = (
                f"The feature '{name}' alone all but gives {what} (balanced accuracy "
                f"{scores.max():.2f}). If the label was derived from it, or it was recorded after "
                "the diagnosis, the scores are too high: remove it from data.features."
            )
            notes.append(Note(text, important=True))
    return notes


def _scores(values: np.ndarray, targets: np.ndarray, numeric: bool, shuffles: int) -> np.ndarray:
    """Each target's balanced accuracy, or 0 if it is low or shuffled labels reach it too."""
    order = np.argsort(values)  # missing values come last, and count as equal
    values, targets = values[order], targets[:, order]
    start, stop = np.searchsorted(values, values), np.searchsorted(values, values, "right")
    if numeric:
        rare = (stop - start <= _NEIGHBOURS) & ~np.isnan(values)
        start = np.where(rare, np.maximum(start - _NEIGHBOURS, 0), start)
        stop = np.where(rare, np.minimum(stop + _NEIGHBOURS, (~np.isnan(values)).sum()), stop)

    fewer = np.minimum(targets.sum(axis=1), (~targets).sum(axis=1))
    scores, rng = np.zeros(len(targets)), None
    scores[fewer >= _FEWEST] = _leave_one_out(targets[fewer >= _FEWEST], start, stop)
    scores[scores < _GIVES_LABEL] = 0
    for target in np.flatnonzero((scores > 0) & (fewer < _BEYOND_CHANCE)):
        rng = rng or generator("label leaks")
        for _ in range(0, shuffles, _BATCH):
            shuffled = rng.permuted(np.tile(targets[target], (_BATCH, 1)), axis=1)
            if (_leave_one_out(shuffled, start, stop) >= scores[target]).any():
                scores[target] = 0
                break
    return scores


def _leave_one_out(targets: np.ndarray, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
    """Guess yes where the others from `start` to `stop` say it more often than everybody does."""
    running = np.concatenate([np.zeros((len(targets), 1), int), targets.cumsum(axis=1)], axis=1)
    yes, count = running[:, -1:], targets.shape[1]
    others = running[:, stop] - running[:, start] - targets
    guess = (np.sign(others * count - yes * (stop - start - 1)) + 1) / 2  # a tie is half a yes
    recalls = np.where(targets, guess / yes, (1 - guess) / (count - yes))
    return recalls.sum(axis=1) / 2
