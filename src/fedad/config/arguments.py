"""From what people type, in a shell or in Python, to each setting's values."""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, TypeGuard, cast

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, IntervalSweep, QuotedString
from hydra.errors import HydraException

from fedad import plugins
from fedad.config import keys
from fedad.errors import ConfigError
from fedad.files import user_path

MAX_JOBS = 10_000

_SWEEP_FLAGS = ("-m", "--multirun")
# Commas in these belong to the value, as in the regular expression \d{2,3}.
_NEVER_AXES = ("output_dir", "cache_dir", "data.pattern", "data.description")
_ASSIGNMENT = re.compile(r"(\+*\w[\w.@/-]*)\s*=(.*)", re.DOTALL)
_INTERVAL = re.compile(r"(\w+\(.*)?interval\(.*\)")
_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_ITEM = re.compile(rf"\s*({_QUOTED}|[^,]+)")
_LIST = re.compile(rf"\[((?:{_QUOTED}|[^\]])*)\]")


@dataclass(frozen=True)
class Interpolation:
    """A typed `${...}`, as in `table_lr=${lr}`. Typed text is never one."""

    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Interval:
    """A typed `interval(low, high)`, perhaps within `int()` or `tag(log, ...)`, to draw from."""

    text: str
    ends: tuple[float, float]


@dataclass
class Arguments:
    """`axes` holds each key's values: one, or several in a sweep. `hydra` holds Hydra's own."""

    sweep: bool = False
    axes: dict[str, list[Any]] = field(default_factory=dict)
    hydra: list[str] = field(default_factory=list)
    config_dir: Path | None = None

    @classmethod
    def read(cls, typed: Sequence[str], settings: Mapping[str, Any] | None = None) -> "Arguments":
        """Command-line words, with flags anywhere among them, and then Python keywords."""
        self = cls(sweep=any(word in _SWEEP_FLAGS for word in typed))
        words = [word for word in typed if word not in _SWEEP_FLAGS]
        while words:
            word = words.pop(0)
            flag, _, value = word.partition("=")
            if flag in ("--config-dir", "-cd"):
                self.config_dir = _folder(value or (words.pop(0) if words else ""))
            elif assignment := _ASSIGNMENT.fullmatch(word):
                self._add_word(*assignment.groups())
            else:
                raise ConfigError(_stray(word, words))
        for key, value in _keywords(settings or {}):
            self._add_keyword(key, value)
        if self.axes.get("task") == ["classification"]:
            self.axes.setdefault("data.many_classes", [True])
        return self

    def _add_word(self, key: str, text: str) -> None:
        if not text.strip():
            raise ConfigError(f"{key}= has no value")
        # fedad knows which keys may be added, so a plus could only let a misspelt one through.
        bare = key.lstrip("+")
        if bare.startswith(("hydra.", "hydra/")):
            self.hydra.append(f"{key}={text}")
        else:
            self.axes[bare] = _values(bare, text, self.sweep)

    def _add_keyword(self, key: str, value: Any) -> None:
        bare = key.lstrip("+")
        if key == "config_dir":
            self.config_dir = _folder(value) if value else None
        elif bare.startswith("hydra") or _is_expression(bare, value):
            self._add_word(key, keys.show(value))
        else:
            is_axis = _is_many(value) and (not keys.is_list(bare) or any(map(_is_many, value)))
            values = islice(value, MAX_JOBS + 1) if self.sweep and is_axis else [value]
            self.axes[bare] = [_from_python(bare, item) for item in values]


def _is_expression(key: str, value: object) -> bool:
    """Whether a Python value is to be read like a word of the command line."""
    return isinstance(value, str) and (not keys.takes_text(key) or bool(_INTERVAL.fullmatch(value)))


def typed_keys(overrides: Sequence[str], settings: Mapping[str, Any] | None = None) -> set[str]:
    """The keys that a command sets, such as {"data", "data.root"}."""
    return set(Arguments.read(overrides, settings).axes) - {"data.many_classes"}


def _values(key: str, text: str, sweep: bool) -> list[Any]:
    """What the schema says is text stays as typed, so `~/my scans` or `01` needs no quotes."""
    if keys.is_optional(key) and text.lower() in ("null", "none"):
        return [text if text in keys.choices(key) else None]
    if keys.is_text_list(key) or (keys.is_text(key) and keys.takes_list(key) and text[0] == "["):
        lists = _LIST.findall(text) if re.fullmatch(r"\[.*\]", text) else [text.strip("[]")]
        return [_texts(items) for items in lists]
    backslashed = "\\" in text and text[0] not in "[{"  # a path, which Hydra would unescape
    if not keys.is_text(key) and not backslashed:
        if re.fullmatch(r"\$\{.+\}", text):
            return [Interpolation(text)]
        try:
            return _parsed(key, f"[{text}]" if keys.is_list(key) and text[0] != "[" else text)
        except HydraException:
            pass  # Text, such as a path among a plugin's arguments. Elsewhere, validation says no.
    # Path.exists raises on a list of paths that is too long to be one name.
    whole = key in _NEVER_AXES or os.path.exists(user_path(text))  # noqa: PTH110
    return _texts(text) if sweep and not whole else [_unquoted(text)]


def _parsed(key: str, text: str) -> list[Any]:
    """By Hydra's grammar: a value, a list of choices, range() or glob()."""
    override = OverridesParser.create().parse_override(f"key={text}")
    value = override.value()
    if isinstance(value, Glob) or not override.is_sweep_override():
        return [value]
    if not override.is_discrete_sweep():
        assert isinstance(value, IntervalSweep)
        low, high = cast(tuple[float, float], (value.start, value.end))
        if low >= high or ("log" in value.tags and low <= 0):
            raise ConfigError(f"{key}={text}: an interval must rise, and with log be above 0.")
        return [Interval(text, (low, high))]
    try:
        return list(map(_plain, islice(override.sweep_iterator(), MAX_JOBS + 1)))
    except (HydraException, ValueError):
        raise ConfigError(f"{key}={text}: the step of a range cannot be 0.") from None


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return value.text if isinstance(value, QuotedString) else value


def _texts(listed: str) -> list[str | None]:
    items = filter(None, (item.strip() for item in _ITEM.findall(listed)))
    return [None if item == "null" else _unquoted(item) for item in items]


def _unquoted(text: str) -> str:
    return _parsed("", text)[0] if re.fullmatch(_QUOTED, text) else text


def _keywords(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """`augment={"flip": 0}` is `augment.flip=0`. A plugin's dictionary argument stays whole."""
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and (key in keys.SECTIONS or key.startswith("hydra")):
            yield from _keywords(value, f"{key}.")
        else:
            yield key, value


def _from_python(key: str, value: Any) -> Any:
    """Plain values. Any other object becomes a `_target_` that stands for it."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping) and key in ("data.where", "data.relabel"):
        lists = {name: item if _is_many(item) else [item] for name, item in value.items()}
        return [f"{name}={'|'.join(map(str, items))}" for name, items in lists.items()]
    if isinstance(value, Mapping):
        return {name: _from_python(f"{key}.{name}", item) for name, item in value.items()}
    if _is_many(value):
        return [_from_python(key, item) for item in value]
    if value is None:
        return None
    if key.endswith("._target_") and not isinstance(value, str):
        return plugins.register(value)
    if keys.is_text(key) or keys.is_text_list(key):
        return str(value)
    if getattr(value, "ndim", None) == 0:
        return value.item()
    if isinstance(value, str | int | float):
        return value
    if key in keys.PLUGINS:
        return {"_target_": plugins.register(value)}
    if key in keys.KEYS:
        return str(value)  # for validation to refuse
    return {"_target_": plugins.register(value), "_partial_": True}


def _is_many(value: object) -> TypeGuard[Collection[object]]:
    """A list, a range or an array. A set has no order, so it would not always give the same run."""
    single = isinstance(value, str | bytes | Set | Mapping) or getattr(value, "ndim", 1) == 0
    tensor_or_table = hasattr(value, "requires_grad") or hasattr(value, "columns")
    return isinstance(value, Collection) and not (single or tensor_or_table or callable(value))


def _folder(name: str | os.PathLike[str]) -> Path:
    if not name:
        raise ConfigError("--config-dir needs a folder")
    if not user_path(name).is_dir():
        raise ConfigError(f"--config-dir: {name} is not a folder")
    return user_path(name).resolve()


def _stray(word: str, following: Sequence[str]) -> str:
    if word.startswith("~"):
        return f"{word}: a setting cannot be removed. To turn one off, write {word[1:]}=null"
    key, _, value = word.lstrip("-").partition("=")
    key = key.replace("-", "_")
    if key in {*keys.KEYS_AND_SECTIONS, "experiment"}:
        after = next((text.lstrip("=") for text in following if text != "="), "")
        value = value or (after if after and "=" not in after else "VALUE")
        example = f"{key}={value}"
        return f"{word}: settings are written key=value, without dashes or spaces, as in {example}"
    if word.startswith("-"):
        return f"{word} is not an option: --help lists them. Settings are written as in clients=7"
    return (
        f"{word!r} is not a key=value setting. If it is part of a value with spaces, quote "
        "the whole: 'data.root=my scans'"
    )
