"""How numbers and caveats read, wherever a result is shown."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

UNDEFINED = "undefined"


def number(value: float | None, form: str = ".3f") -> str:
    return UNDEFINED if value is None or math.isnan(value) else format(value, form)


def estimate(value: float | None, interval: Sequence[float] | None, form: str = ".3f") -> str:
    if value is None or interval is None:
        return number(value, form)
    return f"{number(value, form)} [{number(interval[0], form)}, {number(interval[1], form)}]"


def count(amount: int, noun: str, plural: str = "") -> str:
    return f"{amount:,} {noun if amount == 1 else plural or noun + 's'}"


def series(items: Sequence[str], word: str = "and") -> str:
    return f" {word} ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def natural(text: str) -> list[str | float]:
    """A sort key that puts 2 before 10."""
    parts = re.split(r"(\d+(?:\.\d+)?(?:e-\d+)?)", text)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def marks(result: Mapping[str, Any]) -> list[str]:
    """What a reader must know before trusting a run's numbers."""
    found = {
        "synthetic": result.get("synthetic"),
        "not pretrained": result.get("pretrained") is False,
        "deployed": result.get("deployed"),
        "audit": result.get("audit"),
    }
    return [mark for mark, applies in found.items() if applies]
