"""What a consortium runs: an ordinary configuration, less all that belongs to one machine."""

from collections.abc import Sequence
from typing import Literal, Self

from msgspec import Struct
from msgspec.structs import replace

from fedad.config import Config, load, typed_keys
from fedad.errors import ConfigError


class Job(Struct, frozen=True):
    """`quorum` is the fewest sites to go on with. `timeout` is how long a site may be silent.

    A site's position in `sites` seeds its training.
    """

    config: Config
    sites: tuple[str, ...]
    quorum: int
    timeout: float
    format: Literal[1] = 1

    @classmethod
    def of(cls, config: Config, sites: Sequence[str], quorum: int | None, timeout: float) -> Self:
        quorum = len(sites) if quorum is None else quorum
        if not 1 <= quorum <= len(sites):
            raise ConfigError(f"--quorum must be from 1 to the number of sites, {len(sites)}")
        if quorum < len(sites) and config.splitfed == "v2":
            raise ConfigError(
                "--quorum needs splitfed=v1: a lost site's last batches cannot be taken out of "
                "a shared server half"
            )
        if not 1 <= timeout <= 86_400:
            raise ConfigError("--timeout must be from 1 to 86400 seconds")
        data = replace(config.data, root=None, table=None)
        shared = replace(
            config, data=data, clients=len(sites), device="auto", output_dir="", cache_dir=None
        )
        return cls(shared, tuple(sites), quorum, timeout)


def configure(overrides: Sequence[str]) -> Config:
    """As for `fedad train`, but only the command line can name a cut or give labels away."""
    typed = typed_keys(overrides)
    if "partition" not in typed:
        overrides = ["partition=site", *overrides]
    config = load(overrides if "split" in typed else ["split=none", *overrides])
    if config.partition.name != "site":
        raise ConfigError("A deployment's clients are its sites: use partition=site")
    if config.setting != "federated":
        raise ConfigError(
            f"setting={config.setting} cannot be deployed. A site that trains alone can use "
            "`fedad train`"
        )
    return config if "u_shaped" in typed else replace(config, u_shaped=config.split != "none")


def exposure(config: Config) -> str:
    """What a job takes from the sites, in a line."""
    if config.split == "none":
        return "Unsplit: sites send model updates and counts."
    sent = "gradients, which reveal its label" if config.u_shaped else "label"
    shape = "U-shaped" if config.u_shaped else "labels at the server"
    return f"Cut after {config.split}, {shape}: sites also send each scan's activations and {sent}."
