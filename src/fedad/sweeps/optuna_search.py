"""A search by Hydra's Optuna sweeper. It proposes values, and gets validation scores back.

Nothing is stored to resume from. The sampler is seeded, so a repeated command proposes the same
trials again, and those that finished earlier cost nothing.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from hydra.types import HydraContext

from fedad.config import keys
from fedad.config.arguments import MAX_JOBS, Interval
from fedad.config.compose import escape, quote
from fedad.config.load import Sweep, points_of
from fedad.console import say
from fedad.errors import ConfigError, FedadError, RunError
from fedad.results.run import Run
from fedad.sweeps.job import Job


@dataclass
class Trials:
    """Stands in for the sweeper's launcher. A trial's value is the mean over its repeats.

    Attributes:
        check: Gives the jobs of a sweep's points.
        execute: Runs jobs, and returns what went wrong by their folders.
    """

    sweep: Sweep
    check: Callable[[Sweep], list[Job]]
    execute: Callable[[Sequence[Job]], Mapping[Path, str | None]]
    finished: dict[Path, Job] = field(default_factory=dict)
    errors: list[str | None] = field(default_factory=list)  # of each trial so far

    def run(self, higher_is_better: bool) -> list[Job]:
        """Run every trial, and return the jobs of those that succeeded."""
        composed = self.sweep.launcher_config()
        _configure(composed.hydra.sweeper, self.sweep, higher_is_better)
        self.planned = composed.hydra.sweeper.n_trials
        no_callbacks: Any = Callback()
        context = HydraContext(config_loader=self.sweep.composer.loader, callbacks=no_callbacks)
        # The sweeper also writes its best trial to a file, which fedad's own ranking replaces.
        with TemporaryDirectory() as scratch, _quiet():
            composed.hydra.sweep.dir = escape(scratch)
            try:
                sweeper: Any = Plugins.instance().instantiate_sweeper(
                    hydra_context=context, task_function=print, config=composed
                )
                sweeper.sweeper.launcher = self
                sweeper.sweep([f"{k}={_distribution(v)}" for k, v in self.sweep.space.items()])
            except (HydraException, ValueError) as error:
                if not self.errors:
                    raise ConfigError(f"hydra/sweeper=optuna cannot start: {error}") from None
                if self.finished:
                    raise
                raise RunError(f"Every trial failed. The first: {self.errors[0]}") from None
        if failed := sum(map(bool, self.errors)):
            say(f"\n{failed} of {len(self.errors)} trials failed, and are not ranked.")
        return list(self.finished.values())

    def launch(self, batch: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        """Run a batch of trials, each given as overrides, side by side if the launcher can."""
        plans = [self._plan(dict(word.split("=", 1) for word in words)) for words in batch]
        errors = self.execute(list({j.folder: j for jobs, _ in plans for j in jobs}.values()))
        return [
            self._judge(
                jobs, refusal or next(filter(None, (errors.get(j.folder) for j in jobs)), None)
            )
            for jobs, refusal in plans
        ]

    def _plan(self, drawn: Mapping[str, str]) -> tuple[list[Job], str | None]:
        """A trial's jobs, or why its values make no sense together."""
        sweep = self.sweep
        axes = sweep.axes | {key: [_value(sweep.space[key], text)] for key, text in drawn.items()}
        try:
            points = points_of(sweep.composer, axes, named=sweep.space)
            return self.check(replace(sweep, points=points)), None
        except FedadError as error:
            return [], str(error)

    def _judge(self, jobs: Sequence[Job], error: str | None) -> JobReturn:
        self.errors.append(error)
        heading, outcome = f"Trial {len(self.errors)}/{self.planned}", JobReturn()
        if error:
            say(f"{heading} failed: {error}")
            outcome.status, outcome.return_value = JobStatus.FAILED, RunError(error)
            return outcome
        self.finished |= {job.folder: job for job in jobs}
        select = jobs[0].point.config.select
        value = float(np.mean([Run(job.folder).validation_score(select) for job in jobs]))
        others = f", and {len(jobs) - 1} more" if len(jobs) > 1 else ""
        say(f"{heading}: validation {select} {value:.4f} ({jobs[0].name}{others})")
        outcome.status, outcome.return_value = JobStatus.COMPLETED, value
        return outcome


def _configure(sweeper: Any, sweep: Sweep, higher_is_better: bool) -> None:
    """Fill in fedad's defaults for the sweeper."""
    typed = sweep.composer.hydra_keys
    direction, select = (
        "maximize" if higher_is_better else "minimize",
        sweep.points[0].config.select,
    )
    given = getattr(sweeper.direction, "name", sweeper.direction)
    if given != direction and "hydra.sweeper.direction" in typed:
        raise ConfigError(f"select={select} is to {direction}: leave out hydra.sweeper.direction.")
    if not (1 <= sweeper.n_trials <= MAX_JOBS and sweeper.n_jobs >= 1):
        raise ConfigError(f"hydra.sweeper.n_trials and n_jobs must be from 1 to {MAX_JOBS:,}.")
    if sweeper.sampler._target_.endswith("GridSampler"):  # which would skip the end of a range
        raise ConfigError("For a grid, replace hydra/sweeper=optuna with search=true.")
    if sweeper.get("custom_search_space"):
        raise ConfigError("hydra.sweeper.custom_search_space is not supported: list the values.")
    sweeper.direction, sweeper.params = direction, None
    if "hydra.sweeper.max_failure_rate" not in typed:
        sweeper.max_failure_rate = 1.0
    if sweep.launcher == "basic" and "hydra.sweeper.n_jobs" not in typed:
        sweeper.n_jobs = 1
    if sweeper.sampler.get("seed", 0) is None:
        sweeper.sampler.seed = sweep.points[0].config.seed


def _distribution(values: list[Any]) -> str:
    """A setting's values as the sweeper reads them. Its `range` includes the end."""
    if isinstance(values[0], Interval):
        return values[0].text
    if len(values) > 2 and all(type(value) is int for value in values):
        (step, *others) = set(np.diff(sorted(values)).tolist())
        if step and not others:
            return f"range({min(values)},{max(values)},{step})"
    return f"choice({','.join(dict.fromkeys(map(_label, values)))})"


def _label(value: object) -> str:
    return quote(keys.show(value))


def _value(values: list[Any], text: str) -> Any:
    if isinstance(values[0], Interval):
        low, high = values[0].ends
        # Four digits are short enough to type again.
        return int(text) if type(low) is int else min(max(float(f"{float(text):.4g}"), low), high)
    return next(value for value in values if text in (_label(value), keys.show(value)))


@contextmanager
def _quiet() -> Iterator[None]:
    """fedad reports each trial itself."""
    import optuna

    loggers = [
        logging.getLogger("hydra_plugins.hydra_optuna_sweeper"),
        optuna.logging.get_logger("optuna"),
    ]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
