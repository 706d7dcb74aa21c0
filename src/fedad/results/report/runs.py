"""One finished run, read and checked once, so that later steps meet no damaged file."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from fedad.errors import DataError
from fedad.results.estimates import Predictions
from fedad.results.metrics import Scores
from fedad.results.run import Run
from fedad.results.scorers import Scorer, scorer_for
from fedad.results.scoring import PLACES, client_matters, place_baselines
from fedad.seeds import digest

Settings = dict[str, Hashable]

HOLD_OUT, FOLDS, UNSEEN_SITE = "hold-out", "cross-validation", "unseen sites"
OWN_CODE = "own code"
TRAFFIC = ["bytes_sent", "bytes_model", "bytes_cut_up", "bytes_cut_down"]
# These say where a run happened or which repeat it is. The data's own hash stands for its source.
_NOT_SETTINGS = {"seed", "fold", "test_site", "device", "output_dir", "cache_dir"}
_NOT_SETTINGS |= {"data.root", "data.table", "roles_from", "search"}
# These hold a hash or, in a filter, perhaps a person's ID, and are never shown as they are.
HASHED = ("inputs", "table values", "backbone.weights", "code", OWN_CODE, "data.where")


class UnreadableError(DataError):
    """A run's file is damaged. The message quotes nothing from it, since that could be an ID."""


class _Data(msgspec.Struct):
    id: str | None = None
    features: str | None = None
    people: int | None = None
    scans: int | None = None


class _Loop(msgspec.Struct):
    validation: Scores


class Facts(msgspec.Struct):
    """What a report reads from result.json."""

    scans: int | None
    test: Scores
    baseline: Scores
    people: int | None = None
    intervals: dict[str, list[float] | None] = {}
    classes: tuple[str, ...] = ()
    confusion: list[list[int]] = []
    data: _Data = msgspec.field(default_factory=_Data)
    clients: dict[str, Any] = {}
    validation: Scores | None = None
    loops: dict[str, _Loop] | None = None
    site_baseline: Scores | None = None
    client_baseline: Scores | None = None
    best_round: int | None = None
    rounds: int | None = None
    seconds: dict[str, float] = {}
    versions: dict[str, Any] = {}
    deployed: bool = False


@dataclass(frozen=True, eq=False)
class ScoredRun:
    """A finished run, as a report uses it."""

    run: Run
    facts: Facts
    scorer: Scorer
    settings: Settings
    seed: int
    fold: int | None
    test_site: str | None
    predictions: Predictions | None  # None for a deployed run, whose rows stay at the sites
    test_people: np.ndarray  # sorted IDs, still of the whole test set when `predictions` is a part
    test_id: str | None
    baselines: dict[str, Scores]  # by "constant", "site" and "client"
    histories: list[pd.DataFrame]  # one, or in an isolated run one per client
    cross_site: pd.DataFrame | None

    @classmethod
    def read(cls, run: Run) -> "ScoredRun":
        """Raises `UnreadableError` if a file is damaged."""
        own = settings(run)
        with reading("result.json"):
            facts, scorer = msgspec.convert(run.result, Facts), scorer_for(run.result)
            if set(scorer.main) - (facts.test.keys() & facts.baseline):
                raise ValueError
            if facts.confusion and np.shape(facts.confusion) != (len(facts.classes),) * 2:
                raise ValueError
        by_client = client_matters(run.path, run.config, run.result)
        predictions, people, test_id = None, np.zeros(0, dtype=str), None
        baselines = {"site": facts.site_baseline, "client": facts.client_baseline}
        if not facts.deployed:
            with reading("predictions.csv"):
                table = _required(run.predictions)
                predictions = Predictions.of(scorer, table, by_client)
                if len(table) != facts.scans or not np.isfinite(predictions.output).all():
                    raise ValueError
                people, test_id = np.unique(predictions.subjects), people_id(table)
            with reading("cohort.csv"):
                cohort = _required(run.cohort)[["subject", "label", "role", *PLACES]]
                if "within" not in run.result:  # a run of format 1
                    training = cohort[cohort["role"] == "train"]
                    baselines = {**place_baselines(scorer, table, training)}
        skewed = by_client or own["partition.name"] != "iid"
        if not skewed or baselines.get("client") == baselines.get("site"):
            baselines.pop("client", None)
        with reading("history.csv"):
            histories = _histories(run.history, scorer)
        with reading("cross_site.csv"):
            cross_site = _cross_site(run.cross_site, scorer)
        return cls(
            run,
            facts,
            scorer,
            own,
            run.config["seed"],
            run.config["fold"],
            run.config.get("test_site"),
            predictions,
            people,
            test_id,
            {"constant": facts.baseline} | {name: b for name, b in baselines.items() if b},
            histories,
            cross_site,
        )

    @property
    def repeat(self) -> Hashable:
        """Runs of the same repeat test different people, so their predictions are pooled."""
        return self.seed if self.test_site is None else (self.seed, self.fold)


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn any fault in one of a run's files into an `UnreadableError`."""
    try:
        yield
    except UnreadableError:
        raise
    except (DataError, LookupError, TypeError, ValueError, AttributeError):
        raise UnreadableError(f"{name} is missing, damaged or of an unknown format") from None


def settings(run: Run) -> Settings:
    """All that two runs on the same people must share to be repeats of each other.

    Files and code count by a hash of their content, which `Study` replaces with a name.
    """
    with reading("config.yaml"):
        config = run.settings()
    flat = _flatten(msgspec.to_builtins(config))
    flat = {key: value for key, value in flat.items() if key not in _NOT_SETTINGS}
    if flat.get("data.where") == "[]":
        del flat["data.where"]
    if config.partition.name == "site":
        del flat["clients"]  # the sites are the clients, whatever this says
    if config.fold is None:
        del flat["folds"]
    evaluation = HOLD_OUT if config.fold is None else FOLDS
    flat["evaluation"] = evaluation if config.test_site is None else UNSEEN_SITE
    with reading("result.json"):
        result = run.result
        data = msgspec.convert(result.get("data", {}), _Data)
        if str(result.get("weights")).startswith("sha256:"):
            flat["backbone.weights"] = result["weights"]
        flat["deployed"] = bool(result.get("deployed"))
        flat["lost sites"] = ", ".join(sorted(result.get("absent") or ())) or "none"
        # A custom method differs from FedAvg by its name. Its code is a factor once it is edited.
        flat["code"] = result.get("fedad_code", run.code)
        if "fedad_code" in result:
            flat |= {k: name for k, name in result["typed"].items() if k.endswith("._target_")}
            flat[OWN_CODE] = run.code
        for group in ("agg", "backbone"):
            if name := flat.pop(f"{group}._target_", None):
                flat[f"{group}.name"] = name
    flat["inputs"] = data.id
    return flat | ({"table values": data.features} if data.features else {})


def people_id(rows: pd.DataFrame) -> str:
    """The same for the same people with the same labels, whatever their images or values."""
    columns = rows.columns.intersection(["subject", "label", "time"]).sort_values()
    return digest(sorted(set(zip(*(rows[name].tolist() for name in columns), strict=True))))


def _flatten(section: Mapping[str, Any], prefix: str = "") -> Settings:
    flat: Settings = {}
    for key, value in section.items():
        if isinstance(value, Mapping):
            flat |= _flatten(value, f"{prefix}{key}.")
        else:
            listed = isinstance(value, list | tuple)
            flat[f"{prefix}{key}"] = f"[{','.join(map(str, value))}]" if listed else value
    return flat


def _required(table: pd.DataFrame | None) -> pd.DataFrame:
    if table is None:
        raise LookupError
    return table


def _histories(history: pd.DataFrame | None, scorer: Scorer) -> list[pd.DataFrame]:
    if history is None:
        return []
    columns = ["round", "train_loss", "val_loss", f"val_{scorer.headline}", *TRAFFIC]
    numbers = history.reindex(columns=columns).astype(float)
    if numbers["round"].isna().any():
        raise ValueError
    if "client" not in history:
        return [numbers]
    return [own for _, own in numbers.groupby(history["client"])]


def _cross_site(table: pd.DataFrame | None, scorer: Scorer) -> pd.DataFrame | None:
    if table is None:
        return None
    return table.set_index(["trained_on", "tested_on"])[list(scorer.main[:2])].astype(float)
