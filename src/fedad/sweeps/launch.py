"""Jobs through one of Hydra's launchers, with a true status for each even if a worker dies.

A launcher gives up at the first dead worker and returns nothing for the other jobs. So each job
leaves its status in a file, and the launcher's return value is never read.
"""

import pickle
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

import msgspec
from hydra.core.plugins import Plugins
from hydra.experimental.callback import Callback
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext
from omegaconf import DictConfig

from fedad import plugins
from fedad.config import identity
from fedad.config.compose import escape
from fedad.config.load import Sweep
from fedad.console import say
from fedad.data.dataset import Loader
from fedad.errors import RunError
from fedad.files import atomic
from fedad.sweeps.job import Job

_SECONDS_BETWEEN_LOOKS = 2.0


class Status(msgspec.Struct, frozen=True):
    state: Literal["queued", "started", "finished", "failed"]
    error: str | None = None
    format: Literal[1] = 1

    @property
    def settled(self) -> bool:
        return self.state in ("finished", "failed")


@dataclass(frozen=True)
class Worker:
    """What a launcher sends to its workers and calls there, once per job."""

    jobs: Sequence[Job]
    folder: Path
    # Workers may start anywhere, and the settings hold relative paths.
    working_dir: Path
    import_paths: Sequence[str] = field(default_factory=lambda: list(sys.path))
    # The user's Python objects, pickled apart: their modules may need the two paths above.
    objects: bytes = pickle.dumps({})

    def __call__(self, composed: DictConfig) -> None:
        number = composed.job_number
        self.store(number, Status("started"))
        with chdir(self.working_dir):
            sys.path += [path for path in ["", *self.import_paths] if path not in sys.path]
            plugins.objects.update(pickle.loads(self.objects))
            job = self.jobs[number]
            plugins.reload_edited(identity(job.point.config))  # launchers reuse their workers
            error = job.run(Loader(), echo=False)
        self.store(number, Status("failed" if error else "finished", error))

    def store(self, number: int, status: Status) -> None:
        with atomic(self.folder / f"{number}.json") as scratch:
            scratch.write_bytes(msgspec.json.encode(status))

    def status(self, number: int) -> Status:
        path = self.folder / f"{number}.json"
        return msgspec.json.decode(path.read_bytes(), type=Status) if path.exists() else _QUEUED

    def unsettled(self) -> list[int]:
        return [number for number in range(len(self.jobs)) if not self.status(number).settled]


_QUEUED = Status("queued")


def launch(sweep: Sweep, jobs: Sequence[Job]) -> list[str | None]:
    """Run the jobs, and return what went wrong with each, if anything."""
    # Workers compose this again. Their jobs' settings come ready-made, so they need no folder.
    composed = sweep.launcher_config("hydra.sweep.dir=.")
    typed = sweep.launcher_config().hydra.sweep.dir
    folder = Path(typed or Path(jobs[0].point.config.output_dir, ".sweeps")).resolve()
    # A new folder each time, so that no status is left from an earlier sweep.
    name = datetime.now().strftime("%Y%m%d-%H%M%S-%f")
    worker = Worker(jobs, folder / name, Path.cwd(), objects=_pickled_objects(jobs))
    composed.hydra.sweep.dir = escape(str(worker.folder))
    if submitit_folder := composed.hydra.launcher.get("submitit_folder"):
        # Hydra resolves a launcher's settings twice.
        composed.hydra.launcher.submitit_folder = escape(escape(submitit_folder))
    no_callbacks: Any = Callback()
    context = HydraContext(config_loader=sweep.composer.loader, callbacks=no_callbacks)
    say(f"Launching with {sweep.launcher}. Each job writes train.log in its run's folder.")
    with _announcing(worker):
        launcher = Plugins.instance().instantiate_launcher(context, worker, composed)
        if sweep.launcher == "submitit_slurm":
            _on_slurm(launcher, worker, submitit_folder)
        else:
            _on_workers(launcher, worker)
    return [worker.status(number).error for number in range(len(jobs))]


def _pickled_objects(jobs: Sequence[Job]) -> bytes:
    objects = plugins.unimportable({"jobs": [identity(job.point.config) for job in jobs]})
    if not objects:
        return pickle.dumps({})
    import cloudpickle  # unlike pickle, it sends the classes of a notebook by value

    return cloudpickle.dumps(objects)


def _start(launcher: Launcher, worker: Worker, numbers: Sequence[int]) -> str | None:
    """Launch some jobs and wait for them. Return the launcher's complaint if it gave up."""
    batch = [[f"+job_number={number}"] for number in numbers]
    try:
        for returned in launcher.launch(batch, initial_job_idx=numbers[0]):
            returned.return_value  # noqa: B018 (raises if a worker could not store a status)
    except Exception as error:
        return f"{type(error).__name__}: {error}".strip()
    return None


def _on_workers(launcher: Launcher, worker: Worker) -> None:
    """A worker's death can take other jobs with it. A job has failed only if it dies alone."""
    while numbers := worker.unsettled():
        complaint = _start(launcher, worker, numbers)
        if not (left := worker.unsettled()):
            return
        started = [number for number in left if worker.status(number).state == "started"]
        if not started:
            raise RunError(f"The launcher could not run the jobs. {complaint or _UNSHARED}")
        suspect = started[0]
        say(f"A worker died. Resuming {worker.jobs[suspect].name}, then the other jobs.")
        complaint = _start(launcher, worker, [suspect])
        if not worker.status(suspect).settled:
            worker.store(suspect, Status("failed", _died(complaint)))


def _on_slurm(launcher: Launcher, worker: Worker, folder: str) -> None:
    """Slurm requeues what it should. A job that it ended, as after scancel, is not sent again."""
    import submitit

    try:
        complaint = _start(launcher, worker, worker.unsettled())
        root = Path(re.split("%[jtAa]", folder)[0])
        sent = [path.name.removesuffix("_submitted.pkl") for path in root.rglob("*_submitted.pkl")]
        if not sent:
            raise RunError(f"Slurm did not take the jobs. {complaint}")
        if complaint:
            say("Slurm ended a job early. Waiting for the others.")
            for job_id in sent:
                submitit.SlurmJob(folder, job_id).wait()
    except KeyboardInterrupt:
        say("\nThe submitted jobs go on without this command: scancel stops them.")
        raise
    for number in worker.unsettled():
        worker.store(number, Status("failed", f"Slurm ended the job. Its logs are in {root}"))


_UNSHARED = "No job left a status: output_dir must be on a disk that all workers share."


def _died(complaint: str | None) -> str:
    cause = (complaint or "").partition("\n")[0]
    return f"Its worker died again, perhaps for lack of memory. {cause}"


@contextmanager
def _announcing(worker: Worker) -> Iterator[None]:
    """Print a line as each job ends, since launchers say nothing until all have."""
    over = threading.Event()

    def watch() -> None:
        waiting, last = list(range(len(worker.jobs))), False
        while not last:
            last = over.wait(_SECONDS_BETWEEN_LOOKS)
            for number in [number for number in waiting if worker.status(number).settled]:
                waiting.remove(number)
                count = f"{len(worker.jobs) - len(waiting)}/{len(worker.jobs)}"
                say(f"Job {count} {worker.status(number).state}: {worker.jobs[number].name}")

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        over.set()
        watcher.join()
