"""One job's settings: Hydra composes the chosen files of `conf/`, and typed values go on top.

Hydra needs 50 ms or more to compose, so it does so once for each choice of files, however many
jobs share it.
"""

import copy
import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from hydra import initialize_config_dir, version
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from fedad.config import keys
from fedad.config.arguments import Interpolation
from fedad.config.backbone import timm_preset
from fedad.config.privacy import private_preset
from fedad.config.suggest import did_you_mean, nearest
from fedad.errors import ConfigError
from fedad.plugins import CONF, user_targets

# Not "config", which a surrounding Hydra app may have stored a schema under.
_PRIMARY = "_fedad_config"
# A data source's settings for a frozen, pretrained trunk.
_FROZEN = "data/frozen"
_PLUGIN_EXTRAS = {
    "joblib": "joblib",
    "optuna": "optuna",
    "ray": "ray",
    "submitit_local": "slurm",
    "submitit_slurm": "slurm",
}
# timm takes seconds to import, so the likeliest slips are caught here: a depth that does not exist.
_NO_SUCH_DEPTH = re.compile(
    r"resnet(?!(10|14|18|26|32|33|34|50|51|61|101|152|200)$)\d*|densenet(?!(121|161|169|201|264)$)\d*"
)


class Composer:
    """Composes from `conf/` and the user's `config_dir`, with overrides of Hydra's own settings."""

    def __init__(self, config_dir: Path | None = None, hydra: Sequence[str] = ()) -> None:
        # The user's folder is first, so that its file wins over a bundled one of the same name.
        self._folders = [config_dir, CONF] if config_dir else [CONF]
        self.loader = _config_loader(self._folders[0])
        self._hydra = [f"hydra.searchpath=[{quote(f'file://{CONF}')}]", *hydra]
        self.hydra_keys = {word.lstrip("+").partition("=")[0] for word in hydra}
        self._composed: dict[tuple[str, ...], tuple[DictConfig, Any]] = {}
        self._groups: dict[str, list[str]] = {}
        for folder in self._folders:
            for file in sorted(folder.glob("[!_.]*/[!_.]*.yaml")):
                self._groups.setdefault(file.parent.name, []).append(file.stem)
        # A launcher's defaults declare keys that the user may override, such as Ray's num_gpus.
        self._hydra += [
            f"launch={name}" for name in self.options("launch") if f"hydra/launcher={name}" in hydra
        ]

    def options(self, group: str) -> list[str]:
        """The files of a group such as `agg`; none for any other key."""
        return sorted(set(self._groups.get(group, ())))

    def files(self, values: Mapping[str, Any], *more: str) -> DictConfig:
        """The files that `values` choose, as Hydra composed them, with its own under `hydra`."""
        return self._compose(*self._choose(values)[0], *more)[0]

    def settings(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The chosen files with `values` on top. Interpolations are not resolved yet."""
        choices, implied = self._choose(values)
        settings = self._settings(choices, implied, values)
        if preset := private_preset(settings):
            return self._settings([*choices, f"_private={preset}"], implied, values)
        # A rate without an optimizer is Adam's, as it is for every other backbone.
        has_rate = not str(settings["lr"]).startswith("${") or settings["table_lr"] is not None
        if settings.get("_table_recipe") and (settings["optimizer"] == "sgd" or not has_rate):
            tuned = self._settings([*choices, "_table=sgd"], implied, values)
            if tuned["optimizer"] == "sgd":
                return tuned
        return settings

    def _settings(
        self, choices: Sequence[str], implied: Mapping[str, Any], values: Mapping[str, Any]
    ) -> dict[str, Any]:
        settings = self._overlay(choices, implied, values)
        chosen = self._compose(*choices)[0].hydra.runtime.choices
        if frozen := [f"{group}=[]" for group in chosen if group.startswith(_FROZEN)]:
            plain = self._overlay([*choices, *frozen], implied, values)
            backbone = (plain if plain["backbone"]["weights"] == "none" else settings)["backbone"]
            if backbone["freeze"] != "stage4":
                return plain
        return settings

    def _choose(self, values: Mapping[str, Any]) -> tuple[list[str], dict[str, Any]]:
        """Hydra's overrides for the groups among `values`, and the values that those imply."""
        chosen: dict[str, str] = {}
        implied: dict[str, Any] = {}
        for group, value in values.items():
            if not (options := self.options(group)):
                continue
            choice = keys.show(value).removesuffix(".yaml")
            if isinstance(value, dict) and "_target_" in value:
                choice, implied[group] = "custom", value
            elif choice == "null" and group in ("experiment", "loss"):
                choice = "[]"
            elif choice not in options:
                if group != "backbone" or not _may_be_timm(choice, options):
                    raise ConfigError(_unknown_option(group, choice, options))
                implied[group] = {"name": choice, "networks": [choice]}
                choice = timm_preset(choice)
            chosen[group if (CONF / group).is_dir() else f"+{group}"] = choice
        choices = [f"{group}={choice}" for group, choice in chosen.items()]
        for group in keys.PLUGINS:
            unchosen = f"{group}._target_" in values and group not in chosen
            if unchosen and not _is_custom(self._compose(*choices)[1], group):
                choices.append(f"{group}=custom")
        return choices, implied

    def _compose(self, *choices: str) -> tuple[DictConfig, Any]:
        if choices not in self._composed:
            try:
                overrides = [*self._hydra, *choices]
                composed = self.loader.load_configuration(_PRIMARY, overrides, RunMode.RUN)
            except MissingConfigException as error:
                group, _, choice = (error.missing_cfg_file or "").rpartition("/")
                options = self.options(group) or error.options or ["one of its files"]
                raise ConfigError(_unknown_option(group, choice, options)) from None
            except (HydraException, OmegaConfBaseException, YAMLError, ValueError) as error:
                raise ConfigError(f"{error}\n{error.__cause__ or ''}".strip()) from None
            ours = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
            self._composed[choices] = composed, OmegaConf.to_container(ours)
        return self._composed[choices]

    def _overlay(
        self, choices: Sequence[str], implied: Mapping[str, Any], values: Mapping[str, Any]
    ) -> dict[str, Any]:
        settings = copy.deepcopy(self._compose(*choices)[1])
        _merge(settings, escape(implied))
        for key in sorted(values, key=lambda key: not key.endswith("_target_")):
            if self.options(key):
                continue
            group, _, field = key.partition(".")
            custom = group in keys.PLUGINS and _is_custom(settings, group)
            if field == "name" and self.options(group) and not custom:
                if f"{group}.networks" not in values:
                    raise ConfigError(
                        f"{key} only labels a choice. To choose, write {group}={values[key]}"
                    )
            elif not custom and not _holds(settings, key):
                raise ConfigError(self._unknown_key(key, values))
            nested = escape(values[key])
            for name in reversed(key.split(".")):
                nested = {name: nested}
            _merge(settings, nested)
        return settings

    def _unknown_key(self, key: str, values: Mapping[str, Any]) -> str:
        owners: dict[str, list[str]] = {}
        for group in ("agg", "backbone", "data", "loss", "partition"):
            for option in self.options(group):
                stored = self._file(f"{group}/{option}.yaml")
                for field in stored.get(group, stored):
                    owners.setdefault(f"{group}.{field}", []).append(f"{group}={option}")
        group = key.partition(".")[0]
        if key in owners:
            this = f"{group}={values[group]}" if group in values else f"the chosen {group}"
            return f"{key} is a setting of {keys.either(owners[key])}, not of {this}."
        valid = {*keys.KEYS, *owners, *self._groups}
        if nearest(key, valid) in (None, key):
            return f"{key} is not a setting. `fedad train --help` lists the main ones."
        return f"{key} is not a setting.{did_you_mean(key, valid)}"

    def _file(self, name: str) -> Any:
        return OmegaConf.load(next(filter(Path.exists, (dir / name for dir in self._folders))))


def escape(value: Any) -> Any:
    """A value in which OmegaConf finds no `${...}` to resolve, unless it is an `Interpolation`."""
    if isinstance(value, Mapping):
        return {name: escape(item) for name, item in value.items()}
    if isinstance(value, list):
        return [escape(item) for item in value]
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return value.text if isinstance(value, Interpolation) else value


def quote(text: str) -> str:
    """Text as the value of a Hydra override."""
    return QuotedString(escape(text), Quote.single).with_quotes()


def _config_loader(folder: Path) -> ConfigLoader:
    """Hydra has one global instance. An app that fedad runs inside gets its own back."""
    ConfigStore.instance().store(_PRIMARY, OmegaConf.load(CONF / "config.yaml"))
    instance = GlobalHydra.instance()
    host = instance.hydra
    name, base = (JobRuntime().get("name"), str(version.getbase())) if host else ("fedad", "1.3")
    instance.clear()
    try:
        initialize_config_dir(str(folder), job_name=name, version_base=base)
        return instance.config_loader()
    finally:
        instance.hydra = host


def _merge(settings: dict[str, Any], update: Mapping[str, Any]) -> None:
    for name, value in update.items():
        if isinstance(value, dict) and isinstance(settings.get(name), dict):
            _merge(settings[name], value)
        else:
            settings[name] = value


def _holds(settings: Any, key: str) -> bool:
    for name in key.split("."):
        if not isinstance(settings, dict) or name not in settings:
            return False
        settings = settings[name]
    return True


def _is_custom(settings: Mapping[str, Any], group: str) -> bool:
    return f"{group}._target_" in user_targets({group: settings.get(group)})


def _may_be_timm(name: str, presets: Sequence[str]) -> bool:
    """False for a slip of a preset's name. Whether timm has the model is asked later."""
    words = [preset for preset in presets if not re.search(r"\d", preset)]
    slip = name.lower() in presets or get_close_matches(name, words, cutoff=0.65)
    return name[:1].isalpha() and not slip and not _NO_SUCH_DEPTH.fullmatch(name)


def _unknown_option(group: str, choice: str, options: Sequence[str]) -> str:
    if group.startswith("hydra/") and (extra := _PLUGIN_EXTRAS.get(choice)):
        return f"{group}={choice} needs fedad's `{extra}` extra: pip install '.[{extra}]'"
    others = {
        "backbone": ", or the name of a timm model",
        "experiment": ", or your own DIR/experiment/NAME.yaml with --config-dir DIR",
    }
    return (
        f"{group}={choice} is unknown.{did_you_mean(choice, options, f'{group}=')}\n"
        f"{group} must be {keys.either(options)}{others.get(group, '')}."
    )
