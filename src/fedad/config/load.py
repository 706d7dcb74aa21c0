"""From `key=value` overrides to one checked `Config`, or to one for each job of a sweep."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.types import Glob
from omegaconf import DictConfig

from fedad.config import keys
from fedad.config.arguments import MAX_JOBS, Arguments
from fedad.config.compose import Composer
from fedad.config.schema import Config
from fedad.config.validate import parse
from fedad.errors import ConfigError

Axes = dict[str, list[Any]]


@dataclass(frozen=True)
class Point:
    """One combination of a sweep's values. Its name lists those that vary."""

    name: str
    config: Config


@dataclass(frozen=True)
class Sweep:
    """`values` are the first point's, from which `composer` gives a launcher its settings."""

    points: tuple[Point, ...]
    composer: Composer
    values: Mapping[str, Any]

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
    if _plugin(files, "launcher") != "basic":
        raise ConfigError("hydra/launcher starts the jobs of a sweep: add -m, even for one job.")
    return parse(composer.settings(_first(axes)))


def load_sweep(overrides: Sequence[str], settings: Mapping[str, Any] | None = None) -> Sweep:
    """Every combination of the listed values and of the preset's, each checked."""
    arguments = Arguments.read([*overrides, "-m"], settings)
    composer = Composer(arguments.config_dir, arguments.hydra)
    typed = _expand(composer, arguments.axes)
    files = composer.files(_first(typed))
    if _plugin(files, "sweeper") != "basic":
        raise ConfigError("hydra/sweeper must be basic: all jobs are checked before any trains.")
    axes = _preset_axes(composer, files, typed) | typed
    if _size(axes) > MAX_JOBS:
        raise ConfigError(f"This sweep has more than {MAX_JOBS:,} jobs, which is the limit.")
    for preset in axes.get("experiment", ()):
        if _preset_axes(composer, composer.files(_first(axes) | {"experiment": preset}), axes):
            raise ConfigError("A preset that is a sweep must be the only value of experiment.")

    points = []
    for combination in itertools.product(*axes.values()):
        values = dict(zip(axes, combination, strict=True))
        name = " ".join(f"{key}={keys.show(values[key])}" for key in axes if len(axes[key]) > 1)
        try:
            points.append(Point(name, parse(composer.settings(values))))
        except ConfigError as error:
            raise ConfigError(f"{error}\nIn the job: {name}" if name else str(error)) from None
    return Sweep(tuple(points), composer, _first(axes))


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
    return {key: values[0] for key, values in axes.items()}


def _size(axes: Axes) -> int:
    return math.prod(len(values) for values in axes.values())
