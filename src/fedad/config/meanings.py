"""What each setting means, read from the comment beside it in `conf/`."""

from collections.abc import Iterator
from dataclasses import dataclass

import yaml

from fedad.config.compose import CONF


@dataclass(frozen=True)
class Setting:
    key: str  # as the command line spells it
    meaning: str
    heading: str  # the last `## Heading` above it in its file, if any


def documented(name: str) -> Iterator[Setting]:
    """The keys that have a comment beside them in a file such as `data/adni`, in its order."""
    text = (CONF / f"{name}.yaml").read_text(encoding="utf-8")
    lines, group = text.splitlines(), name.rpartition("/")[0]
    prefix = f"{group}." if group and "@package _global_" not in lines[0] else ""
    for key, row in _rows(yaml.compose(text), prefix):
        headings = [line.removeprefix("## ") for line in lines[:row] if line.startswith("## ")]
        if meaning := lines[row].partition(" # ")[2]:
            yield Setting(key, meaning, headings[-1] if headings else "")


def _rows(mapping: yaml.MappingNode, prefix: str) -> Iterator[tuple[str, int]]:
    """Each dotted key that holds a value, with its line's index."""
    for key, value in mapping.value:
        if isinstance(value, yaml.MappingNode):
            yield from _rows(value, f"{prefix}{key.value}.")
        else:
            yield prefix + key.value, key.start_mark.line
