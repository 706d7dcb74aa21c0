"""The user's own code, named by a `_target_`: building it, allowing it and identifying it."""

import copy
import importlib
import inspect
import pkgutil
import re
import sys
import traceback
from collections.abc import Collection, Iterator, Mapping
from dataclasses import is_dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from fedad import fingerprint
from fedad.errors import ConfigError

_PACKAGE = Path(__file__).parent
# A wheel holds conf/ inside the package; a checkout has it at the top.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"

# The objects that were passed in Python, by the targets that stand for them. One that cannot be
# imported has the target object:NAME:STRUCTURE:CONTENT, whose last two parts are digests.
objects: dict[str, Any] = {}
_OBJECT = "object:"
_module_digest = cache(fingerprint.module_digest)


def instantiate(key: str, target: str, kwargs: Mapping[str, Any] | None = None) -> Any:
    """Call `target` with `kwargs`, in which a mapping with a `_target_` is built first.

    `key` is the setting that named it, such as `agg`, for messages. A target that stands for an
    instance gives a copy of it, so that training never changes the user's own.
    """
    found, arguments = _locate(key, target), dict(kwargs or {})
    deferred, positional = arguments.pop("_partial_", False), arguments.pop("_args_", [])
    arguments = {name: _build(f"{key}.{name}", value) for name, value in arguments.items()}
    positional = _build(key, positional)
    if not _is_factory(found) and target.startswith(_OBJECT):
        if arguments:
            raise ConfigError(f"{key}.{min(arguments)} cannot be set: {key} is a finished object.")
        return copy.deepcopy(found)
    if deferred:
        return partial(found, *positional, **arguments) if positional or arguments else found
    try:
        return found(*positional, **arguments)
    except (TypeError, ValueError, ImportError, AssertionError) as error:
        frames = traceback.extract_tb(error.__traceback__)[1:]
        place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise ConfigError(f"{key}: {target} cannot be built: {error}{place}") from error


def instantiate_callable(key: str, target: str, kwargs: Mapping[str, Any] | None = None) -> Any:
    """As `instantiate`, but a function is not called: it comes back with `kwargs` bound."""
    found = _locate(key, target)
    if inspect.isfunction(found):
        try:
            inspect.signature(found).bind_partial(**(kwargs or {}))
        except TypeError as error:
            raise ConfigError(f"{key}: {target} {error}") from None
    return instantiate(key, target, {"_partial_": not inspect.isclass(found), **(kwargs or {})})


def register(value: object) -> str:
    """The target that stands for an object: its import path if it has one, or else its digests."""
    named = value if hasattr(value, "__qualname__") else type(value)
    module, name = getattr(named, "__module__", None), getattr(named, "__qualname__", "")
    if module != "__main__" and getattr(sys.modules.get(module or ""), name, None) is value:
        target = f"{module}.{name}"
    else:
        structure = fingerprint.object_digest(value, exact=False)[:8]
        content = fingerprint.object_digest(value)[:16]
        target = f"{_OBJECT}{name.rpartition('.')[2]}:{structure}:{content}"
    objects[target] = value
    return target


def display_name(target: str) -> str:
    """What a report calls a target: its path, or an object's class with any dataclass fields."""
    if not target.startswith(_OBJECT):
        return target
    value = objects.get(target)
    readable = is_dataclass(value) and re.fullmatch(r"[^<\n]{1,80}", repr(value))
    return repr(value) if readable else target.split(":")[1]


def user_targets(settings: Mapping[str, Any]) -> dict[str, str]:
    """Each `_target_` at any depth that `conf/` does not name, by its dotted key."""
    return {key: target for key, target in _targets(settings) if target not in _built_in()}


def require_allowed(settings: Mapping[str, Any], allow: Collection[object] = ()) -> None:
    """Refuse settings from a run folder or a server that name code which nobody here allowed.

    `allow` holds module names, and the objects that a run was given in Python. Such an object
    must have the settings that it had then; its weights may differ, since the run has its own.
    """
    allowed = list(allow) if isinstance(allow, list | tuple | set | frozenset) else [allow]
    given = {register(item): item for item in allowed if not isinstance(item, str | None)}
    imports = []
    # Not `user_targets`, in which a key with a dot in its name could hide another.
    for key, target in _targets(settings):
        if target.startswith(_OBJECT):
            objects[target] = _stand_in(key, target, given)
        elif target not in _built_in() and target not in objects:
            names = (name for name in allowed if isinstance(name, str))
            modules = [name for name in names if f"{target}.".startswith(f"{name}.")]
            if not modules:
                raise _not_allowed(key, target, target.rpartition(".")[0])
            imports.append((key, target, max(modules, key=len)))
    for key, target, module in imports:
        _require_inside(key, target, module)


def code_digest(settings: Mapping[str, Any]) -> str | None:
    """A hash of the user's code that the settings name; None if they name none. It imports it."""
    digests = []
    for key, target in sorted(user_targets(settings).items()):
        key = key.removesuffix("._target_")
        if target.startswith(_OBJECT):
            digests.append(target)
        elif target.startswith("__main__."):
            digests.append(fingerprint.object_digest(_locate(key, target)))
        else:
            _locate(key, target)
            digests.append(_module_digest(target))
    return fingerprint.object_digest(digests) if digests else None


def reload_edited(settings: Mapping[str, Any]) -> None:
    """Catch up with edits to the modules that the settings name. Edits after this do not count."""
    for key, target in user_targets(settings).items():
        if not target.startswith(_OBJECT):
            _make_importable()
            _module_digest.cache_clear()
            try:
                fingerprint.reload_edited(target)
            except Exception as error:
                raise ConfigError(f"{key}={target}: {error!r}") from error


def unimportable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The objects that another process must be sent, and add to its `objects`, by their targets."""
    local = (_OBJECT, "__main__.")
    return {name: _locate(key, name) for key, name in _targets(settings) if name.startswith(local)}


def _locate(key: str, target: str) -> Any:
    from hydra.errors import InstantiationException
    from hydra.utils import instantiate

    if target.startswith((_OBJECT, "__main__.")) and target in objects:
        return objects[target]
    if not all(part.isidentifier() for part in target.split(".")) or "." not in target:
        raise ConfigError(f"{key}._target_={target} is not a path such as my_module.MyClass")
    _make_importable()
    try:
        # The arguments stay out of Hydra's hands, where a stored ${...} would be resolved.
        found = instantiate({"_target_": target, "_partial_": True})
    except InstantiationException as error:
        cause = " ".join(str(error.__cause__ or error).split())
        raise ConfigError(f"{key}._target_={target}: {cause}") from error
    return found if found.args or found.keywords else found.func


def _make_importable() -> None:
    """The working directory comes last, so that a file there hides no installed package."""
    if "" not in sys.path:
        sys.path.append("")
    importlib.invalidate_caches()


def _is_factory(value: object) -> bool:
    return inspect.isclass(value) or inspect.isroutine(value) or isinstance(value, partial)


def _build(key: str, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_build(key, item) for item in value]
    if not isinstance(value, Mapping):
        return value
    if value.get("_target_") is not None:
        arguments = {name: item for name, item in value.items() if name != "_target_"}
        return instantiate(key, str(value["_target_"]), arguments)
    return {name: _build(f"{key}.{name}", item) for name, item in value.items()}


def _stand_in(key: str, target: str, given: Mapping[str, Any]) -> Any:
    """The given object with the target's name and structure, or the one that this process ran."""
    if target in given:
        return given[target]
    structure = target.rpartition(":")[0]
    for name, value in given.items():
        if name.rpartition(":")[0] == structure:
            return value
    if target in objects and register(objects[target]).rpartition(":")[0] == structure:
        return objects[target]
    raise ConfigError(
        f"{key.removesuffix('._target_')} was a Python object, {target.split(':')[1]}. Pass it "
        "again in Python, with the settings that it had then, as in allow=[my_object]."
    )


def _require_inside(key: str, target: str, module: str) -> None:
    """An allowed module does not vouch for all that it imports, as in `allowed.os.system`."""
    parts = target.split(".")
    if target != module and any(part.startswith("__") for part in parts[1:]):
        raise _not_allowed(key, target, target)
    found = _locate(key.removesuffix("._target_"), target)
    for end in range(module.count(".") + 2, len(parts) + 1):
        step = found if end == len(parts) else pkgutil.resolve_name(".".join(parts[:end]))
        home = step.__name__ if inspect.ismodule(step) else getattr(step, "__module__", None)
        standard = str(home or "builtins").partition(".")[0] in sys.stdlib_module_names
        if (standard or end < len(parts)) and not f"{home}.".startswith(f"{module}."):
            raise _not_allowed(key, target, target)


def _not_allowed(key: str, target: str, module: str) -> ConfigError:
    return ConfigError(
        f"{key}={target} names code that is not fedad's, and is not run unless you allow it. If "
        f"you trust it, add --allow {module} (in Python, allow=[{module!r}])."
    )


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
