"""What the benchmark's processes tell each other."""

from typing import Any

from msgspec import Struct


class Job(Struct):
    """One case, as every contender gets it."""

    folder: str
    overrides: list[str]
    samples: list[int]  # of each client in a round, after oversampling
    rounds: int
    warm_up: int
    # Filled in by `workload.prepare`:
    settings: dict[str, Any] = {}
    precision: str = ""
    flops: float = 0.0  # of a round, with its validation

    @property
    def short_warm_up(self) -> bool:
        """On a CPU, where rounds are long, one client can show a peer every shape of batch."""
        images = bool(self.settings["backbone"]["networks"])
        return images and self.settings["device"] == "cpu" and len(set(self.samples)) == 1


class Machine(Struct):
    description: str
    matrix_rates: dict[str, float]  # FLOP/s, by precision


class Round(Struct):
    ended: float = 0.0
    samples: int = 0
    steps: int = 0
    evaluated: int = 0
    turns: list[float] = []  # each client's seconds
    parts: dict[str, float] = {}  # seconds spent on other things than the network


class Outcome(Struct):
    """What one contender did in one process. `rounds` includes the warm-up."""

    rounds: list[Round]
    parameters: int
    precision: str
    memory: int = 0  # peak bytes
    gpu_memory: int = 0
