"""From composed settings to a checked `Config`, or to a message that names the key at fault."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from omegaconf import MissingMandatoryValue, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fedad.config import keys
from fedad.config.data import SOURCE_SETTINGS
from fedad.config.schema import Config
from fedad.config.suggest import did_you_mean
from fedad.errors import ConfigError, DataError
from fedad.plugins import CONF, reload_edited


def parse(composed: dict[str, Any]) -> Config:
    """Resolve and check one job's settings."""
    settings = _without_tables(composed)
    try:
        _collect_args(composed)
        settings = _without_tables(composed | _resolved(composed))
        _tidy(settings)
        config = msgspec.convert(settings, Config)
    except MissingMandatoryValue as error:
        raise ConfigError(f"{error.full_key} needs a value: add {error.full_key}=...") from None
    except OmegaConfBaseException as error:
        # The cause may be a value that an interpolation depends on, such as optimizer=adm.
        _find_fault(settings)
        raise ConfigError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    except msgspec.ValidationError as error:
        _find_fault(settings)
        raise ConfigError(f"The settings are not valid: {error}") from None
    config.check()
    reload_edited(settings)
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


def check_output_dir(config: Config) -> None:
    """Only training asks, since help and predictions write nothing there."""
    output = Path(config.output_dir)
    if file := next(filter(os.path.isfile, [output, *output.parents]), None):
        raise ConfigError(f"output_dir={output} cannot be a folder, because {file} is a file.")


def _resolved(settings: Mapping[str, Any]) -> Any:
    """The entries with a `${...}` or `???`, and those they name. OmegaConf is slow on all."""
    texts = {key: repr(value) for key, value in settings.items()}
    unresolved = {key: text for key, text in texts.items() if "${" in text or "???" in text}
    named = set(re.findall(r"\w+", " ".join(unresolved.values())))
    needed = {key: value for key, value in settings.items() if key in unresolved or key in named}
    return OmegaConf.to_container(OmegaConf.create(needed), resolve=True, throw_on_missing=True)


def _without_tables(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not str(key).startswith("_")}


def _collect_args(settings: dict[str, Any]) -> None:
    """Beside a `_target_`, the keys that the schema does not know are that target's arguments."""
    for group in ("backbone", "data"):
        section = settings.get(group)
        if isinstance(section, dict) and section.get("_target_"):
            unknown = [name for name in section if f"{group}.{name}" not in keys.KEYS_AND_SECTIONS]
            if group == "data":  # the user's source may have a setting named like a built-in one's
                unknown += [n for n in section if n in SOURCE_SETTINGS and section[n] is not None]
            extra = {name: section.pop(name) for name in unknown}
            section["args"] = extra | section.get("args", {})


def _tidy(section: dict[str, Any], prefix: str = "") -> None:
    """YAML reads a column called 2024 as a number, and shells leave the ~ in `data.root=~/x`."""
    for name, value in section.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict):
            _tidy(value, f"{key}.")
        elif isinstance(value, list | str) and keys.is_text_list(key):
            items = value if isinstance(value, list) else [value]
            section[name] = [str(item) if type(item) is int else item for item in items]
        elif type(value) is int and keys.is_text(key):
            section[name] = str(value)
        elif key in keys.PATHS and isinstance(value, str):
            section[name] = os.path.expanduser(value)  # noqa: PTH111 (Path raises on ~nobody)


def _find_fault(section: Mapping[str, Any], prefix: str = "") -> None:
    """Raise for the first setting that is wrong by itself."""
    for name, value in section.items():
        key = f"{prefix}{name}"
        if key == "experiment":
            raise ConfigError("A preset's first line must be: # @package _global_")
        if key not in keys.KEYS_AND_SECTIONS:
            raise ConfigError(f"{key} is not a setting.{did_you_mean(key, keys.KEYS)}")
        if key not in keys.KEYS and isinstance(value, dict):
            _find_fault(value, f"{key}.")
        elif not keys.accepts(key, value) and "${" not in str(value):
            raise ConfigError(
                _not_a_value(key, value) if key in keys.SECTIONS else _bad(key, value)
            )


def _not_a_value(key: str, value: object) -> str:
    if (CONF / key).is_dir():
        hint = f"A preset chooses one with:\n  defaults:\n    - override /{key}: {value or 'NAME'}"
    else:
        hint = f"Set {keys.either([name for name in keys.KEYS if name.startswith(f'{key}.')])}."
    return f"{key} is a group of settings and cannot be {keys.show(value)}. {hint}"


def _bad(key: str, value: object) -> str:
    hint = did_you_mean(value, keys.choices(key), f"{key}=") if isinstance(value, str) else ""
    return f"{key}={keys.show(value)} is not valid: {key} must be {keys.valid_values(key)}.{hint}"
