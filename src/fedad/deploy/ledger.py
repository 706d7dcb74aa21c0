"""A deployed site's record of what its runs have cost, and its lifetime budget."""

import math
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from filelock import FileLock
from msgspec import Struct

from fedad.errors import ConfigError, DataError
from fedad.files import atomic


class Entry(Struct, frozen=True):
    """One run's whole budget. `ticket` tells a resumed run from a new one of the same name."""

    run: str
    ticket: str
    epsilon: float
    delta: float
    date: str = msgspec.field(default_factory=lambda: f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC")


class OverBudget(ConfigError):
    """Its message holds only settings and totals."""


class Ledger:
    """Epsilons and deltas are simply added, which holds however each job was chosen.

    Without a `budget`, it only keeps the record.
    """

    def __init__(self, path: Path, budget: float | None = None, budget_delta: float = 1.0) -> None:
        self.path, self.budget, self.budget_delta = path, budget, budget_delta

    def entries(self) -> list[Entry]:
        if not self.path.exists():
            return []
        try:
            return msgspec.json.decode(self.path.read_bytes(), type=list[Entry])
        except (OSError, msgspec.DecodeError) as error:
            raise DataError(f"The ledger {self.path} is damaged, so restore it: {error}") from None

    def spent(self) -> tuple[float, float]:
        """Epsilon and delta."""
        entries = self.entries()
        return math.fsum(e.epsilon for e in entries), math.fsum(e.delta for e in entries)

    def check(self, entry: Entry) -> None:
        """Refuse a run that the budget cannot pay for. One that has paid already may go on."""
        if self.budget is None or self._has(entry):
            return
        for name, spent, cost, budget in zip(
            ("epsilon", "delta"),
            self.spent(),
            (entry.epsilon, entry.delta),
            (self.budget, self.budget_delta),
            strict=True,
        ):
            if spent + cost > budget * (1 + 1e-12):
                raise OverBudget(
                    f"it costs {name} {cost:g}, and the site has spent {spent:g} of its lifetime "
                    f"budget of {budget:g}"
                )

    def charge(self, entry: Entry) -> None:
        """Record the cost on disk. Call it before the run's first release."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{self.path}.lock"):
            self.check(entry)
            if not self._has(entry):
                encoded = msgspec.json.encode([*self.entries(), entry])
                with atomic(self.path) as scratch:
                    scratch.write_bytes(msgspec.json.format(encoded) + b"\n")

    def _has(self, entry: Entry) -> bool:
        return any(msgspec.structs.replace(e, date=entry.date) == entry for e in self.entries())
