"""From `key=value` overrides to one checked `Config`, or to one for each job of a sweep."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hydra.core.override_parser.types import Glob
from omegaconf import DictConfig

from fedad.config import keys
from fedad.config.arguments import MAX_JOBS, Arguments, Interval
from fedad.config.compose import Composer
from fedad.config.schema import Config
from fedad.config.validate import parse
from fedad.errors import ConfigError

Axes = dict[str, list[Any]]
# An optimiser runs every trial with all values of these, since a lucky split is no better method.
_REPEATS = ("seed", "fold", "test_site")


@dataclass(frozen=True)
class Point:
    """One combination of a sweep's values. Its name lists those that vary."""

    name: str
    config: Config


@dataclass(frozen=True)
class Sweep:
    """`values` are the first point's, from which `composer` gives a launcher its settings.

    For an optimiser, `space` holds the axes that it searches, and `points` only their first values.
    """

    points: tuple[Point, ...]
    composer: Composer
    axes: Axes
    space: Axes = field(default_factory=dict)

    @property
    def values(self) -> dict[str, Any]:
        return _first(self.axes)

    @property
    def launcher(self) -> str:
        return _plugin(self.composer.files(self.values), "launcher")

    def launcher_config(self, *overrides: str) -> DictConfig:
        """Hydra's own settings, with fedad's defaults for the launcher from `conf/launch`."""
        known = self.launcher in self.composer.options("launch")
        values = {"launch": self.launcher if known else "base", **self.values}
        return self.composer.files(values, *overrides)


def load(overrides: Sequence[str] = (), settings: Mapping[str, Any] | None = None) -> Config:
    """The settings of one run, from command-line words and from Python keywords."""
    arguments = Arguments.read(overrides, settings)
    composer = Composer(arguments.config_dir, arguments.hydra)
    axes = _expand(composer, arguments.axes)
    _refuse_intervals(axes)
    for key, values in axes.items():
        if len(values) > 1:
            raise ConfigError(
                f"{key} has {len(values)} values, and a run takes one. "
                "To run each, use `fedad train -m`."
            )
    files = composer.files(_first(axes))
    if preset := _preset_axes(composer, files, axes):
        raise ConfigError(
            f"experiment={files.hydra.runtime.choices.experiment} is a sweep of "
            f"{_size(preset)} runs over {', '.join(preset)}. Use `fedad train -m`, or give each "
            "of those keys one value."
        )
    for kind in ("launcher", "sweeper"):
        if _plugin(files, kind) != "basic":
            raise ConfigError(f"hydra/{kind} starts the jobs of a sweep: add -m, even for one job.")
    return parse(composer.settings(_first(axes)))


def load_sweep(overrides: Sequence[str], settings: Mapping[str, Any] | None = None) -> Sweep:
    """Every combination of the listed values and of the preset's, each checked."""
    arguments = Arguments.read([*overrides, "-m"], settings)
    composer = Composer(arguments.config_dir, arguments.hydra)
    typed = _expand(composer, arguments.axes)
    files = composer.files(_first(typed))
    axes = _preset_axes(composer, files, typed) | typed
    if _plugin(files, "sweeper") == "optuna":
        return _optimised(composer, axes)
    if _plugin(files, "sweeper") != "basic":
        raise ConfigError("hydra/sweeper must be basic or optuna.")
    _refuse_intervals(axes)
    if _size(axes) > MAX_JOBS:
        raise ConfigError(f"This sweep has more than {MAX_JOBS:,} jobs, which is the limit.")
    for preset in axes.get("experiment", ()):
        if _preset_axes(composer, composer.files(_first(axes) | {"experiment": preset}), axes):
            raise ConfigError("A preset that is a sweep must be the only value of experiment.")
    return Sweep(points_of(composer, axes), composer, axes)


def points_of(composer: Composer, axes: Axes, named: Collection[str] = ()) -> tuple[Point, ...]:
    """Every combination. Its name lists the keys that vary, and those in `named`."""
    shown, points = [key for key in axes if len(axes[key]) > 1 or key in named], []
    for combination in itertools.product(*axes.values()):
        values = dict(zip(axes, combination, strict=True))
        name = " ".join(f"{key}={keys.show(values[key])}" for key in shown)
        try:
            points.append(Point(name, parse(composer.settings(values))))
        except ConfigError as error:
            raise ConfigError(f"{error}\nIn the job: {name}" if name else str(error)) from None
    return tuple(points)


def _optimised(composer: Composer, axes: Axes) -> Sweep:
    """A search, with each value and each end of an interval checked beside the others' first."""
    _refuse_intervals({key: axes[key] for key in _REPEATS if key in axes}, "list its values")
    if axes.setdefault("search", [True]) != [True]:
        raise ConfigError("hydra/sweeper=optuna never sees a test score: leave out search.")
    space = {
        key: values
        for key, values in axes.items()
        if key not in _REPEATS and (len(values) > 1 or isinstance(values[0], Interval))
    }
    if not space:
        raise ConfigError("hydra/sweeper=optuna needs values, as in 'lr=interval(1e-4,1e-2)'.")
    if fixed := space.keys() & {"select", "task", "output_dir", "folds", "roles_from"}:
        raise ConfigError(f"{min(fixed)} needs one value, or the trials could not be compared.")
    tried = {k: list(v[0].ends) if isinstance(v[0], Interval) else v for k, v in space.items()}
    start = axes | {key: values[:1] for key, values in tried.items()}
    for key, values in tried.items():
        try:
            points_of(composer, {k: v[:1] for k, v in start.items()} | {key: values})
        except ConfigError as error:
            if isinstance(interval := space[key][0], Interval) and "a whole number" in str(error):
                raise ConfigError(f"{error}\nFor whole numbers: int({interval.text})") from None
            raise
    return Sweep(points_of(composer, start, space), composer, start, space)


def _refuse_intervals(axes: Axes, advice: str = "add -m hydra/sweeper=optuna") -> None:
    for key, (first, *_) in axes.items():
        if isinstance(first, Interval):
            raise ConfigError(f"{key}={first.text} is for an optimiser to draw from: {advice}.")


def _plugin(files: DictConfig, kind: str) -> str:
    return files.hydra.runtime.choices[f"hydra/{kind}"]


def _expand(composer: Composer, axes: Axes) -> Axes:
    """Replace glob() by the files that it matches, less `custom`, which is only a template."""
    expanded = {}
    for key, values in axes.items():
        if values and isinstance(values[0], Glob):
            values = values[0].filter([name for name in composer.options(key) if name != "custom"])
        if not values:
            raise ConfigError(f"{key} has no values.")
        expanded[key] = values
    return expanded


def _preset_axes(composer: Composer, files: DictConfig, typed: Axes) -> Axes:
    """The axes under hydra.sweeper.params that the command line has not replaced."""
    params = files.hydra.sweeper.get("params") or {}
    listed = [f"{key}={values}" for key, values in params.items() if key.lstrip("+") not in typed]
    return _expand(composer, Arguments.read([*listed, "-m"]).axes)


def _first(axes: Axes) -> dict[str, Any]:
    firsts = {key: values[0] for key, values in axes.items()}
    return {key: v.ends[0] if isinstance(v, Interval) else v for key, v in firsts.items()}


def _size(axes: Axes) -> int:
    return math.prod(len(values) for values in axes.values())
