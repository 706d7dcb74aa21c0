"""A whole consortium on this machine: separate processes and mutual TLS, on loopback only."""

import os
import socket
import subprocess
import time
from pathlib import Path

from msgspec.structs import replace

from fedad.config import Config
from fedad.console import say
from fedad.data import sources
from fedad.deploy import cleanup, holdings
from fedad.deploy.job import Job
from fedad.deploy.kit import Kit
from fedad.deploy.local import Local, Policy, absolute
from fedad.deploy.provision import provision
from fedad.deploy.submit import submit
from fedad.errors import ConfigError, RunError
from fedad.results.run import Run

_LOOPBACK = "127.0.0.1"


def trial(config: Config, quorum: int | None, timeout: float, fewest: int) -> Run:
    """Each site of the data becomes a process, which consents to what the job asks."""
    manifest = sources.read(config.data, features=config.backbone.reads_table)
    names = sorted(set(manifest.rows["site"]))  # the simulator's order, which the kits' may not be
    if len(names) < 2:
        raise ConfigError("A trial needs data from two sites or more: set data.columns.site")
    if config.backbone.weights not in ("imagenet", "none"):
        weights = absolute(config.backbone.weights)
        config = replace(config, backbone=replace(config.backbone, weights=weights))
    job = Job.of(config, [holdings.kit_name(name) for name in names], quorum, timeout)
    cut = None if config.split == "none" else config.split
    local = Local.of(config, Policy(cut, labels=True, fewest=fewest))
    for site in job.sites:  # so that bad data is refused before anything starts
        holdings.load(local.accept(job.config), site)
    # More threads than cores make torch many times slower.
    threads = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // len(names)))}
    processes: dict[str, subprocess.Popen[bytes]] = {}

    def start(name: str, role: str) -> None:
        words, environment = Kit.open(kits / name, role).prepare(local)
        processes[name] = subprocess.Popen(
            words,
            env=threads | environment | {"TMPDIR": str(folder)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL if role == "server" else None,  # `submit` relays its lines
            start_new_session=True,
        )
        end_with_trial(processes[name].pid)

    def watch() -> None:
        ended = [name for name, process in processes.items() if process.poll() is not None]
        if "server" in ended or len(job.sites) - len(ended) < job.quorum:
            raise RunError(f"These processes of the trial have ended: {', '.join(ended)}.")

    with cleanup.workspace() as (folder, end_with_trial):
        kits = folder / "kits"
        provision(kits, _LOOPBACK, _free_port(), job.sites)
        admin = Kit.open(kits / "admin", "admin")
        say(f"Starting a server and the sites {', '.join(job.sites)} at {admin.address}.")
        start("server", "server")
        while not admin.reaches_server():
            watch()
            time.sleep(0.1)
        for site in job.sites:
            start(site, "site")
        return submit(admin, job, Path(config.output_dir), watch)


def _free_port() -> int:
    with socket.create_server((_LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]
