"""The schema as a flat list of dotted keys, each with its valid values in plain words."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct, ValidationError, convert, structs
from msgspec import inspect as types

from fedad.config.schema import Config

PATHS = ("data.root", "data.table", "backbone.weights", "roles_from", "output_dir", "cache_dir")
# The groups that take a `_target_`, and with it settings that the schema does not know.
PLUGINS = ("backbone", "data", "agg", "loss")

# The schema's upper bound on otherwise unbounded numbers, there to keep infinity out.
_HUGE = 1e9
_PATTERNS = {"device": "auto, cpu, cuda or cuda:N"}


def _options(kind: types.Type) -> tuple[types.Type, ...]:
    return kind.types if isinstance(kind, types.UnionType) else (kind,)


def _fields(section: type[Struct], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for field in structs.fields(section):
        key, kind = prefix + field.encode_name, _options(types.type_info(field.type))[0]
        yield key, field.type
        if isinstance(kind, types.StructType):
            yield from _fields(kind.cls, f"{key}.")


_ANNOTATIONS = dict(_fields(Config))
KEYS_AND_SECTIONS = _ANNOTATIONS.keys()
SECTIONS = {key.rpartition(".")[0] for key in _ANNOTATIONS if "." in key} | set(PLUGINS)
# Each key's alternatives: `patience` is an integer or null.
KEYS = {
    key: options
    for key, annotation in _ANNOTATIONS.items()
    if not isinstance((options := _options(types.type_info(annotation)))[0], types.StructType)
}


def accepts(key: str, value: object) -> bool:
    try:
        convert(value, _ANNOTATIONS[key])
    except ValidationError:
        return False
    return True


def show(value: object) -> str:
    """A value as the command line spells it."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(show, value))}]"
    if isinstance(value, dict):
        items = ",".join(f"{name}:{show(item)}" for name, item in value.items())
        return value["_target_"] if value.keys() == {"_target_"} else f"{{{items}}}"
    return "null" if value is None else str(value).lower() if type(value) is bool else str(value)


def takes_text(key: str) -> bool:
    """Whether a Python string for `key` is its value, and not a command-line expression."""
    plugin_argument = "." in key and key.startswith(PLUGINS) and key not in KEYS
    return is_text(key) or is_text_list(key) or plugin_argument


def _has(key: str, kind: type[types.Type]) -> bool:
    return any(isinstance(option, kind) for option in KEYS.get(key, ()))


def is_text(key: str) -> bool:
    return _has(key, types.StrType)


def takes_list(key: str) -> bool:
    return _has(key, types.VarTupleType)


def is_list(key: str) -> bool:
    """Whether `key` is always a list, unlike `view`, which may be one value or several."""
    return takes_list(key) and not is_text(key) and not choices(key)


def is_text_list(key: str) -> bool:
    items = (kind.item_type for kind in KEYS.get(key, ()) if isinstance(kind, types.VarTupleType))
    options = (option for item in items for option in _options(item))
    return is_list(key) and any(isinstance(option, types.StrType) for option in options)


def is_optional(key: str) -> bool:
    return _has(key, types.NoneType)


def choices(key: str) -> list[str]:
    """The words that `key` accepts, if it has a fixed set."""
    if key in _PATTERNS:
        return _PATTERNS[key].replace(" or ", ", ").split(", ")
    literals = (option for option in KEYS.get(key, ()) if isinstance(option, types.LiteralType))
    return [str(value) for option in literals for value in option.values]


def valid_values(key: str) -> str:
    return _PATTERNS.get(key) or describe(_ANNOTATIONS[key])


def describe(annotation: Any) -> str:
    """The values that a type accepts, in plain words."""
    return either(_words(types.type_info(annotation)))


def either(options: Sequence[str]) -> str:
    return " or ".join(filter(None, [", ".join(options[:-1]), *options[-1:]]))


def _words(kind: types.Type) -> list[str]:
    match kind:
        case types.LiteralType():
            return [str(value) for value in kind.values]
        case types.BoolType():
            return ["true", "false"]
        case types.NoneType():
            return ["null"]
        case types.IntType():
            return [_number("a whole number", kind)]
        case types.FloatType():
            return [_number("a number", kind)]
        case types.VarTupleType():
            noun = "a non-empty list" if kind.min_length else "a list"
            return [f"{noun} (each item {either(_words(kind.item_type))})"]
        case types.TupleType():
            return [f"a list of {len(kind.item_types)} numbers"]
        case types.UnionType():
            return [words for option in kind.types for words in _words(option)]
        case types.StrType():
            return ["text"]
        case _:
            return ["a group of settings"]


def _number(noun: str, kind: types.IntType | types.FloatType) -> str:
    if kind.ge is not None and kind.le is not None and kind.le < _HUGE:
        return f"{noun} from {kind.ge:g} to {kind.le:g}"
    limits = {"above": kind.gt, "of at least": kind.ge, "below": kind.lt, "up to": kind.le}
    bounds = [f"{word} {at:g}" for word, at in limits.items() if at is not None and at < _HUGE]
    return f"{noun} {' and '.join(bounds)}".strip()
