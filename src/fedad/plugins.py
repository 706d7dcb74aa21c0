"""The user's own code, named by a `_target_`: building it, allowing it and identifying it."""

import hashlib
import inspect
import sys
from collections.abc import Collection, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

from fedad.errors import ConfigError

_PACKAGE = Path(__file__).parent
# A wheel holds conf/ inside the package; a checkout has it at the top.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"


def instantiate(key: str, target: str, kwargs: Mapping[str, Any] | None = None) -> Any:
    """Call `target` with `kwargs`, in which a mapping with a `_target_` is built first.

    `key` is the setting that named it, such as `agg`, for messages.
    """
    factory = _locate(key, target)
    try:
        return factory(**{name: _build(f"{key}.{name}", v) for name, v in (kwargs or {}).items()})
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{key}: {target} cannot be built: {error}") from error


def instantiate_callable(key: str, target: str, kwargs: Mapping[str, Any] | None = None) -> Any:
    """As `instantiate`, but a plain function is not called: it comes back with `kwargs` bound."""
    function = _locate(key, target)
    if inspect.isclass(function):
        return instantiate(key, target, kwargs)
    return partial(function, **{n: _build(f"{key}.{n}", v) for n, v in (kwargs or {}).items()})


def user_targets(settings: Mapping[str, Any]) -> dict[str, str]:
    """Each `_target_` at any depth that `conf/` does not name, by its dotted key."""
    return {key: target for key, target in _targets(settings) if target not in _built_in()}


def require_allowed(settings: Mapping[str, Any], allow: Collection[str]) -> None:
    """Refuse settings from a run folder or a server that name code outside the allowed modules."""
    for key, target in user_targets(settings).items():
        if not any(f"{target}.".startswith(f"{module}.") for module in allow):
            module = target.rpartition(".")[0]
            raise ConfigError(
                f"{key}={target} names code that is not fedad's. If you trust it, add "
                f"--allow {module} (in Python, allow=[{module!r}])."
            )


def code_digest(settings: Mapping[str, Any]) -> str | None:
    """A hash of the user's code that the settings name; None if they name none."""
    targets = user_targets(settings)
    files = sorted({inspect.getfile(_locate(key, target)) for key, target in targets.items()})
    code = b"".join(Path(file).read_bytes() for file in files)
    return hashlib.sha256(code).hexdigest() if files else None


def _locate(key: str, target: str) -> Any:
    from hydra.errors import InstantiationException
    from hydra.utils import instantiate

    if "" not in sys.path:
        sys.path.append("")
    if not all(part.isidentifier() for part in target.split(".")):
        raise ConfigError(f"{key}._target_={target} is not a path such as my_module.MyClass")
    try:
        return instantiate({"_target_": target, "_partial_": True}).func
    except InstantiationException as error:
        raise ConfigError(f"{key}._target_={target}: {error.__cause__ or error}") from error


def _build(key: str, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_build(key, item) for item in value]
    if not isinstance(value, Mapping):
        return value
    if "_target_" in value:
        return instantiate(key, value["_target_"], {n: value[n] for n in value if n != "_target_"})
    return {name: _build(f"{key}.{name}", item) for name, item in value.items()}


def _targets(value: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            if name == "_target_" and item is not None:
                yield f"{prefix}_target_", str(item)
            else:
                yield from _targets(item, f"{prefix}{name}.")
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _targets(item, f"{prefix}{index}.")


@cache
def _built_in() -> frozenset[str]:
    import yaml

    files = (yaml.safe_load(file.read_bytes()) for file in CONF.rglob("*.yaml"))
    return frozenset(target for file in files for _, target in _targets(file)) - {"???"}
