"""Getting a finished run's settings and data back, or saying why that cannot be done."""

import os
from collections.abc import Mapping, Sequence

import msgspec

from fedad.config import Config, load, typed_keys
from fedad.data import dataset as datasets
from fedad.data.dataset import Dataset
from fedad.errors import ConfigError, DataError
from fedad.results.run import Run

_LOCAL = ("data.root", "data.table", "cache_dir", "device")


def run(
    folder: str | os.PathLike[str], overrides: Sequence[str], keywords: Mapping[str, object]
) -> tuple[Run, Config]:
    """A run with its own settings, except for those that say where things are on this machine."""
    found = Run(folder)
    _require_result(found)
    return found, _settings(found, overrides, keywords)


def _require_result(run: Run) -> None:
    if run.status == "missing":
        raise DataError(f"{run.path} is not a run: it has no result.json")
    if run.status != "finished":
        raise DataError(f"{run.path} is not finished ({run.status}): repeat its command first")
    if run.result.get("audit"):
        raise DataError(f"{run.path} is a control run of an audit, and no result")
    if run.result.get("deployed"):
        raise DataError(f"{run.path} was deployed, so its images are at the sites")


def _settings(run: Run, typed: Sequence[str], keywords: Mapping[str, object]) -> Config:
    moved = sorted(typed_keys(typed, keywords))
    if fixed := [key for key in moved if key not in _LOCAL]:
        raise ConfigError(
            f"{', '.join(fixed)}: the run has its own settings. Only {', '.join(_LOCAL)} can change"
        )
    here = load(["data=table", *typed], keywords)
    places = {key: getattr(here.data, key) for key in ("root", "table") if f"data.{key}" in moved}
    data = run.config.get("data", {}) | places
    stored = run.config | {"device": here.device, "cache_dir": here.cache_dir, "data": data}
    try:
        return msgspec.convert(stored, Config)
    except msgspec.ValidationError as error:
        raise ConfigError(f"The settings of {run.path} are not valid: {error}") from None


def dataset(run: Run, config: Config) -> Dataset:
    """With other data, people held out of the audit might be people that the run trained on."""
    if run.cohort is None:
        raise DataError(f"{run.path} has no cohort.csv, so its people's roles are unknown")
    advice = "If the data has moved, say where with data.root=DIR or data.table=FILE."
    try:
        found = datasets.restore(config, run.cohort)
    except DataError as error:
        raise DataError(f"{error}\n{advice}") from None
    now = {"id": found.id, "test_id": found.test_id, "features": found.features_id}
    if any(now[name] != value for name, value in run.result["data"].items() if name in now):
        raise DataError(
            f"The data has changed since {run.path} was trained: its people, labels, sites, "
            "images or features differ. Restore it, or train again."
        )
    return found
