"""Handing a job to the server, following it, and fetching its run folder."""

import logging
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from nvflare.fuel.flare_api import api_spec as flare
from nvflare.fuel.flare_api.flare_api import Session, new_secure_session

from fedad.console import say
from fedad.deploy import package
from fedad.deploy.job import DeployedJob
from fedad.deploy.kit import ADMIN, Kit
from fedad.errors import ConfigError, RunError
from fedad.files import Outputs, write_outputs
from fedad.results.run import Run
from fedad.results.summary import describe

Result = TypeVar("Result")

_POLL_SECONDS = 0.5
_SECONDS_TO_LOG_IN = 60
_RESUME = "repeat the command to resume from the last finished round."


def submit(
    kit: Kit, job: DeployedJob, output_dir: Path, watch: Callable[[], None] = lambda: None
) -> Run:
    """Run a job, or follow it if it is running already. `watch` can stop the wait by raising."""
    with _session(kit) as session, tempfile.TemporaryDirectory() as scratch:
        job_id = _running(session, job)
        if job_id:
            say("This job is running already. Following it.")
        else:
            _await_sites(session, job, watch)
            job_id = session.submit_job(str(package.write(job, Path(scratch))))
        try:
            shown = _follow(session, job_id, watch, partial(_retrying, kit, job.timeout))
        except KeyboardInterrupt:
            say("Stopping the job.")
            session.abort_job(job_id)
            while _running(session, job):  # or a repeated command would follow the dying job
                time.sleep(_POLL_SECONDS)
            raise
        folder = _download(session, job_id, scratch, job.timeout) / "workspace"
        if not (folder / package.OUTCOME).exists():
            meta = session.get_job_meta(job_id)
            details = "; ".join(meta.get("job_deploy_detail") or meta.get("schedule_history", []))
            raise RunError(
                f"FLARE ended the job as {meta['status']} ({details}). A job's process may have "
                f"died, as for lack of memory: see log.txt in each kit, and {_RESUME}"
            )
        outcome = msgspec.json.decode(
            (folder / package.OUTCOME).read_bytes(), type=package.JobOutcome
        )
        _show(outcome.transcript, shown)
        if outcome.run is None:
            raise (ConfigError if outcome.exit_status == 2 else RunError)(outcome.error)
        run = Run(output_dir / Path(outcome.run).name)
        if not run.complete:  # it is, if the server writes to this very folder
            _fetch(folder / run.path.name, run.path)
    run = Run(run.path)
    say(describe(run))
    return run


def _download(session: Session, job_id: str, folder: str, timeout: float) -> Path:
    """By default FLARE gives up on a download that stalls for five seconds."""
    session.set_timeout(timeout)
    session.api.file_download_progress_timeout = timeout
    try:
        return Path(session.download_job_result(job_id, folder))
    except RuntimeError as error:
        raise RunError(f"The job's result did not arrive ({error}). Repeat the command.") from None


def _retrying(kit: Kit, timeout: float, command: Callable[[], Result]) -> Result:
    """Wait out a broken network, but not a server that has stopped."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            return command()
        except flare.NoConnection:
            if time.monotonic() > deadline or kit.server_has_stopped():
                raise
            time.sleep(_POLL_SECONDS)


def _fetch(source: Path, target: Path) -> None:
    files = (path for path in source.rglob("*") if path.is_file() and path.name != ".lock")
    copies = {str(path.relative_to(source)): partial(shutil.copyfile, path) for path in files}
    write_outputs(Outputs(target, "deploy", copies))


@contextmanager
def _session(kit: Kit) -> Iterator[Session]:
    logging.getLogger("nvflare").addHandler(logging.NullHandler())  # its errors come as exceptions
    kit.await_server(package.START_SECONDS)
    try:
        with redirect_stdout(None):
            session = new_secure_session(ADMIN, str(kit.path), timeout=_SECONDS_TO_LOG_IN)
        yield session
    except (flare.NoConnection, flare.SessionClosed, flare.AuthenticationError, TimeoutError):
        raise RunError(f"Lost the server at {kit.address}. Once it is back, {_RESUME}") from None
    finally:
        with suppress(Exception):  # there may be no server left to log out from
            session.close()


def _running(session: Session, job: DeployedJob) -> str | None:
    """The job list alone would not do: it shows a killed server's job as running for ever."""
    live = {info.job_id for info in session.get_system_info().job_info}
    jobs = session.list_jobs(name_prefix=package.name(job))
    return next((found["job_id"] for found in jobs if found["job_id"] in live), None)


def _await_sites(session: Session, job: DeployedJob, watch: Callable[[], None]) -> None:
    deadline, told = time.monotonic() + package.START_SECONDS, False
    while True:
        connected = {client.name for client in session.get_connected_client_list()}
        missing = [site for site in job.members if package.PREFIX + site not in connected]
        if not missing:
            return
        if time.monotonic() > deadline:
            raise RunError(
                f"These sites did not connect within {package.START_SECONDS} seconds: "
                f"{', '.join(missing)}. A job starts, or resumes, with all its sites."
            )
        if not told:
            say(f"Waiting for {', '.join(missing)} to connect.")
            told = True
        watch()
        time.sleep(_POLL_SECONDS)


def _follow(
    session: Session, job_id: str, watch: Callable[[], None], retrying: Callable[..., Any]
) -> int:
    """Print what the job says until it ends, and return how much that was."""
    shown, deadline = 0, time.monotonic() + package.START_SECONDS
    get_meta = partial(session.get_job_meta, job_id)
    while not (meta := retrying(get_meta))["status"].startswith("FINISHED"):
        if meta["status"] == "SUBMITTED" and time.monotonic() > deadline:
            session.abort_job(job_id)
            raise RunError(
                f"The job did not start within {package.START_SECONDS} seconds. Are all sites up? "
                + " ".join(meta.get("schedule_history", [])[-1:])
            )
        # A job that is starting or ending has nobody to answer.
        with suppress(flare.JobNotRunning, flare.InternalError, flare.NoReply, flare.NoConnection):
            shown = _show(session.do_app_command(job_id, package.PROGRESS, None)["text"], shown)
        watch()
        time.sleep(_POLL_SECONDS)
    return shown


def _show(transcript: str, shown: int) -> int:
    if new := transcript[shown:].rstrip("\n"):
        say(new)
    return max(shown, len(transcript))
