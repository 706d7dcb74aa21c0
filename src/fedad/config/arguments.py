"""From what people type, in a shell or in Python, to Hydra's stricter override grammar."""

import os
import re
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import TypeGuard

from hydra.core.override_parser.types import Quote, QuotedString

from fedad.config import keys
from fedad.errors import ConfigError
from fedad.files import user_path

_SWEEP_FLAGS = ("-m", "--multirun")
_CONFIG_DIR_FLAGS = ("--config-dir", "-cd")
# Commas in these belong to the value, as in the regular expression \d{2,3}.
_NEVER_AXES = ("output_dir", "cache_dir", "data.pattern", "data.description")
_ASSIGNMENT = re.compile(r"([+~]*[\w.@/-]+)\s*=(.*)", re.DOTALL)
_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_ITEM = re.compile(rf"\s*({_QUOTED}|[^,]+)")
_LIST = re.compile(rf"\[((?:{_QUOTED}|[^\]])*)\]")


@dataclass(frozen=True)
class Arguments:
    overrides: tuple[str, ...]
    sweep: bool
    config_dir: Path | None

    @classmethod
    def read(cls, typed: Sequence[str]) -> "Arguments":
        """Flags may stand anywhere among the overrides."""
        sweep = any(word in _SWEEP_FLAGS for word in typed)
        words = [word for word in typed if word not in _SWEEP_FLAGS]
        overrides, config_dir = [], None
        while words:
            word = words.pop(0)
            flag, _, value = word.partition("=")
            if flag in _CONFIG_DIR_FLAGS:
                config_dir = _folder(value or (words.pop(0) if words else ""))
            elif (assignment := _ASSIGNMENT.fullmatch(word)) and not word.startswith("-"):
                key, value = assignment.groups()
                overrides.append(f"{key}={_value(key.lstrip('+'), value, sweep)}")
            else:
                raise ConfigError(_stray(word, words))
        return cls(tuple(overrides), sweep, config_dir)


def from_python(
    overrides: Sequence[str], settings: Mapping[str, object], *, sweep: bool = False
) -> list[str]:
    """Keyword arguments as overrides. In a sweep, a list is an axis unless the key holds one."""
    typed = [*overrides, "-m"] if sweep else [*overrides]
    for key, value in keys.flatten(settings):
        if key == "config_dir":
            typed += [f"--config-dir={value}"] if value else []
        elif sweep and _is_many(value) and (not keys.is_list(key) or any(map(_is_many, value))):
            typed.append(f"{key}={','.join(_literal(key, item) for item in value)}")
        else:
            typed.append(f"{key}={_literal(key, value)}")
    return typed


def _is_many(value: object) -> TypeGuard[Collection[object]]:
    """A list, a range or an array. A set has no order, so it would not always give the same run."""
    return isinstance(value, Collection) and not isinstance(value, str | bytes | Set)


def _literal(key: str, value: object) -> str:
    if _is_many(value):
        return f"[{','.join(_literal(key, item) for item in value)}]"
    if value is None:
        return "null"
    return _quote(str(value)) if keys.is_text(key) or keys.is_text_list(key) else str(value)


def _folder(name: str) -> Path:
    if not name:
        raise ConfigError("--config-dir needs a folder")
    folder = user_path(name)
    if not folder.is_dir():
        raise ConfigError(f"--config-dir: {name} is not a folder")
    return folder.resolve()


def _value(key: str, value: str, sweep: bool) -> str:
    """Quote what the schema says is text, so that `~/my scans` or the class `01` stays as typed."""
    if not value.strip():
        raise ConfigError(f"{key}= has no value")
    if keys.is_optional(key) and value.lower() in ("null", "none"):
        return value if value in keys.choices(key) else "null"
    if keys.is_list(key) and not value.startswith("${"):
        lists = _LIST.findall(value) if re.fullmatch(r"\[.*\]", value) else [value.strip("[]")]
        if not keys.is_text_list(key):
            return ",".join(f"[{items}]" for items in lists)
        return ",".join(f"[{','.join(_texts(items))}]" for items in lists)
    if not keys.is_text(key) or re.fullmatch(_QUOTED, value):
        return value
    # Path.exists raises on a list of paths that is too long to be one name.
    whole = key in _NEVER_AXES or (key in keys.PATHS and os.path.exists(user_path(value)))  # noqa: PTH110
    return ",".join(_texts(value)) if sweep and not whole else _quote(value)


def _texts(listed: str) -> list[str]:
    items = filter(None, (item.strip() for item in _ITEM.findall(listed)))
    return [item if re.fullmatch(f"null|{_QUOTED}", item) else _quote(item) for item in items]


def _quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _stray(word: str, following: Sequence[str]) -> str:
    if word.startswith("~"):
        return f"{word}: a setting cannot be removed. To turn one off, write {word[1:]}=null"
    key, _, value = word.lstrip("-").partition("=")
    key = key.replace("-", "_")
    if key in keys.KEYS or key in ("backbone", "data", "experiment", "partition", "agg"):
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
