"""A job as FLARE takes it, and the outcome that comes back.

A job holds no code. It names classes of the fedad that each machine has installed.
"""

import json
from pathlib import Path

import msgspec

from fedad.deploy.job import DeployedJob
from fedad.seeds import digest

JOB, OUTCOME, PROGRESS = "fedad.json", "outcome.json", "progress"
# Before each site's name, or FLARE would read F as false and 002 as a number.
PREFIX = "site-"

_CONTROLLER = "nvflare.collab.runtime.controller.CollabController"
_EXECUTOR = "nvflare.collab.runtime.executor.CollabExecutor"
_SERVER, _SITE = "fedad.deploy.flare_apps.ServerApp", "fedad.deploy.flare_apps.SiteApp"
SERVER_CLASSES, SITE_CLASSES = [_CONTROLLER, _SERVER], [_EXECUTOR, _SITE]

START_SECONDS = 300  # for the slowest machine to start FLARE, or to import torch


class JobOutcome(msgspec.Struct, frozen=True):
    transcript: str
    run: str | None
    error: str | None
    exit_status: int


def name(job: DeployedJob) -> str:
    return f"fedad-{digest(msgspec.to_builtins(job))[:12]}"


def write(job: DeployedJob, parent: Path) -> Path:
    controller = {"server_obj_id": "app", "sync_task_timeout": START_SECONDS}
    executor = {"path": _EXECUTOR, "args": {"client_obj_id": "app"}}
    files = {
        "meta.json": {
            "name": name(job),
            "deploy_map": {"server": ["server"], "site": [PREFIX + site for site in job.members]},
            "min_clients": len(job.members) if job.imaging else job.quorum,
        },
        f"server/config/{JOB}": msgspec.to_builtins(job),
        "server/config/config_fed_server.json": {
            "format_version": 2,
            "workflows": [{"id": "controller", "path": _CONTROLLER, "args": controller}],
            "components": [{"id": "app", "path": _SERVER, "args": {}}],
        },
        "site/config/config_fed_client.json": {
            "format_version": 2,
            "executors": [{"tasks": ["*"], "executor": executor}],
            "components": [{"id": "app", "path": _SITE, "args": {"timeout": job.timeout}}],
        },
    }
    folder = parent / name(job)
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(json.dumps(content, indent=2))
    return folder
