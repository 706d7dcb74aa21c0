"""The machines and the network for which a round's time is estimated."""

import math
from dataclasses import asdict, dataclass

from fedad.errors import ConfigError


@dataclass(frozen=True)
class Speeds:
    """The defaults stand for an office computer, a server with a GPU, and a fair connection."""

    bandwidth: float = 100  # Mbit/s, of each client's own link, either way
    latency: float = 20  # ms, there and back
    client_speed: float = 200  # GFLOP/s, sustained
    server_speed: float = 20_000

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            numeric = isinstance(value, int | float) and math.isfinite(value)
            if not numeric or value < 0 or (value == 0 and name != "latency"):
                raise ConfigError(f"{name} must be a positive number, not {value!r}")
