"""The order of a person's BIDS sessions, and which of a session's scans to use."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations

from fedad.data import cells
from fedad.data.sources.timeline import YEAR

_FIRST = re.compile(r"bl|sc|test|(base|screen|pre|initial|first)\D*")
_UNITS = {"d|days?": 1, "wks?|weeks?": 7, "m|mos?|mths?|months?": YEAR / 12, "y|yrs?|years?": YEAR}
_CONTRAST = re.compile(
    r"_ce-(?!(no|non|none|pre|native|plain|false|(un)?corrected)(contrast|gad|gd)?_)|"
    r"_acq-(ce_|(?!no|pre|un)[a-z\d]*(gad|gd_|postcon|contrast))",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Clock:
    """When each session took place: in days if `is_real`, and otherwise only in order."""

    times: Mapping[str, float]
    is_real: bool

    def order(self, session: str) -> tuple[bool, float, str]:
        return session not in self.times, self.times.get(session, 0), session

    def since_baseline(self, session: str) -> float | None:
        """In days, by the session's name or else counted from the person's first session."""
        if (days := _named_span(session)) is None and self.is_real and session in self.times:
            return self.times[session] - min(self.times.values())
        return days


def clock(
    sessions: Collection[str], dates: Mapping[str, float], ages: Mapping[str, float]
) -> Clock:
    """By dates, else by names such as `6mo` and `M024`, else by age, else by numbers in the names.

    The first that covers the most sessions wins, unless it contradicts the dates.
    """
    dated = {name: day for name in sessions if (day := dates.get(name) or _named_date(name))}
    spans = {name: days for name in sessions if (days := _named_span(name)) is not None}
    aged = {name: ages[name] * YEAR for name in sessions if name in ages}
    ranks = {name: rank for name in sessions if (rank := _named_rank(name)) is not None}
    # Anonymised dates can all be the same, and so can ages in whole years.
    dated, aged = (own if len(set(own.values())) == len(own) else {} for own in (dated, aged))
    spans = spans if re.search(r"\d", "".join(spans)) else {}
    clocks = [Clock(dated, True), Clock(spans, True), Clock(aged, True), Clock(ranks, False)]

    def agrees(other: Clock) -> bool:
        pairs = combinations(dated.keys() & other.times.keys(), 2)
        return all((dated[a] - dated[b]) * (other.times[a] - other.times[b]) >= 0 for a, b in pairs)

    return max(filter(agrees, clocks), key=lambda one: len(one.times))


def has_contrast(name: str) -> bool:
    return bool(_CONTRAST.search(name))


def rank(names: Collection[str], allow_contrast: bool) -> Iterator[tuple[str, str]]:
    """Each file's name and why it cannot be used, if it cannot. The best comes first."""

    def fault(name: str) -> str:
        if "_chunk-" in name:
            return "only a chunk of a scan"
        if re.search(r"_part-(?!mag)", name):
            return "not a magnitude image"
        return "contrast-enhanced" if has_contrast(name) and not allow_contrast else ""

    def preference(name: str) -> tuple[bool, bool, int, int, str]:
        """Corrected for distortion, then the first run, then the plainest name."""
        run = re.search(r"_run-(\d+)", name)
        is_uncorrected = bool(re.search(r"_(rec|acq)-(nd|[a-zA-Z\d]*ND)_", name))
        return bool(fault(name)), is_uncorrected, max(int(run[1]), 1) if run else 1, len(name), name

    return ((name, fault(name)) for name in sorted(names, key=preference))


def _named_date(session: str) -> float | None:
    day = cells.parse_date(session, ["%Y%m%d"]) if re.fullmatch(r"\d{8}", session) else None
    return day.toordinal() if day else None


def _named_span(session: str) -> float | None:
    """The days since baseline."""
    for unit, days in _UNITS.items():
        if found := re.fullmatch(rf"\D*(\d+)(?:{unit})(?:fu|followup)?|(?:{unit})(\d+)", session):
            return int(found[1] or found[2]) * days
    if _FIRST.fullmatch(session):
        return -1 if session.startswith("sc") else 0
    return None


def _named_rank(session: str) -> float | None:
    if (span := _named_span(session)) is not None and not _FIRST.fullmatch(session):
        return span
    if _FIRST.fullmatch(session):
        return -2 if session.startswith("sc") else -1
    return int(number[0]) if (number := re.search(r"\d+", session)) else None
