"""From composed settings to a checked `Config`, or to a message that names the key at fault."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fedad.config import keys
from fedad.config.schema import Config
from fedad.config.suggest import did_you_mean
from fedad.errors import ConfigError, DataError
from fedad.plugins import CONF

_SECTIONS = {key.rpartition(".")[0] for key in keys.KEYS} | {"agg", "loss"}


def parse(composed: DictConfig) -> Config:
    settings = _resolve(composed)
    _collect_args(settings)
    flat = dict(keys.flatten(settings))
    for key, value in flat.items():
        _check_known(key, value)
    _tidy(settings)
    try:
        config = msgspec.convert(settings, Config)
    except msgspec.ValidationError as error:
        place = re.search(r"at `\$\.([\w.]+)", str(error))
        if place and place[1] in _SECTIONS & flat.keys():
            raise ConfigError(_group_as_value(place[1], None)) from None
        if place and place[1] in flat:
            raise ConfigError(_bad_value(place[1], flat[place[1]])) from None
        raise ConfigError(str(error).replace("$.", "")) from None
    config.check()
    return config


def from_stored(settings: Mapping[str, Any], origin: object = "config.yaml") -> Config:
    """The `Config` of a stored run or of a job, of any format. `origin` names it in a message.

    The values are taken literally: nothing is interpolated or imported. Call
    `plugins.require_allowed` before building anything from settings that came from elsewhere.
    """
    try:
        return msgspec.convert(settings, Config)
    except msgspec.ValidationError as error:
        raise DataError(f"{origin} does not suit this version of fedad: {error}") from None


def _collect_args(settings: dict[str, Any]) -> None:
    """Beside a `_target_`, the keys that the schema does not know are that target's arguments."""
    for group in ("backbone", "data"):
        section = settings.get(group)
        if isinstance(section, dict) and section.get("_target_"):
            known = {key.split(".")[1] for key in keys.KEYS if key.startswith(f"{group}.")}
            extra = {name: section.pop(name) for name in list(section) if name not in known}
            section["args"] = extra | section.get("args", {})


def check_output_dir(config: Config) -> None:
    """Only training asks, since help and predictions write nothing there."""
    output = Path(config.output_dir)
    if file := next(filter(os.path.isfile, [output, *output.parents]), None):
        raise ConfigError(f"output_dir={output} cannot be a folder, because {file} is a file.")


def _resolve(composed: DictConfig) -> dict[str, Any]:
    try:
        values = {str(key): composed[key] for key in composed if key != "hydra"}
        return {
            key: OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
            if OmegaConf.is_config(value)
            else value
            for key, value in values.items()
        }
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key}: {str(error).splitlines()[0]}") from None


def _check_known(key: str, value: object) -> None:
    """Presets can hold anything: the command line's keys were checked as they were applied."""
    if key.startswith("experiment."):
        raise ConfigError("A preset's first line must be: # @package _global_")
    if key in _SECTIONS and value is not None:
        raise ConfigError(_group_as_value(key, value))
    free = key.startswith(("agg.", "loss.", "backbone.args.", "data.args."))
    if not free and key not in keys.KEYS and key not in _SECTIONS:
        raise ConfigError(f"{key} is not a setting.{did_you_mean(key, keys.KEYS)}")


def _tidy(section: dict[str, Any], prefix: str = "") -> None:
    """YAML reads a column called 2024 as a number, and shells leave the ~ in `data.root=~/x`."""
    for name, value in section.items():
        key = prefix + name
        if isinstance(value, dict):
            _tidy(value, f"{key}.")
        elif keys.is_text_list(key) and isinstance(value, list):
            section[name] = [str(item) if type(item) is int else item for item in value]
        elif keys.is_text(key) and type(value) is int:
            section[name] = str(value)
        elif key in keys.PATHS and isinstance(value, str):
            section[name] = os.path.expanduser(value)  # noqa: PTH111 (Path raises on ~nobody)


def _group_as_value(key: str, value: object) -> str:
    if (CONF / key).is_dir():
        hint = f"A preset chooses one with:\n  defaults:\n    - override /{key}: {value or 'NAME'}"
    else:
        members = [member for member in keys.KEYS if member.startswith(f"{key}.")]
        hint = f"Set {keys.either(members)}."
    return f"{key} is a group of settings and cannot be {_show(value)}. {hint}"


def _bad_value(key: str, value: object) -> str:
    hint = did_you_mean(value, keys.choices(key), f"{key}=") if isinstance(value, str) else ""
    return _invalid(key, value, keys.valid_values(key)) + hint


def _invalid(key: str, value: object, valid: str) -> str:
    return f"{key}={_show(value)} is not valid: {key} must be {valid}."


def _show(value: object) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_show, value))}]"
    return "null" if value is None else str(value).lower() if type(value) is bool else str(value)
