"""How numbers and caveats read, wherever a result is shown."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

UNDEFINED = "undefined"
CAVEATS = {
    "synthetic": "Synthetic data: these figures say nothing about real patients.",
    "not pretrained": "Not pretrained: the image network started from random weights.",
    "deployed": "Deployed: predictions stay at the sites, so no paired comparison is possible.",
    "lost a site": "Lost a site: it missed rounds or the test, so this is not the complete run.",
    "may have met its test people": "May have met its test people: it is not known who trained "
    "the weights that it started from.",
    "may have met these people": "May have met these people: the list of those who trained the "
    "model is not complete.",
    "audit": "An audit's control run: these figures are not a result.",
}


def number(value: float | None, form: str = "z.3f") -> str:
    return UNDEFINED if value is None or math.isnan(value) else format(value, form)


def estimate(value: float | None, interval: Sequence[float] | None, form: str = "z.3f") -> str:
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


def caveats(result: Mapping[str, Any]) -> list[str]:
    """What a reader must know before trusting a run's numbers, as keys of `CAVEATS`."""
    found = {
        "synthetic": result.get("synthetic"),
        "not pretrained": result.get("pretrained") is False,
        "deployed": result.get("deployed"),
        "lost a site": result.get("absent"),
        "may have met its test people": result.get("warm_start", {}).get("known") is False,
        "may have met these people": result.get("evaluation", {}).get("known") is False,
        "audit": result.get("audit"),
    }
    return [caveat for caveat, applies in found.items() if applies]


def verdict(metric: str, score: str, chance: float, strata: str, above: bool) -> str:
    """Whether a model tells people apart. `score` is within the `strata`, such as "site"."""
    if score == UNDEFINED:
        where = f"No {strata} has" if strata else "The test set has no"
        return f"{where} test people with different labels, so the model cannot be judged."
    lead = f"Among people of the same {strata}, its" if strata else "Its"
    judged = "above" if above else "not clearly above"
    return f"{lead} {metric} is {score}, which is {judged} chance ({chance:.3f})."
