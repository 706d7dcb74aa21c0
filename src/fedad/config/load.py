"""From `key=value` overrides to a checked `Config`."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
from hydra import compose, initialize_config_dir
from omegaconf import DictConfig, OmegaConf

from fedad.config.schema import Config
from fedad.errors import ConfigError

_PACKAGE = Path(__file__).parents[1]
# A wheel holds conf/ inside the package; a checkout has it at the top.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"


def load(overrides: Sequence[str] = ()) -> Config:
    with initialize_config_dir(str(CONF), version_base="1.3"):
        return parse(compose("config", list(overrides)))


def parse(composed: DictConfig) -> Config:
    try:
        config = msgspec.convert(OmegaConf.to_container(composed, resolve=True), Config)
    except msgspec.ValidationError as error:
        raise ConfigError(str(error)) from None
    config.check()
    return config
