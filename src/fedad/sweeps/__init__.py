"""Sweeps: check every job, run those that are missing, and account for each."""

import gc
import shlex
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from fedad import pipeline, provenance
from fedad.config.load import Point, Sweep
from fedad.config.validate import check_output_dir
from fedad.console import progress, say
from fedad.data.dataset import Loader
from fedad.errors import FedadError, RunError
from fedad.results.run import Run
from fedad.results.wording import count
from fedad.simulation import Simulation
from fedad.sweeps.job import Job
from fedad.training.hardware import Hardware


def run(sweep: Sweep) -> list[Run]:
    """The sweep's runs, once all have finished. Otherwise a `RunError` that lists the failures.

    An optimiser's failed trials are no error, and are left out.
    """
    loader = Loader()
    jobs = check(sweep, loader)
    if sweep.space:
        from fedad.sweeps.optuna_search import Trials

        trials = Trials(sweep, partial(check, loader=loader), partial(_execute, sweep, loader))
        config = sweep.points[0].config
        objective = Simulation(config, loader.load(config)).objective
        jobs = trials.run(objective.higher_is_better[config.select])
    else:
        earlier = sum(job.done for job in jobs)
        say(f"{count(len(jobs), 'job')}: {earlier} finished earlier, {len(jobs) - earlier} to run.")
        _account(jobs, _execute(sweep, loader, jobs))
    runs, folder = [Run(job.folder) for job in jobs], jobs[0].point.config.output_dir
    searched = [run for run, job in zip(runs, jobs, strict=True) if job.point.config.search]
    advice = _best(searched, folder) if searched else "All finished."
    say(f"\n{advice} For tables and figures: fedad report {shlex.quote(folder)}")
    return runs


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


def _execute(sweep: Sweep, loader: Loader, jobs: Sequence[Job]) -> dict[Path, str | None]:
    """Run the jobs that are not done. Return what went wrong, if anything, by their folders."""
    missing = []
    for job in jobs:
        if job.done:
            provenance.update_covariates(Run(job.folder), loader.load(job.point.config))
        else:
            missing.append(job)
    if sweep.launcher == "basic" or not missing:
        errors = _in_turn(missing, loader)
    else:
        from fedad.sweeps.launch import launch

        errors = launch(sweep, missing)
    return {job.folder: error for job, error in zip(missing, errors, strict=True)}


def _best(runs: Sequence[Run], folder: str) -> str:
    """Each cohort's best configuration, and the command that tests it."""
    from fedad.results.report.search import searches

    found, lines = searches(runs), []
    beside = {run.path for run in Run.find(folder) if run.searched}
    alone = len(found) == 1 and beside == {run.path for run in runs}
    for search in found:
        named = [folder] if alone else [str(run.path) for run in search.ranked[0].runs]
        lines += [search.finding, f"To test it, once: fedad test {shlex.join(named)}"]
    return "\n".join([*lines, "The others stay untested."])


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


def _account(jobs: Sequence[Job], errors: dict[Path, str | None]) -> None:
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
