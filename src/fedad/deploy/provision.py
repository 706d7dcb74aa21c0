"""Making a consortium's kits, and later more, with FLARE's own provisioner."""

import logging
import os
import re
import tempfile
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
from cryptography.hazmat.primitives.serialization import (
    BestAvailableEncryption,
    Encoding,
    NoEncryption,
    PrivateFormat,
    load_pem_private_key,
)
from msgspec.structs import replace
from nvflare.lighter.constants import CtxKey
from nvflare.lighter.entity import Participant, Project
from nvflare.lighter.impl.cert import CertBuilder
from nvflare.lighter.impl.static_file import StaticFileBuilder
from nvflare.lighter.impl.workspace import WorkspaceBuilder
from nvflare.lighter.provisioner import Provisioner

from fedad.deploy.kit import ADMIN, CARD, Card, Kit, certified_name
from fedad.errors import ConfigError, RunError

AUTHORITY = "root-key.json"
PASSPHRASE = "FEDAD_ROOT_PASSPHRASE"  # the variable whose value, if any, encrypts the root key

_MOST_SITES = 100  # FLARE's limit


class Authority(msgspec.Struct, frozen=True):
    """What the organiser keeps, to make more kits. The root's certificate and key are in PEM."""

    host: str
    port: int
    sites: tuple[str, ...]
    certificate: str
    key: str


def provision(folder: Path, host: str, port: int, sites: Sequence[str]) -> None:
    """Write the kits `server`, `admin` and one per site, and the file with the root key."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigError(f"{folder} is not an empty folder, and new kits never replace old ones")
    if not 0 < port < 2**16:
        raise ConfigError("--port must be from 1 to 65535")
    _check_names(sites)
    names = [("server", host), ("admin", ADMIN), *(("site", site) for site in sites)]
    cards = [Card(role, name, host, port, tuple(sorted(sites))) for role, name in names]
    certificate, key = _make_kits(folder, cards)
    passphrase = _passphrase()
    encryption = BestAvailableEncryption(passphrase) if passphrase else NoEncryption()
    texts = (
        certificate.public_bytes(Encoding.PEM).decode(),
        key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, encryption).decode(),
    )
    _write_privately(folder / AUTHORITY, Authority(host, port, cards[0].sites, *texts))


def add_kits(folder: Path, sites: Sequence[str]) -> None:
    """Write a kit for each new site, signed with the root key that `provision` left in `folder`."""
    path = folder / AUTHORITY
    try:
        authority = msgspec.json.decode(path.read_bytes(), type=Authority)
        certificate = x509.load_pem_x509_certificate(authority.certificate.encode())
    except FileNotFoundError:
        raise ConfigError(
            f"{folder} is no kit, and has no {AUTHORITY}, the root key that `fedad deploy "
            "provision` leaves beside the kits. fedad 0.1.0 kept none: its kits still work, but "
            "adding a site takes a new `provision` for everybody, once"
        ) from None
    except (msgspec.DecodeError, ValueError) as error:
        raise ConfigError(f"{path} is damaged ({error})") from None
    try:
        encrypted = "ENCRYPTED" in authority.key.partition("\n")[0]
        key = load_pem_private_key(authority.key.encode(), _passphrase() if encrypted else None)
    except (TypeError, ValueError):
        raise ConfigError(f"Cannot open the key in {path}: check {PASSPHRASE}") from None
    if certificate.not_valid_after_utc < datetime.now(UTC):
        raise ConfigError("The consortium's certificates have expired: run `provision` again")
    _check_names([*authority.sites, *sites])
    if taken := [site for site in sites if (folder / site).exists()]:
        raise ConfigError(f"{folder / taken[0]} exists, and new kits never replace old ones")
    members = tuple(sorted([*authority.sites, *sites]))
    host, port, alone = authority.host, authority.port, len(sites) == 1
    cards = [Card("site", site, host, port, members, joined_alone=alone) for site in sites]
    _make_kits(folder, cards, authority.certificate.encode(), key)
    _write_privately(path, replace(authority, sites=members))


def admit(folder: Path, sites: Sequence[str]) -> Card:
    """Enter new sites in the list of the kit in `folder`, and return its card. Its keys stay."""
    card = Kit.open(folder).card
    members = sorted({*card.sites, *sites})
    _check_names(members)
    card = replace(card, sites=tuple(members))
    _write_privately(folder / CARD, card)
    return card


def _make_kits(
    folder: Path, cards: Sequence[Card], root: bytes | None = None, root_key: object = None
) -> tuple[x509.Certificate, RSAPrivateKey]:
    """Returns the root's certificate and key, which are new unless given."""
    project = Project("fedad", "A consortium", serialized_root_cert=root, root_private_key=root_key)
    host, port = cards[0].host, cards[0].port
    try:
        project.add_participant(Participant("server", host, "fedad", {"fed_learn_port": port}))
    except ValueError as error:
        raise ConfigError(f"--server must be a host name or an IPv4 address: {error}") from None
    project.add_participant(Participant("admin", ADMIN, "fedad", {"role": "lead"}))
    for card in cards:
        if card.role == "site":
            project.add_participant(Participant("client", certified_name(card.name), "fedad"))
    builders = [WorkspaceBuilder(), StaticFileBuilder(config_folder="config"), CertBuilder()]
    folder.mkdir(parents=True, exist_ok=True)
    # Not in the system's temporary folder, since FLARE writes the root key there unencrypted.
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as scratch:
        made = Provisioner(scratch, builders).provision(project, logger=logging.getLogger(__name__))
        if made.get(CtxKey.BUILD_ERROR):
            raise RunError(f"FLARE could not make the kits: {made[CtxKey.ERRORS]}")
        for card in cards:
            is_site = card.role == "site"
            source = certified_name(card.name) if is_site else card.name
            kit = Path(made[CtxKey.CURRENT_PROD_DIR]) / source
            kit.chmod(0o700)
            _write_privately(kit / CARD, card)
            for script in kit.glob("startup/*.sh"):  # they would start FLARE unrestricted
                script.unlink()
            kit.rename(folder / (card.name if is_site else card.role))
    return made[CtxKey.ROOT_CERT], made[CtxKey.ROOT_PRI_KEY]


def _passphrase() -> bytes | None:
    return os.environb.get(PASSPHRASE.encode()) or None


def _write_privately(path: Path, content: msgspec.Struct) -> None:
    """All or nothing, and for no other user to read at any moment."""
    with tempfile.NamedTemporaryFile(prefix=".partial-", dir=path.parent, delete=False) as file:
        file.write(msgspec.json.format(msgspec.json.encode(content)))
    Path(file.name).replace(path)


def _check_names(sites: Sequence[str]) -> None:
    if not 2 <= len(sites) <= _MOST_SITES:
        raise ConfigError(f"A consortium has 2 to {_MOST_SITES} sites, not {len(sites)}")
    taken = {"server", "admin"}
    for site in sites:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,49}", site):
            raise ConfigError(f"'{site}': a site's name has up to 50 letters, digits, - and _")
        if site.lower() in taken:
            raise ConfigError(f"The name {site} is taken by another kit")
        taken.add(site.lower())
