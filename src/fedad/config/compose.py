"""Hydra's composition of `conf/`, kept apart from any Hydra app that fedad runs inside."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from fedad.config import keys
from fedad.config.suggest import did_you_mean, nearest
from fedad.errors import ConfigError
from fedad.plugins import CONF

# Asking timm would take seconds. Its depths tell resnet34 from a slip such as resnet5.
_TIMM_NAME = re.compile(
    r"[a-z_]*(resnex?t[a-z]*(10|14|18|26|34|50|101|152|200|269|270|350|420)"
    r"|densenet[a-z]*(121|161|169|201|264))(?!\d)[\w.]*"
)
_LAUNCHER_EXTRAS = {
    "joblib": "joblib",
    "ray": "ray",
    "submitit_local": "slurm",
    "submitit_slurm": "slurm",
}

# ${if_equal:A,B,THEN,ELSE} lets a default hold only while another setting has a certain value.
OmegaConf.register_new_resolver(
    "if_equal", lambda a, b, then, otherwise: then if a == b else otherwise, replace=True
)


class Composer:
    """Hydra's public `compose` needs its one global instance, so this holds a loader of its own."""

    def __init__(self, config_dir: Path | None = None) -> None:
        setup_globals()
        search_path = create_config_search_path(f"file://{CONF}")
        if config_dir:
            # First, so that a user's file wins over a bundled one of the same name.
            search_path.prepend("user", f"file://{config_dir}")
        self.loader = ConfigLoaderImpl(search_path)
        self._folders = [config_dir, CONF] if config_dir else [CONF]
        self._parser = OverridesParser.create(self.loader)

    def options(self, group: str) -> list[str]:
        """The files of a group such as `agg`; none for any other key."""
        if group.startswith("hydra/"):
            return self.loader.get_group_options(group)
        files = (file for folder in self._folders for file in (folder / group).glob("[!_]*.yaml"))
        return sorted({file.stem for file in files})

    def parse(self, override: str) -> Override:
        try:
            return self._parser.parse_overrides([override])[0]
        except HydraException:
            key = override.partition("=")[0].lstrip("+")
            if key not in keys.KEYS and not key.startswith("hydra") and not self.options(key):
                raise ConfigError(self._unknown_key(key)) from None
            valid = keys.either(self.options(key)) or (key in keys.KEYS and keys.valid_values(key))
            hint = f"{key} must be {valid}" if valid else "put the value in quotes"
            raise ConfigError(f"{override} cannot be read: {hint}.") from None

    def compose(self, overrides: Sequence[str]) -> DictConfig:
        """One job's settings, with Hydra's own under `hydra`."""
        try:
            with isolated():
                return self.loader.load_configuration("config", self.spell(overrides), RunMode.RUN)
        except MissingConfigException as error:
            raise ConfigError(str(error).partition("\n\nConfig search path")[0]) from None
        except (HydraException, OmegaConfBaseException, YAMLError, ValueError) as error:
            if refused := re.match(r"Could not override '(.+?)'\.\nTo append", str(error)):
                raise ConfigError(self._unknown_key(refused[1], overrides)) from None
            raise ConfigError(f"{error}\n{error.__cause__ or ''}".strip()) from None

    def spell(self, overrides: Sequence[str]) -> list[str]:
        """The overrides as Hydra needs them, with each group's choice checked."""
        given = dict(override.split("=", 1) for override in overrides)
        given = {self._without_plus(key): value for key, value in given.items()}
        implied = {}
        custom = tuple(f"{group}." for group in keys.PLUGINS if f"{group}._target_" in given)
        if given.get("hydra/launcher") in self.options("launch"):
            implied["launch"] = given["hydra/launcher"]
        for key, value in given.items():
            group, _, field = key.partition(".")
            options, choice = self.options(key), value.strip("'\"").removesuffix(".yaml")
            if key.startswith(custom):
                continue
            if field == "name" and self.options(group) and f"{group}.networks" not in given:
                raise ConfigError(f"{key} only labels a choice. To choose, write {group}={choice}")
            if not options or choice in options:
                continue
            if key == "backbone" and _TIMM_NAME.fullmatch(choice):
                given[key] = "resnet50"
                implied |= {"backbone.name": choice, "backbone.networks": f"[{choice}]"}
            elif key in ("experiment", "loss") and choice == "null":
                given[key] = "[]"
            else:
                raise ConfigError(_unknown_option(key, choice, options))
        return [
            f"++{key}={value}" if key.startswith(custom) else f"{key}={value}"
            for key, value in (implied | given).items()
        ]

    def _without_plus(self, key: str) -> str:
        """Every setting is in `conf/`, so a plus could only let a misspelt key through."""
        bare = key.lstrip("+")
        users_group = self.options(bare) and not (CONF / bare).is_dir()
        return key if bare.startswith("hydra") or users_group else bare

    def _unknown_key(self, key: str, overrides: Sequence[str] = ()) -> str:
        if key.startswith("hydra"):
            return (
                f"{key} is not among Hydra's settings for this launcher. Choose the launcher with "
                f"hydra/launcher=NAME, or add the key with +{key}=VALUE."
            )
        owners: dict[str, list[str]] = {}
        for group in ("agg", "data", "partition"):
            for option in self.options(group):
                stored = self.loader.repository.load_config(f"{group}/{option}")
                assert stored is not None
                settings = OmegaConf.select(stored.config, group, default=stored.config)
                for field in settings:
                    owners.setdefault(f"{group}.{field}", []).append(f"{group}={option}")
        if key in owners:
            group = key.partition(".")[0]
            chosen = [text for text in overrides if text.startswith(f"{group}=")]
            this = chosen[-1] if chosen else f"the chosen {group}"
            return f"{key} is a setting of {keys.either(owners[key])}, not of {this}."
        groups = [folder.name for folder in CONF.iterdir() if folder.is_dir()]
        valid = {*keys.KEYS, *owners, *groups}
        if nearest(key, valid) in (None, key):
            return f"{key} is not a setting. `fedad train --help` lists the main ones."
        return f"{key} is not a setting.{did_you_mean(key, valid)}"


def _unknown_option(group: str, choice: str, options: Sequence[str]) -> str:
    if group == "hydra/launcher" and choice in _LAUNCHER_EXTRAS:
        extra = _LAUNCHER_EXTRAS[choice]
        return f"{group}={choice} needs fedad's `{extra}` extra: pip install '.[{extra}]'"
    others = {
        "backbone": ", or another of timm's ResNets and DenseNets",
        "experiment": ", or your own DIR/experiment/NAME.yaml with --config-dir DIR",
    }
    return (
        f"{group}={choice} is unknown.{did_you_mean(choice, options, f'{group}=')}\n"
        f"{group} must be {keys.either(options)}{others.get(group, '')}."
    )


@contextmanager
def isolated() -> Iterator[None]:
    """Hydra would check our config.yaml against any schema that a host app stored as `config`."""
    store = ConfigStore.instance()
    everything = store.repo
    store.repo = {
        name: node for name, node in everything.items() if name.startswith(("hydra", "_"))
    }
    try:
        yield
    finally:
        store.repo = everything
