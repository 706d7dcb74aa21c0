"""A whole consortium on this machine: separate processes and mutual TLS, on loopback only."""

import os
import socket
import subprocess
import time
from pathlib import Path

from msgspec.structs import replace

from fedad import pipeline, plugins, provenance
from fedad.config import Config, identity
from fedad.console import say
from fedad.data import sources
from fedad.deploy import cleanup, site_data
from fedad.deploy.job import DeployedJob, kit_name
from fedad.deploy.kit import Kit
from fedad.deploy.machine import Consent, MachineSettings
from fedad.deploy.provision import provision
from fedad.deploy.submit import submit
from fedad.errors import ConfigError, RunError
from fedad.results.run import Run

_LOOPBACK = "127.0.0.1"
_CLINIC, _IMAGING = "clinic", "imaging"  # the parties of a vertical trial


def trial(
    config: Config, quorum: int | None, timeout: float, unmasked: bool, min_people: int
) -> Run:
    """Each site of the data becomes a process, which consents to what the job asks."""
    manifest = sources.read(config.data, task=config.task, features=config.backbone.reads_table)
    names = sorted(set(manifest.rows["site"]))  # the simulator's order, which the kits' may not be
    imaging = _IMAGING if config.setting == "vertical" else None
    if imaging:
        names = [_CLINIC, imaging]
    if len(names) < 2:
        raise ConfigError("A trial needs data from two sites or more: set data.columns.site")
    if config.privacy.epsilon and config.task == "classification" and not config.data.classes:
        config = replace(config, data=replace(config.data, classes=manifest.classes))
    job = DeployedJob.of(config, list(map(kit_name, names)), quorum, timeout, unmasked, imaging)
    consent = Consent(
        modules=tuple(plugins.user_targets(identity(job.config)).values()),
        unmasked=True,
        cut=None if config.split == "none" else config.split,
        labels=True,
        min_people=min_people,
        gradients_to=_IMAGING,
        outputs_to=_CLINIC,
    )
    machine = MachineSettings.of(config, consent)
    pipeline.check_model(config)
    for site in job.sites:  # so that bad data is refused before anything starts
        provenance.warm_start(config, site_data.load(machine.accept(job, site, job.sites), site))
    # More threads than cores make torch many times slower.
    threads = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // len(names)))}
    processes: dict[str, subprocess.Popen[bytes]] = {}

    def start(name: str, role: str) -> None:
        words, environment = Kit.open(kits / name, role).prepare(machine)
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
        provision(kits, _LOOPBACK, _free_port(), job.members)
        admin = Kit.open(kits / "admin", "admin")
        say(f"Starting a server and the sites {', '.join(job.members)} at {admin.address}.")
        start("server", "server")
        while not admin.reaches_server():
            watch()
            time.sleep(0.1)
        for site in job.members:
            start(site, "site")
        return submit(admin, job, Path(config.output_dir), watch)


def _free_port() -> int:
    with socket.create_server((_LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]
