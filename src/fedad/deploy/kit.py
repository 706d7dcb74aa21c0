"""A kit: one party's certificate and FLARE settings, and the process that it starts."""

import os
import socket
import ssl
import sys
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

import msgspec

from fedad.console import say
from fedad.deploy.machine import VARIABLE, MachineSettings
from fedad.deploy.package import PREFIX
from fedad.deploy.restrictions import restrict
from fedad.errors import ConfigError, RunError

if TYPE_CHECKING:
    from fedad.deploy.masking import Identity

CARD = "fedad.json"
ADMIN = "admin@fedad.invalid"

_SECONDS_TO_CONNECT = 10
# FLARE's threads outlive a KeyboardInterrupt, so Ctrl-C gets its plain meaning back. A job's
# process ends by itself once its parent is gone.
_LAUNCH = (
    "import runpy, signal; signal.signal(signal.SIGINT, signal.SIG_DFL); "
    "runpy.run_module('nvflare.private.fed.app.{0}.{0}_train', run_name='__main__')"
)


def certified_name(site: str) -> str:
    """A site's name in its certificate."""
    return PREFIX + site


class Card(msgspec.Struct, frozen=True):
    """`sites` is the consortium as the kit's owner knows it."""

    role: str
    name: str
    host: str
    port: int
    sites: tuple[str, ...]
    joined_alone: bool = False  # the only site added, so that sums without it may exist
    format: Literal[1] = 1


@dataclass(frozen=True)
class Kit:
    path: Path
    card: Card

    @classmethod
    def open(cls, path: Path, role: str | None = None) -> Self:
        try:
            card = msgspec.json.decode((path / CARD).read_bytes(), type=Card)
        except (OSError, msgspec.DecodeError):
            raise ConfigError(f"{path} is not a kit made by `fedad deploy provision`") from None
        if role and card.role != role:
            raise ConfigError(f"{path} is the {card.role}'s kit, and this needs the {role}'s")
        return cls(path.resolve(), card)

    @property
    def address(self) -> str:
        return f"{self.card.host}:{self.card.port}"

    def known(self, option: str, sites: Collection[str]) -> list[str]:
        """The sites that an option names, in order. Each must be one of the consortium's."""
        if unknown := sorted(set(sites) - set(self.card.sites)):
            raise ConfigError(
                f"{option}: {unknown[0]} is none of {', '.join(self.card.sites)}. If it has joined "
                f"since, run `fedad deploy add-site {self.path} --sites {','.join(unknown)}`"
            )
        return sorted(set(sites))

    def identity(self) -> "Identity":
        """What a site signs its masking keys with, and checks the others' against."""
        from fedad.deploy.masking import Identity  # only here, as it imports torch

        files = ("client.key", "client.crt", "rootCA.pem")
        return Identity.from_pem(*((self.path / "startup" / name).read_bytes() for name in files))

    def prepare(self, machine: MachineSettings) -> tuple[list[str], dict[str, str]]:
        """Make the kit ready, and return the words and the environment of FLARE's process."""
        places = (machine.output_dir, machine.cache_dir, machine.data.root, machine.data.table)
        for place in filter(None, (*places, machine.working_dir, machine.consent.ledger)):
            if Path(place).resolve().is_relative_to(self.path):
                raise ConfigError(
                    f"{place} lies inside the kit, where FLARE reads and writes for the server. "
                    "Start from another folder, and keep data and results outside the kit"
                )
        restrict(self.path, self.card.role == "server")
        kind = "server" if self.card.role == "server" else "client"
        words = [sys.executable, "-u", "-c", _LAUNCH.format(kind)]
        words += ["-m", str(self.path), "-s", f"fed_{kind}.json", "--set", "secure_train=true"]
        words += ["org=fedad", "config_folder=config"]
        if kind == "client":
            words.append(f"uid={certified_name(self.card.name)}")
        return words, os.environ | {
            VARIABLE: msgspec.json.encode(machine).decode(),
            # Or a finished job waits 15 minutes for a lost site to sign off.
            "NVFLARE_CLIENT_OUTCOME_WAIT_TIMEOUT": "5",
        }

    def await_server(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        if not self.reaches_server():
            say(f"Waiting for the server at {self.address}.")
            while not self.reaches_server():
                if time.monotonic() > deadline:
                    raise RunError(
                        f"No server answers at {self.address} after {seconds:g} seconds."
                    )
                time.sleep(1)

    def server_has_stopped(self) -> bool:
        """Whether its machine answers that nothing listens. Silence may be the network's fault."""
        try:
            socket.create_connection((self.card.host, self.card.port), _SECONDS_TO_CONNECT).close()
        except OSError as error:
            return isinstance(error, ConnectionRefusedError)
        return False

    def reaches_server(self) -> bool:
        """Whether the server is up. FLARE would retry a foreign kit without saying why it fails."""
        startup = self.path / "startup"
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False  # FLARE checks the server's name once connected
        context.load_verify_locations(startup / "rootCA.pem")
        context.load_cert_chain(startup / "client.crt", startup / "client.key")
        try:
            plain = socket.create_connection((self.card.host, self.card.port), _SECONDS_TO_CONNECT)
        except OSError:
            return False
        try:
            with plain, context.wrap_socket(plain) as secure:
                # Under TLS 1.3 a server's refusal shows only on the first read.
                secure.sendall(b"HEAD / HTTP/1.0\r\n\r\n")
                if secure.recv(1):
                    return True
            reason = "it closed the connection"
        except TimeoutError:
            return False
        except OSError as error:
            reason = getattr(error, "verify_message", None) or error.strerror or str(error)
        raise ConfigError(
            f"The server at {self.address} and the kit {self.path} do not accept each other "
            f"({reason}). All kits must come from one `fedad deploy provision`, within 360 days"
        )
