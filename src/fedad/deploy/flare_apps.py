"""The two objects that FLARE builds for a job. They only carry bytes between its processes."""

import io
import shutil
import time
import traceback
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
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
from fedad.errors import FedadError, RunError

_LONGEST_CALL = 30 * 86_400.0
_TRIES = 5
_SECONDS_BETWEEN_CHECKS = 5.0
_SECONDS_TO_STOP = 10.0  # FLARE gives the sites 2 before it tells the server


class SiteApp:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._working = False

    @collab.init
    def start(self) -> None:
        self._server, self._abort = collab.server, collab.context.abort_signal
        kit = Kit.open(Path(collab.workspace.get_root_dir()), "site")
        self._site = SiteEndpoint(kit, MachineSettings.inherit(), self._exchange)

    @collab.publish
    def answer(self, frame: bytes) -> bytes:
        if collab.caller != "server":  # FLARE lets sites call each other too
            raise PermissionError("a site answers only the server")
        self._working = True
        try:
            answer = self._site.answer(frame)
        finally:
            self._working = False
        if self._abort.triggered:  # then a failure is not the site's own
            raise RunAborted("the job is being stopped")
        return answer

    @collab.publish
    def working(self) -> bool:
        return self._working

    def _exchange(self, frame: bytes) -> bytes:
        try:
            return self._server(timeout=self._timeout).exchange(frame)
        except (CollabCallError, RunAborted):
            raise PeerError("the server stopped answering") from None


class ServerApp:
    def __init__(self) -> None:
        self._calls: dict[str, Future[bytes]] = {}
        self._silent: set[str] = set()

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
            channels = {
                _plain(site.name): partial(self._call, site, job.timeout) for site in collab.clients
            }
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
        outcome = package.Outcome(transcript.getvalue(), run, error, status)
        (folder / package.OUTCOME).write_bytes(msgspec.json.encode(outcome))
        print(error or f"Run folder: {path}")  # for the server's terminal only
        if not all(call.done() for call in self._calls.values()):
            # FLARE would wait for a lost site's answer before it ends the job.
            self._abort.trigger(True)

    @collab.publish
    def exchange(self, frame: bytes) -> bytes:
        return self._deployment.exchange(_plain(collab.caller), frame)

    def _call(self, site: Any, timeout: float, frame: bytes) -> bytes:
        """Wait for as long as the site says that it is working, since a round can take hours.

        A call to a dead site raises nothing until its own time runs out.
        """
        pool = ThreadPoolExecutor(1)
        call = self._calls[site.name] = pool.submit(
            lambda: site(timeout=_LONGEST_CALL).answer(frame)
        )
        pool.shutdown(wait=False)
        heard, patience = time.monotonic(), timeout / _TRIES
        try:
            while not wait([call], min(patience, _SECONDS_BETWEEN_CHECKS)).done:
                if time.monotonic() - heard > timeout:
                    raise PeerError(f"it was silent for {timeout:g} seconds (--timeout)")
                self._silent.add(site.name)
                with suppress(CollabCallError):
                    if site(timeout=patience).working():
                        heard = time.monotonic()
                    self._silent.discard(site.name)
            answer = call.result()
        except (CollabCallError, RunAborted) as error:
            if not self._stopping():
                raise PeerError(f"it cannot be reached ({error})") from None
            names = ", ".join(sorted(map(_plain, self._silent)))
            silent = f", while {names} did not answer" if names else ""
            raise RunError(
                f"FLARE stopped the job{silent}. It does so on request, and when a site's job "
                "process dies or the site restarts. Repeat the command to resume."
            ) from None
        self._silent.discard(site.name)
        return answer

    def _stopping(self) -> bool:
        """FLARE stops a job's sites first. Under a quorum, the round would go on without some."""
        deadline = time.monotonic() + _SECONDS_TO_STOP
        while not self._abort.triggered and time.monotonic() < deadline:
            time.sleep(0.05)
        return self._abort.triggered


def _plain(name: str) -> str:
    return name.removeprefix(package.PREFIX)


class _Transcript(io.StringIO):
    """What the server prints, kept for whoever follows the job."""

    def write(self, text: str) -> int:
        print(text, end="", flush=True)
        return super().write(text)
