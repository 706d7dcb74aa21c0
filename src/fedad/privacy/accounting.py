"""How a run's budget is divided among its releases. Opacus does the accounting."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any

from fedad.data.holdout import ROLES
from fedad.objectives import Objective
from fedad.privacy.journal import Spent
from fedad.training.recipe import Recipe

SEARCH_STEPS = 20
CENTERING_STEPS = 3
# Shares of 1 / noise ** 2, which adds up over Gaussian releases. Learning gets the rest.
_SHARES = {"count": 0.01, "table": 0.2, "targets": 0.06, "features": 0.08}
_KINDS_SHARE = 0.3  # of the table's or the targets' share; their search gets the rest
_LARGEST_FOR_PRV = 50  # beyond this its grid overflows, and the looser Rényi accountant serves

History = tuple[tuple[float, float, int], ...]  # Opacus's (noise multiplier, sample rate, steps)


@dataclass(frozen=True)
class Release:
    """A noisy sum over the people of one `role`, which a client sends at most `steps` times.

    The noise's standard deviation is `noise_multiplier` times the bound on one person's part.
    """

    role: str
    noise_multiplier: float
    steps: int = 1
    sample_rate: float = 1.0


@dataclass(frozen=True)
class Plan:
    """Every release of a run, by name. Each site works it out from the settings alone.

    A person has one role, so training, validation and test people each get the whole budget.
    """

    releases: dict[str, Release]
    delta: float

    @classmethod
    def of(cls, recipe: Recipe, objective: Objective) -> "Plan":
        privacy, backbone, rounds = recipe.privacy, recipe.model.backbone, recipe.rounds
        assert privacy.epsilon is not None
        epsilon, delta = privacy.epsilon, privacy.delta
        whole = _least_noise(lambda noise: ((noise, 1.0, 1),), epsilon, delta)

        def part(share: float, steps: int = 1, role: str = "train") -> Release:
            return Release(role, whole * math.sqrt(steps / share), steps)

        releases = {"count": part(_SHARES["count"])}
        for source, needed in (("table", backbone.reads_table), ("targets", objective.scaled)):
            if needed:
                share = _SHARES[source]
                releases[f"{source}-kinds"] = part(share * _KINDS_SHARE)
                releases[f"{source}-search"] = part(share * (1 - _KINDS_SHARE), SEARCH_STEPS)
        if backbone.networks and backbone.standardize:
            releases["features"] = part(_SHARES["features"], CENTERING_STEPS)

        setup = _history(list(releases.values()))
        rest = 1 - (whole / setup[0][0]) ** 2
        if recipe.is_closed_form:
            releases["products"] = part(rest)
        else:
            steps, rate = rounds.rounds * steps_per_round(recipe), privacy.sample_rate
            releases["gradients"] = part(rest, steps)
            if rate < 1:
                noise = _least_noise(lambda noise: (*setup, (noise, rate, steps)), epsilon, delta)
                releases["gradients"] = Release("train", noise, steps, rate)
        releases["val"] = part(1, rounds.rounds if validates_each_round(recipe) else 1, "val")
        releases["test"] = part(1, role="test")
        return cls(releases, delta)

    def release(self, name: str, step: int) -> Release:
        """The terms of a release's `step`, counted from 0. One outside the plan is refused."""
        if name not in self.releases or not 0 <= step < self.releases[name].steps:
            raise Spent(f"The privacy budget does not cover {name}, step {step + 1}.")
        return self.releases[name]

    def epsilon(self) -> float:
        """What the run costs the person whom it costs most, as Opacus bounds it."""
        roles = ([r for r in self.releases.values() if r.role == role] for role in ROLES)
        return max(_epsilon(_history(own), self.delta) for own in roles)

    def facts(self) -> dict[str, Any]:
        """The `privacy` entry of result.json, from which anybody can redo the accounting."""
        return {
            "unit": "person",
            "epsilon": self.epsilon(),
            "delta": self.delta,
            "releases": {name: asdict(release) for name, release in self.releases.items()},
        }


def steps_per_round(recipe: Recipe) -> int:
    """It depends on the settings alone, since a count of steps would give a client's size away."""
    return recipe.batches.local_epochs * round(1 / recipe.privacy.sample_rate)


def validates_each_round(recipe: Recipe) -> bool:
    """Otherwise the validation people's whole budget goes into scoring the last round."""
    return recipe.rounds.patience is not None and not recipe.is_closed_form


def _history(releases: Sequence[Release]) -> History:
    """Releases that sample nobody out are together exactly one Gaussian mechanism."""
    precision = sum(r.steps / r.noise_multiplier**2 for r in releases if r.sample_rate == 1)
    sampled = [(r.noise_multiplier, r.sample_rate, r.steps) for r in releases if r.sample_rate < 1]
    return ((precision**-0.5, 1.0, 1), *sampled)


def _least_noise(history: Callable[[float], History], epsilon: float, delta: float) -> float:
    """The noise multiplier, to about 0.1 %, at which `history` costs no more than `epsilon`."""

    def suffices(noise: float) -> bool:
        return _epsilon(history(noise), delta) <= epsilon

    high = 1.0
    while not suffices(high):
        high *= 2
    while suffices(high / 2):
        high /= 2
    low = high / 2
    for _ in range(9):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high * 1.0001  # so that rounding in the shares never tips the total over


@cache
def _epsilon(history: History, delta: float) -> float:
    from opacus.accountants import PRVAccountant, RDPAccountant

    with warnings.catch_warnings(action="ignore"):  # about log(0) at a sample rate of 1
        rough, exact = RDPAccountant(), PRVAccountant()
        rough.history = exact.history = list(history)
        bound = float(rough.get_epsilon(delta))
        if bound > _LARGEST_FOR_PRV:
            return bound
        largest = min(bound, 10 * sum(q * math.sqrt(n) / noise for noise, q, n in history))
        return max(0.0, float(exact.get_epsilon(delta, eps_error=max(largest, 0.01) / 300)))
