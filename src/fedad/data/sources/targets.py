"""The checks of what the model predicts: a class, a number, or the time to an event."""

from collections.abc import Iterable

import pandas as pd

from fedad.config.data import Data, Task
from fedad.data import cells
from fedad.data.feature_columns import measurements
from fedad.data.manifest import EVENTS
from fedad.data.sources import labels
from fedad.data.sources.listing import Listing
from fedad.errors import ConfigError, DataError
from fedad.notes import some

# Numeric labels are taken for classes up to the first count or, if they run 0, 1, 2, the second.
_MOST_GRADES, _MOST_CODES = 5, 10
_EVENT_WORDS = {
    **dict.fromkeys(("0", "no", "n", "false", "censored"), EVENTS[0]),
    **dict.fromkeys(("1", "yes", "y", "true", "event"), EVENTS[1]),
}


def check_settings(data: Data, task: Task) -> None:
    """Refuse the settings that belong to another task."""
    if data.classes is not None and task != "classification":
        raise ConfigError(f"task={task} has no classes: choose rows with data.where instead.")
    if data.columns.time and task != "survival":
        raise ConfigError("data.columns.time is the follow-up of task=survival: add that setting.")
    chosen = _chosen(data)
    if data.classes is not None and len(set(map(cells.fold, chosen))) < max(2, len(chosen)):
        raise ConfigError("data.classes needs two labels or more, each listed once.")


def read_targets(listing: Listing, data: Data, task: Task, partial: bool) -> tuple[str, ...]:
    """Give each row's target one spelling, note the bad rows, and return the classes."""
    # Naming the classes to keep leaves out every other row. So does a source that finds its scans.
    drop = data.unlabelled == "drop" or data.classes is not None or not listing.numbered
    for column in ("label", "time") if task == "survival" else ("label",):
        empty = listing.rows.index[listing.rows[column] == ""]
        if drop:
            listing.leave_out(pd.Series(f"no {column}", index=empty))
        else:
            problem = f"has no {column} (data.unlabelled=drop leaves such rows out)"
            listing.problems += [(row, problem) for row in empty]
    if task == "classification":
        return _read_classes(listing, data, partial)
    if task == "regression":
        values = _numbers(listing, "label", data.columns.label)
        listing.rows = listing.rows.assign(label=values.map(cells.as_text).map(cells.code))
        return ()
    _read_events(listing, data)
    return EVENTS


def require_variation(rows: pd.DataFrame, task: Task) -> None:
    """Refuse a whole cohort from which nothing can be learned."""
    first = rows["label"].iloc[0]
    if task == "survival":
        if not (rows["label"] == EVENTS[1]).any():
            raise DataError("No row has an event: all are censored, so there is nothing to learn.")
        if rows["time"].nunique() == 1:
            raise DataError(f"Every row has the time {rows['time'].iloc[0]:g}: it is constant.")
    elif rows["label"].nunique() == 1:
        if task == "regression":
            raise DataError(f"The target is constant: every row has the label {first}.")
        raise DataError(f"Every row has the label '{first}': there is nothing to tell apart.")


def _chosen(data: Data) -> tuple[str, ...]:
    return tuple(labels.spell(pd.Series(map(cells.tidy, data.class_names), dtype=str), ()))


def _read_classes(listing: Listing, data: Data, partial: bool) -> tuple[str, ...]:
    chosen = _chosen(data)
    rows = listing.rows = listing.rows.assign(label=labels.spell(listing.rows["label"], chosen))
    people = rows[rows["label"] != ""].groupby("label")["subject"].nunique().to_dict()
    if not chosen and not data.many_classes and _are_amounts(people):
        raise DataError(
            f"The label {data.columns.label} holds {len(people):,} different numbers. To predict "
            "the number, add task=regression. To make each one a class, add task=classification, "
            "or list them in data.classes."
        )
    slips = {} if listing.synthetic else labels.slips(people, chosen)
    listing.problems += list(rows["label"].map(slips).dropna().items())
    if not chosen:
        return labels.order(people)
    others = rows["label"][~rows["label"].isin([*chosen, *slips])]
    listing.leave_out(others.map("the label '{}' is not in data.classes".format))
    absent = [name for name in chosen if name not in people]
    if absent and people and (listing.rows.empty or not partial) and not listing.problems:
        raise DataError(
            f"data.classes lists {some(absent)}, which no row has. "
            f"The labels are {', '.join(labels.order(people))}."
        )
    return chosen


def _are_amounts(names: Iterable[str]) -> bool:
    numbers = {name for name in names if cells.readings(name)}
    are_codes = numbers <= set(map(str, range(len(numbers) + 1)))
    return len(numbers) > (_MOST_CODES if are_codes else _MOST_GRADES)


def _numbers(listing: Listing, column: str, name: str) -> pd.Series:
    texts = listing.rows[column].rename(name)
    if column == "label":
        values, problems = measurements(listing.table, texts, listing.notes)
    else:  # a time such as >5 is censored, and the event column must say so
        values, problems = listing.table.numbers(texts)
    if problems and not any(map(cells.readings, set(texts))):
        raise DataError(
            f"The {column} must be a number for this task, but {name} holds "
            f"{some(filter(None, texts))}. Name another column with data.columns.{column}=NAME."
        )
    listing.problems += problems
    return values


def _read_events(listing: Listing, data: Data) -> None:
    texts, name = listing.rows["label"], data.columns.time or "time"
    events = texts.map(cells.key).map(_EVENT_WORDS)
    wrong = texts[events.isna() & (texts != "")]
    advice = "1 or yes for an event, 0 or no for censoring; data.relabel maps other codes"
    if len(wrong) and events.isna().all():
        raise DataError(f"The event {data.columns.label} holds {some(wrong)}. It must be {advice}.")
    times = _numbers(listing, "time", name)
    listing.problems += [
        *((row, f"the event is '{text}', but must be {advice}") for row, text in wrong.items()),
        *(
            (row, f"{name} is {t:g}: a time cannot be negative")
            for row, t in times[times < 0].items()
        ),
    ]
    listing.rows = listing.rows.assign(label=events.fillna(""), time=times)
