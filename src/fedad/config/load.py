"""From `key=value` overrides to one checked `Config`, or to one for each job of a sweep."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from fedad.config.arguments import Arguments
from fedad.config.compose import Composer
from fedad.config.schema import Config
from fedad.config.validate import parse
from fedad.errors import ConfigError

MAX_JOBS = 10_000

Axes = dict[str, list[str]]


@dataclass(frozen=True)
class Point:
    """One combination of a sweep's values. Its name lists those that vary."""

    name: str
    # Without Hydra's own keys, which a launcher adds back.
    overrides: tuple[str, ...]
    config: Config


@dataclass(frozen=True)
class Sweep:
    points: tuple[Point, ...]
    composer: Composer
    # The first point as Hydra composed it, with the launcher's settings.
    composed: DictConfig

    @property
    def launcher(self) -> str:
        return _launcher(self.composed)


def load(overrides: Sequence[str] = ()) -> Config:
    """The settings of one run. `overrides` may include `--config-dir DIR`."""
    arguments = Arguments.read(overrides)
    composer = Composer(arguments.config_dir)
    axes = _axes(composer, arguments.overrides)
    for key, values in axes.items():
        if len(values) > 1:
            raise ConfigError(
                f"{key} has {len(values)} values, and a run takes one. "
                "To run each, use `fedad train -m`."
            )
    composed = composer.compose([values[0] for values in axes.values()])
    if preset := _preset_axes(composer, composed, axes):
        raise ConfigError(
            f"experiment={composed.hydra.runtime.choices.experiment} is a sweep of "
            f"{_size(preset)} runs over {', '.join(preset)}. Use `fedad train -m`, or give each "
            "of those keys one value."
        )
    if _launcher(composed) != "basic":
        raise ConfigError("hydra/launcher starts the jobs of a sweep: add -m, even for one job.")
    return parse(composed)


def load_sweep(overrides: Sequence[str]) -> Sweep:
    """Every combination of the listed values and of the preset's, each checked."""
    arguments = Arguments.read([*overrides, "-m"])
    composer = Composer(arguments.config_dir)
    typed = _axes(composer, arguments.overrides)
    # Only groups and Hydra's own keys: a key such as agg.mu may need one of the preset's choices.
    frame = composer.compose(
        [
            values[0]
            for key, values in typed.items()
            if key.startswith("hydra") or composer.options(key)
        ]
    )
    if frame.hydra.runtime.choices["hydra/sweeper"] != "basic":
        raise ConfigError("hydra/sweeper must be basic: all jobs are checked before any trains.")
    # A launcher that a preset chose gets its defaults from conf/launch too.
    typed.setdefault("hydra/launcher", [f"hydra/launcher={_launcher(frame)}"])
    axes = _preset_axes(composer, frame, typed) | typed
    if _size(axes) > MAX_JOBS:
        raise ConfigError(f"This sweep has more than {MAX_JOBS:,} jobs, which is the limit.")

    varies = [len(values) > 1 for values in axes.values()]
    points: list[Point] = []
    for combination in itertools.product(*axes.values()):
        name = " ".join(itertools.compress(combination, varies)).replace("'", "")
        try:
            composed = composer.compose(combination)
            if _preset_axes(composer, composed, axes):
                raise ConfigError("A preset that is a sweep must be the only value of experiment.")
            points.append(Point(name, tuple(composed.hydra.overrides.task), parse(composed)))
        except ConfigError as error:
            raise ConfigError(f"{error}\nIn the job: {name}" if name else str(error)) from None
        if len(points) == 1:
            first = composed
    return Sweep(tuple(points), composer, first)


def _launcher(composed: DictConfig) -> str:
    return composed.hydra.runtime.choices["hydra/launcher"]


def _axes(composer: Composer, overrides: Sequence[str]) -> Axes:
    """Each key's overrides: one, or one per value of a list, range() or glob()."""
    axes = {}
    for text in overrides:
        override, key = composer.parse(text), text.partition("=")[0]
        if not override.is_sweep_override():
            axes[key.lstrip("+")] = [text]
            continue
        if override.is_hydra_override() or not override.is_discrete_sweep():
            raise ConfigError(f"{text}: a sweep takes lists or range() of fedad's own settings.")
        try:
            values = list(itertools.islice(override.sweep_string_iterator(), MAX_JOBS + 1))
        except (HydraException, ValueError):
            raise ConfigError(f"{text}: the step of a range cannot be 0.") from None
        if override.is_choice_sweep() and "glob(" in text:
            values = [value for value in values if not value.startswith("_")]
        if not values:
            raise ConfigError(f"{text} has no values.")
        axes[key.lstrip("+")] = [f"{key}={value}" for value in values]
    return axes


def _preset_axes(composer: Composer, composed: DictConfig, typed: Axes) -> Axes:
    """The axes under hydra.sweeper.params that the command line has not replaced."""
    params = OmegaConf.select(composed, "hydra.sweeper.params") or {}
    listed = [f"{key}={values}" for key, values in params.items() if key.lstrip("+") not in typed]
    return _axes(composer, Arguments.read([*listed, "-m"]).overrides)


def _size(axes: Axes) -> int:
    return math.prod(len(values) for values in axes.values())
