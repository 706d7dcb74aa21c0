"""A stored run's settings, with other data or on another machine."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from fedad.config import keys
from fedad.config.arguments import typed_keys
from fedad.config.data import Data
from fedad.config.load import load
from fedad.config.schema import Config
from fedad.config.suggest import did_you_mean
from fedad.errors import ConfigError

CHOOSE_SOURCE = frozenset({"data", "data._target_", "experiment"})


def with_data(
    stored: Config, overrides: Sequence[str], settings: Mapping[str, Any], also: Collection[str]
) -> Config:
    """`stored` with the typed `data` settings, and those of the top-level keys in `also`.

    `data=NAME` starts from that source's defaults. Without it, only the typed keys change. The
    keys in `also` are this machine's, typed or not. Any other key is refused.
    """
    typed = typed_keys(overrides, settings)
    for key in sorted(typed - {*also, *CHOOSE_SOURCE, "task"}):
        if not key.startswith("data."):
            known = key in keys.KEYS_AND_SECTIONS or key.startswith(keys.PLUGINS)
            why = "is fixed by the run" if known else "is not a setting"
            hint = "" if known else did_you_mean(key, keys.KEYS)
            raise ConfigError(f"{key} {why}.{hint} You can set {keys.either(['data', *also])}.")
    own = msgspec.to_builtins(stored.data)
    source: dict[str, Any] = {"data": stored.data.name}
    source |= {f"data.{name}": own[name] for name in ("root", "table", "_target_") if own[name]}
    given = {} if typed & CHOOSE_SOURCE else source
    given = {
        key: value for key, value in {**given, "task": stored.task}.items() if key not in typed
    }
    here = load(overrides, {**given, **settings})
    if here.task != stored.task:
        raise ConfigError(f"task={here.task} does not suit the run, which has task={stored.task}.")
    data = here.data
    if not typed & CHOOSE_SOURCE:
        new = msgspec.to_builtins(data)
        own["args"] |= new["args"]
        for name, _, inner in (key[5:].partition(".") for key in typed if key.startswith("data.")):
            if name in new:
                own[name] = own[name] | {inner: new[name][inner]} if inner else new[name]
        data = msgspec.convert(own, Data)
    return replace(stored, data=data, **{key: getattr(here, key) for key in also})
