"""Sweeps: check every job, run those that are missing, and account for each."""

import gc
import shlex
from collections.abc import Sequence
from pathlib import Path

from fedad import pipeline
from fedad.config.load import Point, Sweep
from fedad.config.validate import check_output_dir
from fedad.console import progress, say
from fedad.data.dataset import Loader
from fedad.errors import FedadError, RunError
from fedad.results.run import Run
from fedad.results.wording import count
from fedad.sweeps.job import Job
from fedad.training.hardware import Hardware


def run(sweep: Sweep) -> list[Run]:
    """The sweep's runs, once all have finished. Otherwise a `RunError` that lists the failures."""
    loader = Loader()
    jobs = check(sweep, loader)
    missing = [job for job in jobs if not Run(job.folder).complete]
    earlier = len(jobs) - len(missing)
    say(f"{count(len(jobs), 'job')}: {earlier} finished earlier, {len(missing)} to run.")
    if sweep.launcher == "basic" or not missing:
        errors = _in_turn(missing, loader)
    else:
        from fedad.sweeps.launch import launch

        errors = launch(sweep, missing)
    return _close(jobs, {job.folder: error for job, error in zip(missing, errors, strict=True)})


def check(sweep: Sweep, loader: Loader) -> list[Job]:
    """A job for each distinct run. The first whose settings or data are bad raises its error."""
    # A cluster's login node need not have the GPUs that its jobs ask for.
    on_cluster = sweep.launcher not in ("basic", "joblib")
    jobs: dict[Path, Job] = {}
    with progress("Checking jobs", len(sweep.points)) as advance:
        for point in sweep.points:
            job = Job(point, _check(point, loader, on_cluster))
            first = jobs.setdefault(job.folder, job)
            if first is not job:
                say(f"{job.name} is the same run as {first.name}, which runs once.")
            advance()
    return list(jobs.values())


def _check(point: Point, loader: Loader, on_cluster: bool) -> Path:
    try:
        check_output_dir(point.config)
        if not on_cluster:
            Hardware.choose(point.config)
        return pipeline.locate(point.config, loader)
    except FedadError as error:
        if not point.name:
            raise
        raise type(error)(f"{error}\nIn the job: {point.name}") from None


def _in_turn(jobs: Sequence[Job], loader: Loader) -> list[str | None]:
    errors = []
    try:
        for number, job in enumerate(jobs, 1):
            say(f"\nJob {number}/{len(jobs)}: {job.name}")
            errors.append(job.run(loader, echo=True))
            if errors[-1]:
                say(f"Failed: {errors[-1]}")
            if number == 1:
                # All is imported by now. Walking it again would cost each job a quarter second.
                gc.freeze()
    finally:
        gc.unfreeze()
    return errors


def _close(jobs: Sequence[Job], errors: dict[Path, str | None]) -> list[Run]:
    say("")
    width = max(len(job.name) for job in jobs)
    for job in jobs:
        status = "failed" if errors.get(job.folder) else "finished"
        say(f"{status:10}{job.name:{width}}  {job.folder}")
    failures = [
        f"  {job.name}: {error}" + (f"\n    log: {job.log}" if job.log.exists() else "")
        for job in jobs
        if (error := errors.get(job.folder))
    ]
    if failures:
        heading = f"{len(failures)} of {len(jobs)} jobs failed:"
        raise RunError("\n".join([heading, *failures, "Repeat the command to run only these."]))
    folder = shlex.quote(jobs[0].point.config.output_dir)
    say(f"\nAll finished. For tables and figures: fedad report {folder}")
    return [Run(job.folder) for job in jobs]
