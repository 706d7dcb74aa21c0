"""Making a consortium's kits, with FLARE's own provisioner."""

import logging
import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import msgspec
from nvflare.lighter.constants import CtxKey
from nvflare.lighter.entity import Participant, Project
from nvflare.lighter.impl.cert import CertBuilder
from nvflare.lighter.impl.static_file import StaticFileBuilder
from nvflare.lighter.impl.workspace import WorkspaceBuilder
from nvflare.lighter.provisioner import Provisioner

from fedad.deploy import package
from fedad.deploy.kit import ADMIN, CARD, Card
from fedad.errors import ConfigError, RunError

_MOST_SITES = 100  # FLARE's limit


def provision(folder: Path, host: str, port: int, sites: Sequence[str]) -> None:
    """Write `server`, `admin` and a kit per site. The key that signed them is not kept."""
    _check(folder, port, sites)
    try:
        project = Project("fedad", "A fedad consortium")
        project.add_participant(Participant("server", host, "fedad", {"fed_learn_port": port}))
        project.add_participant(Participant("admin", ADMIN, "fedad", {"role": "lead"}))
        for site in sites:
            project.add_participant(Participant("client", package.PREFIX + site, "fedad"))
    except ValueError as error:
        raise ConfigError(f"--server must be a host name or an IPv4 address: {error}") from None
    builders = [WorkspaceBuilder(), StaticFileBuilder(config_folder="config"), CertBuilder()]
    with tempfile.TemporaryDirectory() as scratch:
        made = Provisioner(scratch, builders).provision(project, logger=logging.getLogger(__name__))
        if made.get(CtxKey.BUILD_ERROR):
            raise RunError(f"FLARE could not make the kits: {made[CtxKey.ERRORS]}")
        folder.mkdir(parents=True, exist_ok=True)
        kits = [("server", "server", host), ("admin", "admin", ADMIN)]
        for role, name, source in [
            *kits,
            *(("site", site, package.PREFIX + site) for site in sites),
        ]:
            kit = Path(made[CtxKey.CURRENT_PROD_DIR]) / source
            kit.chmod(0o700)
            card = Card(role, name, host, port, tuple(sorted(sites)))
            (kit / CARD).write_bytes(msgspec.json.format(msgspec.json.encode(card)))
            for script in kit.glob("startup/*.sh"):  # they would start FLARE unrestricted
                script.unlink()
            shutil.move(kit, folder / name)


def _check(folder: Path, port: int, sites: Sequence[str]) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigError(f"{folder} is not an empty folder, and new kits never replace old ones")
    if not 0 < port < 2**16:
        raise ConfigError("--port must be from 1 to 65535")
    if not 2 <= len(sites) <= _MOST_SITES:
        raise ConfigError(f"A consortium has 2 to {_MOST_SITES} sites, not {len(sites)}")
    taken = {"server", "admin"}
    for site in sites:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,49}", site):
            raise ConfigError(f"'{site}': a site's name has up to 50 letters, digits, - and _")
        if site.lower() in taken:
            raise ConfigError(f"The name {site} is taken by another kit")
        taken.add(site.lower())
