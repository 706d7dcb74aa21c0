"""What a consortium runs: an ordinary configuration, less all that belongs to one machine."""

import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from typing import Literal, Self

from msgspec import Struct
from msgspec.structs import replace

from fedad import __version__, plugins
from fedad.config import Config, identity, load, typed_keys
from fedad.errors import ConfigError


class Refusal(ConfigError):
    """A machine will not run a job. Its text quotes settings and no data, so a site may send it."""


class DeployedJob(Struct, frozen=True):
    """One run, as the server and every site are told of it.

    Attributes:
        sites: The kits' names. A training site's position seeds its batches.
        quorum: The fewest sites to go on with.
        timeout: For how many seconds a site may be silent.
        unmasked: Why the server must see each site's own values. Empty for secure aggregation.
        imaging: The imaging centre of a vertical job. `sites` is then the clinic alone.
        code: A hash of fedad's computing code, and of the user's code that `config` names.
    """

    config: Config
    sites: tuple[str, ...]
    quorum: int
    timeout: float
    unmasked: tuple[str, ...]
    code: str
    imaging: str | None = None
    version: str = __version__
    format: Literal[2] = 2

    @classmethod
    def of(
        cls,
        config: Config,
        sites: Sequence[str],
        quorum: int | None = None,
        timeout: float = 300,
        unmasked: bool = False,
        imaging: str | None = None,
    ) -> Self:
        """The job for the user's own `config`. `unmasked` gives up masks that it could keep."""
        if imaging or config.setting == "vertical":
            sites = [_clinic(config, sites, imaging)]
        quorum = len(sites) if quorum is None else quorum
        if not 1 <= quorum <= len(sites):
            raise ConfigError(f"--quorum must be from 1 to the number of sites, {len(sites)}")
        if quorum < len(sites) and config.splitfed == "v2":
            raise ConfigError(
                "--quorum needs splitfed=v1: a lost site's last batches cannot be taken out of "
                "a shared server half"
            )
        if config.withhold:
            raise ConfigError(
                "withhold is for simulations. A site without an input starts with "
                "data.columns.image=null or 'data.features=[]'"
            )
        if not 1 <= timeout <= 86_400:
            raise ConfigError("--timeout must be from 1 to 86400 seconds")
        test_site = None if config.test_site is None else _find(config.test_site, sites)
        trainers = len(set(sites) - {test_site})
        reasons = {
            "--unmasked": unmasked,
            "--quorum": quorum < len(sites),
            f"fraction={config.fraction}": config.fraction < 1,
            "setting=vertical" if imaging else "a single training site": trainers == 1,
        }
        shared = replace(
            config,
            data=replace(config.data, root=None, table=None, target=None, args={}),
            clients=trainers,
            test_site=test_site,
            roles_from=None,
            device="auto",
            output_dir="",
            cache_dir=None,
        )
        if objects := plugins.unimportable(identity(shared)):
            raise ConfigError(
                f"{', '.join(objects)}: a job needs code in a module that sites import"
            )
        why = tuple(reason for reason, holds in reasons.items() if holds)
        return cls(shared, tuple(sites), quorum, timeout, why, _code_digest(shared), imaging)

    @property
    def masked(self) -> bool:
        return not self.unmasked

    @property
    def members(self) -> tuple[str, ...]:
        """Every kit that takes part."""
        return (*self.sites, self.imaging) if self.imaging else self.sites

    @property
    def trainers(self) -> tuple[str, ...]:
        return tuple(site for site in self.sites if site != self.config.test_site)

    def require_known_code(self, allow: Collection[str]) -> None:
        """Refuse code that this machine has not allowed, before importing it, or that differs."""
        if self.version != __version__:
            raise Refusal(
                f"the job is for fedad {self.version}, and this machine has {__version__}"
            )
        try:
            plugins.require_allowed(identity(self.config), allow)
        except ConfigError as error:
            raise Refusal(str(error)) from None
        if self.code != _code_digest(self.config):
            named = ", ".join(["fedad", *plugins.user_targets(identity(self.config)).values()])
            raise Refusal(f"its code is not the same as the submitter's ({named})")

    def disclosures(self) -> Iterator[str]:
        """What the job takes from the sites, in a sentence or three."""
        config = self.config
        if self.imaging:
            yield (
                f"Vertical: {self.imaging} sends {self.sites[0]} the image branch's outputs, and "
                "gets back gradients, which reveal the training labels. The server can read "
                f"neither, and sees the counts and scores of {self.sites[0]}."
            )
        elif self.masked:
            yield "Masked: the server sees updates and counts only as sums over all the sites."
        else:
            why = " and ".join(self.unmasked)
            yield f"Unmasked, because of {why}: the server sees each site's update and counts."
        if (epsilon := config.privacy.epsilon) is not None:
            yield (
                f"Private: each site adds noise to all of those, for epsilon {epsilon:g} and "
                f"delta {config.privacy.delta:g} a person."
            )
        if config.test_site is not None:
            yield f"Site {config.test_site} only tests, so the test scores are its own."
        if config.split != "none":
            sent = "gradients, which reveal its label" if config.u_shaped else "label"
            shape = "U-shaped" if config.u_shaped else "labels at the server"
            yield (
                f"Cut after {config.split}, {shape}: sites also send each scan's activations "
                f"and {sent}, unmasked."
            )


def configure(overrides: Sequence[str]) -> Config:
    """As for `fedad train`, but only the command line can name a cut or give labels away."""
    typed = typed_keys(overrides)
    if "partition" not in typed:
        overrides = ["partition=site", *overrides]
    config = load(overrides if "split" in typed else ["split=none", *overrides])
    if config.partition.name != "site":
        raise ConfigError("A deployment's clients are its sites: use partition=site")
    if config.setting == "vertical":
        return config if "oversample" in typed else replace(config, oversample=False)
    if config.setting != "federated":
        raise ConfigError(
            f"setting={config.setting} cannot be deployed. A site that trains alone can use "
            "`fedad train`"
        )
    return config if "u_shaped" in typed else replace(config, u_shaped=config.split != "none")


def kit_name(site: str) -> str:
    """A site's name in what a certificate allows: without accents, other letters in Punycode."""
    bare = "".join(c for c in unicodedata.normalize("NFKD", site) if not unicodedata.combining(c))
    return re.sub(r"[^\w-]+", "-", bare).encode("punycode").decode().strip("-_")[:50]


def _clinic(config: Config, sites: Sequence[str], imaging: str | None) -> str:
    if config.setting != "vertical":
        raise ConfigError("--images-at is for setting=vertical")
    if imaging not in sites or len(sites) != 2:
        raise ConfigError(
            "setting=vertical takes two sites, one of which has the images: add "
            "--sites CLINIC,CENTRE --images-at CENTRE"
        )
    if config.oversample:
        raise ConfigError(
            "setting=vertical cannot be deployed with oversample=true: its repeats would show the "
            "imaging centre who has a rare label"
        )
    if config.test_site is not None:
        raise ConfigError("setting=vertical cannot be deployed with test_site: it has one clinic")
    return next(site for site in sites if site != imaging)


def _find(test_site: str, sites: Sequence[str]) -> str:
    found = [site for site in sites if site.casefold() == kit_name(test_site).casefold()]
    if not found:
        raise ConfigError(f"test_site={test_site} is not one of the sites: {', '.join(sites)}")
    if len(sites) == 1:
        raise ConfigError(f"test_site={test_site} is the only site, so nobody is left to train")
    return found[0]


def _code_digest(config: Config) -> str:
    from fedad import provenance  # only here, as it imports torch

    return provenance.code_digest(config)
