"""One finished run, read and checked once, so that later steps meet no damaged file."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pandas as pd

from fedad.errors import DataError
from fedad.results.metrics import Scores, from_confusion
from fedad.results.run import Run, arrays

Settings = dict[str, Hashable]

# These say where a run happened or which repeat it is. The data's own hash stands for its source.
_NOT_SETTINGS = {"seed", "fold", "device", "output_dir", "cache_dir", "data.root", "data.table"}
_DESCRIBED = {"backbone", "agg", "partition", "setting", "optimizer", "image_size"}
_CURVES = ["round", "train_loss", "val_loss", "val_balanced_accuracy"]


class DataFacts(msgspec.Struct):
    id: str | None = None
    test_id: str | None = None
    features: str | None = None
    people: int | None = None
    scans: int | None = None


class _Loop(msgspec.Struct):
    validation: Scores


class Facts(msgspec.Struct):
    """What a report reads from result.json."""

    classes: tuple[str, ...]
    majority: str
    scans: int
    test: Scores
    baseline: Scores
    confusion: list[list[int]]
    data: DataFacts = msgspec.field(default_factory=DataFacts)
    clients: dict[str, Any] = {}
    validation: Scores | None = None
    loops: dict[str, _Loop] | None = None
    best_round: int | None = None
    rounds: int | None = None
    seconds: dict[str, float] = {}
    notes: tuple[str, ...] = ()
    versions: dict[str, Any] = {}
    deployed: bool = False

    def __post_init__(self) -> None:
        if np.shape(self.confusion) != (len(self.classes),) * 2:
            raise ValueError("confusion does not match classes")
        if lacking := from_confusion(self.confusion).keys() - (self.test.keys() & self.baseline):
            raise ValueError(f"there is no {min(lacking)}")


class Scored(NamedTuple):
    """Test predictions, a row per scan."""

    labels: np.ndarray
    probabilities: np.ndarray
    subjects: np.ndarray
    sites: np.ndarray

    def take(self, rows: np.ndarray) -> "Scored":
        return Scored(*(column[rows] for column in self))

    @staticmethod
    def join(parts: Sequence["Scored"]) -> "Scored":
        return Scored(*map(np.concatenate, zip(*parts, strict=True)))


@dataclass(frozen=True, eq=False)
class Trial:
    run: Run
    facts: Facts
    settings: Settings
    seed: int
    fold: int | None
    scored: Scored | None  # None for a deployed run, whose rows stay at the sites
    curves: list[pd.DataFrame]  # one, or in an isolated run one per client
    shares: pd.DataFrame | None  # training scans, by client and class
    cross_site: pd.DataFrame | None

    @classmethod
    def read(cls, run: Run) -> "Trial":
        try:
            facts = msgspec.convert(run.result, Facts)
            if lacking := _DESCRIBED - run.config.keys():
                raise KeyError(min(lacking))
            return cls(
                run,
                facts,
                settings(run),
                int(run.config["seed"]),
                run.config["fold"],
                None if facts.deployed else _scored(run, facts),
                _curves(run),
                _shares(run, facts),
                _cross_site(run),
            )
        except KeyError as error:
            raise DataError(f"a stored file lacks {error}") from None
        except (TypeError, ValueError, msgspec.ValidationError) as error:
            raise DataError(f"a stored file has a wrong value: {error}") from None

    def validation(self, name: str) -> float:
        """At the best round; for an isolated run, the mean of the clients that define it."""
        loops = [loop.validation for loop in (self.facts.loops or {}).values()]
        values = [scores.get(name) for scores in loops or [self.facts.validation or {}]]
        defined = [value for value in values if value is not None]
        return float(np.mean(defined)) if defined else np.nan


def settings(run: Run) -> Settings:
    """All that two runs on the same data must share to be repeats of each other."""
    flat = {key: value for key, value in _flatten(run.config).items() if key not in _NOT_SETTINGS}
    # A file of weights counts by its content, wherever it lay.
    if str(weights := run.result.get("weights")).startswith("sha256:"):
        flat["backbone.weights"] = str(weights)[:15]
    if flat.get("partition.name") == "site":
        flat.pop("clients", None)  # the sites are the clients, whatever this says
    flat["evaluation"] = "hold-out" if run.config.get("fold") is None else "cross-validation"
    flat["deployed"] = bool(run.result.get("deployed"))
    if features := about_data(run).features:
        flat["table values"] = features[:8]
    return flat


def about_data(run: Run) -> DataFacts:
    try:
        return msgspec.convert(run.result.get("data", {}), DataFacts)
    except msgspec.ValidationError as error:
        raise DataError(f"result.json has a wrong value under data: {error}") from None


def _flatten(section: Mapping[str, Any], prefix: str = "") -> Settings:
    flat: Settings = {}
    for key, value in section.items():
        if isinstance(value, Mapping):
            flat |= _flatten(value, f"{prefix}{key}.")
        else:
            listed = isinstance(value, list)
            flat[f"{prefix}{key}"] = f"[{','.join(map(str, value))}]" if listed else value
    return flat


def _scored(run: Run, facts: Facts) -> Scored:
    predictions = run.predictions
    if predictions is None:
        raise DataError("predictions.csv is missing")
    labels, probabilities = arrays(predictions, facts.classes)
    if len(labels) != facts.scans or not np.isfinite(probabilities).all():
        raise DataError(f"predictions.csv does not hold the {facts.scans} scans that were tested")
    text = (predictions[column].to_numpy(dtype=str) for column in ("subject", "site"))
    return Scored(labels, probabilities, *text)


def _curves(run: Run) -> list[pd.DataFrame]:
    if run.history is None:
        return []
    numbers = run.history.reindex(columns=_CURVES).astype(float)
    if numbers["round"].isna().any():
        raise DataError("history.csv has rows without a round")
    if "client" not in run.history:
        return [numbers]
    return [curve for _, curve in numbers.groupby(run.history["client"])]


def _shares(run: Run, facts: Facts) -> pd.DataFrame | None:
    if run.cohort is None:
        return None
    counts = run.cohort[run.cohort["role"] == "train"].value_counts(["client", "label"])
    return counts.unstack(fill_value=0).reindex(columns=list(facts.classes), fill_value=0)


def _cross_site(run: Run) -> pd.DataFrame | None:
    if run.cross_site is None:
        return None
    pairs = run.cross_site.set_index(["trained_on", "tested_on"])
    return pairs[["accuracy", "balanced_accuracy"]].astype(float)
