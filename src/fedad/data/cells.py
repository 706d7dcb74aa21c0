"""What the text in a table's cells means: names, numbers and dates as people write them."""

import difflib
import math
import re
import unicodedata
from collections.abc import Collection, Iterable
from datetime import date, datetime
from functools import lru_cache

import numpy as np

MISSING = frozenset({"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "-", ".", "?"})

_GROUPED = r"[1-9]\d{{0,2}}(?:[{}' \u2019]\d{{3}})+"
_NUMBER = {
    mark: re.compile(
        rf"[-+]?(?:(?:\d+|{_GROUPED.format(other)})(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
_AMBIGUOUS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_TIME = re.compile(r"[ T]\d{1,2}:\d\d.*$")
_WORDED_DATES = ("%d %b %Y", "%d %b %y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d%b%Y")
DAY_FIRST = ("%Y %m %d", "%d %m %Y", "%d %m %y", "%Y%m%d", *_WORDED_DATES)
MONTH_FIRST = ("%Y %m %d", "%m %d %Y", "%m %d %y", "%Y%m%d", *_WORDED_DATES)


def tidy(text: str) -> str:
    """`text` without stray spaces, visible or not."""
    if not (text.isascii() and text.isprintable()):
        text = unicodedata.normalize("NFKC", re.sub("[\0\u200b\ufeff]", "", text))
    return " ".join(text.split())


def fold(text: str) -> str:
    """What two spellings of one name have in common."""
    return tidy(text).casefold()


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest of `known`, or nothing when none is near."""
    spellings = {fold(name): name for name in known}
    near = difflib.get_close_matches(fold(word), spellings, n=1)
    return f" Did you mean '{spellings[near[0]]}'?" if near else ""


def readings(text: str) -> dict[str, float]:
    """The number that `text` is under each decimal mark that fits it: `1,234` has two."""
    text = text.replace("\u2212", "-")
    values = {
        mark: float(re.sub(rf"[^-+\deE{mark}]", "", text).replace(",", "."))
        for mark, pattern in _NUMBER.items()
        if pattern.fullmatch(text)
    }
    return {mark: value for mark, value in values.items() if math.isfinite(value)}


def decimal_marks(texts: Collection[str]) -> frozenset[str]:
    """The decimal marks that some of `texts` prove to be in use."""
    joined = " ".join(texts)

    def proven(mark: str, other: str) -> bool:
        if mark not in joined and not re.search(rf"[{other}]\d{{3}}[{other}]", joined):
            return False
        candidates = (text for text in texts if mark in text or text.count(other) > 1)
        return any(readings(text.strip()).keys() == {mark} for text in candidates)

    return frozenset(mark for mark, other in (".,", ",.") if proven(mark, other))


def as_text(value: object) -> str:
    """A typed value as a cell. The number 1.344 gains a zero, so that it cannot be read as 1344."""
    if not isinstance(value, float | np.floating):
        return str(value)
    if math.isnan(value):
        return ""
    text = str(int(value) if value.is_integer() else value)
    return f"{text}0" if _AMBIGUOUS.fullmatch(text) else text


@lru_cache(maxsize=2**16)
def value(text: str) -> str:
    """A tidy cell, which is empty for every usual spelling of a missing value."""
    text = tidy(text)
    return "" if text.casefold() in MISSING else text


def key(text: str) -> str:
    """What two spellings of one value have in common: `AD` and `ad`, or `0,50` and `0.5`."""
    return code(fold(text))


def code(text: str) -> str:
    """One spelling for a number that is used as a name: `1.0` is `1`, and `0,50` is `0.5`."""
    if re.fullmatch(r"-?\d+[.,]\d+", text):
        return text.replace(",", ".").rstrip("0").rstrip(".")
    if re.fullmatch(r"-?\d(\.\d+)?[eE][-+]\d\d?", text):
        return f"{float(text):.15g}"
    return text


def inert(value: object) -> object:
    """A spreadsheet would run text that starts like a formula. Readers ignore the added tab."""
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@"))
    return f"\t{value}" if is_formula and not readings(str(value)) else value


def parse_date(text: str, formats: Collection[str]) -> date | None:
    words = " ".join(re.findall(r"[^\W_]+", _TIME.sub("", text)))
    for spelling in formats:
        try:
            return datetime.strptime(words, spelling).date()
        except ValueError:
            continue
    return None
