"""What a person's dated diagnoses say about a scan: its label, or the time until dementia."""

from collections.abc import Sequence
from typing import NamedTuple

from fedad.data import cells
from fedad.data.manifest import EVENTS

YEAR = 365.25
OTHER_DEMENTIA = "other dementia"

_MCI = {"MCI", "EMCI", "LMCI", "SMCI", "PMCI", "AMCI"}
_DEMENTIA = {"AD", "DEMENTIA", "DEMENTED"}
_OTHER = {OTHER_DEMENTIA.upper(), "FTD", "BVFTD", "DLB", "LBD", "VAD", "PDD"}


class Diagnosis(NamedTuple):
    """`day` counts days from any start that the person's scans share."""

    day: float
    label: str
    where: str

    @property
    def state(self) -> str:
        name = self.label.upper()
        return "MCI" if name in _MCI else "AD" if name in _DEMENTIA else name


class Target(NamedTuple):
    """A scan's label and, for survival, its follow-up in years; or the reason for having none."""

    label: str = ""
    time: str = ""
    reason: str = ""


def label_at(day: float, diagnoses: Sequence[Diagnosis], within_days: int | None) -> Target:
    """The nearest diagnosis. A distant one holds only if those before and after the scan agree."""
    nearest = min(diagnoses, key=lambda one: (abs(one.day - day), one.day))
    if conflict := _conflict(nearest, diagnoses):
        return conflict
    days = round(abs(nearest.day - day))
    if within_days and days > within_days and not _is_enclosed(day, diagnoses):
        reason = f"no diagnosis within data.within_days: the nearest is {days} days away"
        return Target(reason=reason)
    if nearest.label == OTHER_DEMENTIA:
        return Target(reason=f"dementia of another cause than Alzheimer's: {nearest.where}")
    return Target(nearest.label)


def conversion(
    day: float, diagnoses: Sequence[Diagnosis], enrolled: str, within_days: int | None
) -> Target:
    """The years from a scan of someone with MCI to their first dementia, or to their last visit.

    Only what was known on `day` decides who has MCI: the latest diagnosis until then or, if there
    is none yet, the one at enrolment. Dementia of another cause ends the follow-up as censored.
    """
    past = sorted(one for one in diagnoses if one.day <= day)
    future = sorted(one for one in diagnoses if one.day > day)
    if not past and not enrolled:
        return Target(reason="no diagnosis at or before the scan")
    current = past[-1] if past else Diagnosis(day, enrolled, "enrolment")
    if conflict := _conflict(current, past):
        return conflict
    if current.state != "MCI":
        return Target(reason=f"not MCI at the scan: {current.label}")
    if any(one.state in {"AD", *_OTHER} for one in past):
        return Target(reason="dementia before the scan")
    days = round(day - current.day)
    if within_days and days > within_days and not _is_enclosed(day, diagnoses):
        reason = f"no diagnosis within data.within_days: the last is {days} days old"
        return Target(reason=reason)
    if not future:
        return Target(reason="no diagnosis after the scan")
    end = next((one for one in future if one.state in {"AD", *_OTHER}), future[-1])
    if conflict := _conflict(end, future):
        return conflict
    return Target(EVENTS[end.state == "AD"], cells.as_text(round((end.day - day) / YEAR, 4)))


def _conflict(chosen: Diagnosis, diagnoses: Sequence[Diagnosis]) -> Target | None:
    same_day = [one for one in diagnoses if one.day == chosen.day]
    if len({one.state for one in same_day}) < 2:
        return None
    listed = "; ".join(f"{one.label} in {one.where}" for one in same_day)
    return Target(reason=f"conflicting diagnoses: {listed}")


def _is_enclosed(day: float, diagnoses: Sequence[Diagnosis]) -> bool:
    before = max((one for one in diagnoses if one.day <= day), default=None)
    after = min((one for one in diagnoses if one.day > day), default=None)
    return bool(before and after and before.state == after.state)
