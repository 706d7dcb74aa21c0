"""The two objects that FLARE builds for a job. They only carry bytes between its processes."""

import io
import shutil
import time
import traceback
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from nvflare.collab import CollabCallError, collab
from nvflare.collab.api.exceptions import RunAborted

from fedad.console import console
from fedad.deploy import package
from fedad.deploy.coordinator import Coordinator
from fedad.deploy.job import Job
from fedad.deploy.local import Local
from fedad.deploy.messages import Fault
from fedad.deploy.site import Site
from fedad.errors import FedadError

_LONGEST_CALL = 30 * 86_400.0
_CHECKS_PER_TIMEOUT = 5


class SiteApp:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._working = False

    @collab.init
    def start(self) -> None:
        self._server = collab.server
        self._site = Site(collab.site_name, Local.inherited(), self._exchange)

    @collab.publish
    def answer(self, frame: bytes) -> bytes:
        if collab.caller != "server":  # FLARE lets sites call each other too
            raise PermissionError("a site answers only the server")
        self._working = True
        try:
            return self._site.answer(frame)
        finally:
            self._working = False

    @collab.publish
    def working(self) -> bool:
        return self._working

    def _exchange(self, frame: bytes) -> bytes:
        try:
            return self._server(timeout=self._timeout).exchange(frame)
        except (CollabCallError, RunAborted):
            raise Fault("the server stopped answering") from None


class ServerApp:
    @collab.main
    def run(self) -> None:
        """The job's folder goes back to whoever submitted it, with the run and the outcome."""
        workspace, job_id = collab.workspace, collab.fl_ctx.get_job_id()
        folder = Path(workspace.get_run_dir(job_id))
        console.file = transcript = _Transcript()  # type: ignore[assignment]
        collab.fl_ctx.get_engine().register_app_command(
            package.PROGRESS, lambda topic, data, fl_ctx: {"text": transcript.getvalue()}
        )
        run, error, status = None, None, 0
        try:
            job_file = Path(workspace.get_app_config_dir(job_id)) / package.JOB
            job = msgspec.json.decode(job_file.read_bytes(), type=Job)
            proxies = collab.get_clients(list(job.sites))
            channels = {site.name: partial(_call, site, job.timeout) for site in proxies}
            self._coordinator = Coordinator(job, Local.inherited(), channels)
            path = self._coordinator.run().path
            run = shutil.copytree(path, folder / path.name).name
        except FedadError as failure:
            error, status = str(failure), failure.exit_status
        except Exception:
            error, status = f"The server failed:\n{traceback.format_exc()}", 1
        outcome = package.Outcome(transcript.getvalue(), run, error, status)
        (folder / package.OUTCOME).write_bytes(msgspec.json.encode(outcome))
        print(error or f"Run folder: {path}")  # for the server's terminal only

    @collab.publish
    def exchange(self, frame: bytes) -> bytes:
        return self._coordinator.exchange(collab.caller, frame)


def _call(site: Any, timeout: float, frame: bytes) -> bytes:
    """Wait for as long as the site says that it is working, since a round can take hours.

    A call to a dead site raises nothing until its own time runs out.
    """
    pool = ThreadPoolExecutor(1)
    call = pool.submit(lambda: site(timeout=_LONGEST_CALL).answer(frame))
    pool.shutdown(wait=False)
    heard, pause = time.monotonic(), timeout / _CHECKS_PER_TIMEOUT
    while not wait([call], pause).done:
        if (left := heard + timeout - time.monotonic()) <= 0:
            raise Fault(f"it was silent for {timeout:g} seconds (--timeout)")
        with suppress(CollabCallError):
            if site(timeout=left).working():
                heard = time.monotonic()
    try:
        return call.result()
    except CollabCallError as error:
        raise Fault(f"it cannot be reached ({error.cause})") from None


class _Transcript(io.StringIO):
    """What the server prints, kept for whoever follows the job."""

    def write(self, text: str) -> int:
        print(text, end="", flush=True)
        return super().write(text)
