"""The invented people of the demo cohort. Each follows from their number and nothing else."""

import math
import re
from dataclasses import dataclass
from functools import cache

import numpy as np

from fedad.errors import DataError
from fedad.seeds import generator

CLASSES = ("CN", "MCI", "AD")
SITES = ("synthetic-A", "synthetic-B", "synthetic-C")


@dataclass(frozen=True)
class _Group:
    people: int
    scans: int
    severity: float  # the mean; people spread around it so that the groups overlap
    age: float
    female: float
    apoe4: float  # the chance for each of the two alleles
    sites: tuple[float, float]  # where the first and the second site's shares end


# The first 260 people have the split-federated paper's 548 scans. Later ones repeat that mix.
_GROUPS = {
    "CN": _Group(90, 182, 0.0, 72.0, 0.56, 0.13, (0.40, 0.76)),
    "MCI": _Group(120, 267, 1.0, 73.5, 0.42, 0.30, (0.45, 0.75)),
    "AD": _Group(50, 99, 2.0, 76.5, 0.48, 0.48, (0.50, 0.78)),
}
_SPREAD = 0.33
_GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Subject:
    number: int
    label: str
    site: str
    visits: int
    age: float
    sex: str
    apoe4: int
    severity: float
    # In years after the last scan: when someone with MCI develops dementia, and when they leave.
    onset: float
    departure: float
    test_noise: tuple[float, ...]

    @property
    def converts(self) -> bool:
        return self.onset <= self.departure

    @property
    def name(self) -> str:
        return f"synthetic-{self.number:05}"


@dataclass(frozen=True)
class DemoScan:
    """Visits are a year apart and count from 1."""

    subject: Subject
    visit: int

    @property
    def name(self) -> str:
        return f"{self.subject.name}_visit-{self.visit}"

    @property
    def age(self) -> float:
        return round(self.subject.age + self.visit - 1, 1)

    @property
    def severity(self) -> float:
        years = self.visit - 1
        disease = self.subject.severity + years * 0.04 * max(self.subject.severity, 0)
        return disease + 0.012 * (self.age - 74)

    @property
    def mmse(self) -> int:
        score = 28.5 - 3.2 * self.severity + self.subject.test_noise[self.visit - 1]
        return min(max(round(score), 0), 30)

    @property
    def follow_up(self) -> float:
        """The years from this scan to dementia, or to the person's last visit without it."""
        person = self.subject
        return person.visits - self.visit + min(person.onset, person.departure)


def subject(number: int) -> Subject:
    block, position = divmod(number - 1, len(_roster()))
    label, rank, visits = _roster()[position]
    group = _GROUPS[label]
    rng = generator("demo", "subject", number)
    place = (block * group.people + rank + 0.5) * _GOLDEN % 1  # even at any size of cohort
    age = min(max(rng.normal(group.age, 6), 55), 92)
    sex = "F" if rng.random() < group.female else "M"
    apoe4 = int(rng.binomial(2, group.apoe4))
    severity = rng.normal(group.severity, _SPREAD)
    log_hazard = 3 * (severity - 1) + 0.6 * (apoe4 - 0.6) + 0.05 * (age - 74)
    return Subject(
        number=number,
        label=label,
        site=SITES[sum(place > end for end in group.sites)],
        visits=visits,
        age=age,
        sex=sex,
        apoe4=apoe4,
        severity=severity,
        onset=0.1 + 3 * rng.weibull(1.5) * math.exp(-log_hazard / 1.5),
        departure=rng.uniform(1, 6),
        test_noise=tuple(rng.normal(0, 1.2, visits)),
    )


def scan(image: str) -> DemoScan:
    """The scan that has this name."""
    found = re.fullmatch(r"synthetic-(?!0{5})(\d{5})_visit-([1-9])", image)
    if not found or int(found[2]) > (owner := subject(int(found[1]))).visits:
        raise DataError(
            f"The demo cohort has no image '{image}'. Its first is synthetic-00001_visit-1"
        )
    return DemoScan(owner, int(found[2]))


@cache
def _roster() -> list[tuple[str, int, int]]:
    """(label, rank within it, visits), interleaved so that any first few keep the proportions."""
    entries = []
    for label, group in _GROUPS.items():
        totals = np.arange(group.people + 1) * group.scans // group.people
        visits = np.diff(totals) + np.resize([0, 1, -1, 1, -1], group.people)
        entries += [(label, rank, int(count)) for rank, count in enumerate(visits)]
    return sorted(entries, key=lambda entry: (entry[1] + 0.5) / _GROUPS[entry[0]].people)
