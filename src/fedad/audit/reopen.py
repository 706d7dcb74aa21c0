"""Getting a finished run's settings and data back, or saying why that cannot be done."""

from collections.abc import Collection, Mapping, Sequence

import msgspec

from fedad import plugins
from fedad.config import Config, load, typed_keys
from fedad.data import dataset as datasets
from fedad.data.dataset import Dataset
from fedad.errors import ConfigError, DataError
from fedad.results.run import Run

_LOCAL = ("data.root", "data.table", "cache_dir", "device")


def settings(run: Run, overrides: Sequence[str], keywords: Mapping[str, object]) -> Config:
    """A run's own settings, except for those that say where things are on this machine."""
    if run.result.get("deployed"):
        raise DataError(f"{run.path} was deployed, so its images are at the sites")
    moved = sorted(typed_keys(overrides, keywords))
    if fixed := [key for key in moved if key not in _LOCAL]:
        raise ConfigError(
            f"{', '.join(fixed)}: the run has its own settings. Only {', '.join(_LOCAL)} can change"
        )
    here = load(["data=table", *overrides], keywords)
    places = {key: getattr(here.data, key) for key in ("root", "table") if f"data.{key}" in moved}
    data = run.config.get("data", {}) | places
    return run.settings(device=here.device, cache_dir=here.cache_dir, data=data)


def dataset(run: Run, config: Config, allow: Collection[object] = ()) -> Dataset:
    """The run's data, with the roles that its people had. Changed data is refused."""
    plugins.require_allowed({"data": msgspec.to_builtins(config.data)}, allow)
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
