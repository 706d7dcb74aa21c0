"""The two objects that FLARE builds for a job. They only carry bytes between its processes."""

import io
import shutil
import traceback
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from nvflare.apis.signal import Signal
from nvflare.collab import CollabCallError, collab
from nvflare.collab.api.exceptions import RunAborted

from fedad.console import console
from fedad.deploy import package
from fedad.deploy.endpoint import SiteEndpoint
from fedad.deploy.federation import Deployment
from fedad.deploy.job import DeployedJob
from fedad.deploy.kit import Kit
from fedad.deploy.machine import MachineSettings
from fedad.deploy.messages import PeerError
from fedad.deploy.transport import Caller, NoReply, Receiver
from fedad.errors import FedadError, RunError


class SiteApp:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout

    @collab.init
    def start(self) -> None:
        self._abort = collab.context.abort_signal
        self._server = Caller(partial(_send, collab.server, self._abort), self._timeout)
        kit = Kit.open(Path(collab.workspace.get_root_dir()), "site")
        site = SiteEndpoint(kit, MachineSettings.inherit(), self._exchange)
        self._receiver = Receiver(site.answer)

    @collab.publish
    def reply(self, packet: bytes) -> bytes:
        if collab.caller != "server":  # FLARE lets sites call each other too
            raise PermissionError("a site answers only the server")
        reply = self._receiver.reply(packet)
        if self._abort.triggered:  # then a failure is not the site's own
            raise RunAborted("the job is being stopped")
        return reply

    def _exchange(self, frame: bytes) -> bytes:
        try:
            return self._server(frame)
        except RunAborted:
            raise PeerError("the job is being stopped") from None


class ServerApp:
    def __init__(self) -> None:
        self._callers: dict[str, Caller] = {}
        self._receivers: dict[str, Receiver] = {}

    @collab.main
    def run(self) -> None:
        """The job's folder goes back to whoever submitted it, with the run and the outcome."""
        workspace, job_id = collab.workspace, collab.fl_ctx.get_job_id()
        self._abort = collab.context.abort_signal
        folder = Path(workspace.get_run_dir(job_id))
        console.file = transcript = _Transcript()
        collab.fl_ctx.get_engine().register_app_command(
            package.PROGRESS, lambda topic, data, fl_ctx: {"text": transcript.getvalue()}
        )
        run, error, status = None, None, 0
        try:
            job_file = Path(workspace.get_app_config_dir(job_id)) / package.JOB
            job = msgspec.json.decode(job_file.read_bytes(), type=DeployedJob)
            for site in collab.clients:
                name = _plain(site.name)
                self._callers[name] = Caller(partial(_send, site, self._abort), job.timeout)
                self._receivers[name] = Receiver(partial(self._exchange, name))
            channels = {name: partial(self._call, name) for name in self._callers}
            if missing := sorted(set(job.members) - set(channels)):
                raise RunError(
                    f"A job starts with all its sites, and {', '.join(missing)} did not."
                )
            self._deployment = Deployment(job, MachineSettings.inherit(), channels)
            path = self._deployment.run().path
            run = shutil.copytree(path, folder / path.name).name
        except FedadError as failure:
            error, status = str(failure), failure.exit_status
        except Exception:
            error, status = f"The server failed:\n{traceback.format_exc()}", 1
        outcome = package.JobOutcome(transcript.getvalue(), run, error, status)
        (folder / package.OUTCOME).write_bytes(msgspec.json.encode(outcome))
        print(error or f"Run folder: {path}")  # for the server's terminal only
        if any(caller.silent or not caller.idle for caller in self._callers.values()):
            # FLARE would wait for a lost site's answer before it ends the job.
            self._abort.trigger(True)

    @collab.publish
    def reply(self, packet: bytes) -> bytes:
        return self._receivers[_plain(collab.caller)].reply(packet)

    def _exchange(self, site: str, frame: bytes) -> bytes:
        return self._deployment.exchange(site, frame)

    def _call(self, site: str, frame: bytes) -> bytes:
        try:
            return self._callers[site](frame)
        except RunAborted:
            names = ", ".join(name for name, caller in self._callers.items() if caller.silent)
            silent = f", while {names} did not answer" if names else ""
            raise RunError(
                f"FLARE stopped the job{silent}. It does so on request, and when a site's job "
                "process dies or the site restarts. Repeat the command to resume."
            ) from None


def _send(peer: Any, abort: Signal, packet: bytes, seconds: float) -> bytes:
    """FLARE stops a job's sites before its server, so a failed call alone loses no site."""
    try:
        return peer(timeout=seconds).reply(packet)
    except CollabCallError as error:
        if abort.triggered:
            raise RunAborted("the job is being stopped") from None
        raise NoReply(str(error)) from None


def _plain(name: str) -> str:
    return name.removeprefix(package.PREFIX)


class _Transcript(io.StringIO):
    """What the server prints, kept for whoever follows the job."""

    def write(self, text: str) -> int:
        print(text, end="", flush=True)
        return super().write(text)
