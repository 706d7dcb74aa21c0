"""`fedad test`: show the test people to the configuration that a search chose."""

import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from fedad import pipeline, plugins, provenance
from fedad.config import identity
from fedad.config.reuse import with_data
from fedad.console import say
from fedad.data.dataset import Loader
from fedad.errors import ConfigError, DataError
from fedad.results.report.search import searches
from fedad.results.run import Run
from fedad.results.summary import describe
from fedad.simulation import Simulation


def test(
    folders: Sequence[Path],
    overrides: Sequence[str],
    settings: Mapping[str, object],
    select: str | None,
    allow: Collection[object],
) -> list[Run]:
    """Test each named run, and of each folder of runs the best configuration's."""
    runs = [run for folder in folders for run in _chosen(folder, select)]
    loader = Loader()
    return [_test(run, overrides, settings, allow, loader) for run in runs]


def _chosen(folder: Path, select: str | None) -> list[Run]:
    if (run := Run(folder)).status != "missing":
        return [run if run.searched and run.validation is not None else Run.open(folder)]
    # A run whose test was interrupted is finished again by resuming it.
    runs = [run for run in Run.find(folder) if run.searched]
    if stopped := [run for run in runs if run.status in ("running", "interrupted")]:
        raise DataError(
            f"{stopped[0].path} is not finished, so the best is not known yet. Repeat the command "
            "that was stopped, naming that run if it was `fedad test`."
        )
    if not (found := searches([run for run in runs if run.complete], select)):
        raise DataError(f"{folder} holds no finished run that was trained with search=true.")
    if len(found) > 1:
        raise DataError(f"{folder} holds searches on {len(found)} cohorts: name the runs to test.")
    say(f"{found[0].finding} {found[0].overlap}".strip())
    return found[0].ranked[0].runs


def _test(
    run: Run,
    overrides: Sequence[str],
    settings: Mapping[str, object],
    allow: Collection[object],
    loader: Loader,
) -> Run:
    """Resume the run after its last round, which leaves only the test to do."""
    if not run.tested:
        if run.result.get("deployed"):
            raise ConfigError(
                f"The test people of {run.path} are at its sites. Submit its job again without "
                "search=true, which tests it without training again."
            )
        started = time.perf_counter() - run.result.get("seconds", {}).get("total", 0)
        stored = run.settings(search=False, output_dir=str(run.path.parent))
        plugins.require_allowed(identity(stored), allow)
        config = with_data(stored, overrides, settings, also=["cache_dir"])
        simulation = Simulation(config, loader.load(config))
        simulation.folder = run.path
        if simulation.facts()["identity"] != run.result["identity"]:
            raise DataError(f"The data or the starting weights have changed since {run.path} ran.")
        if provenance.code_digest(config) != run.code:
            raise ConfigError(
                f"The code has changed since {run.path} ran. `fedad evaluate` can still score it."
            )
        if not (run.path / "checkpoints").is_dir():
            raise DataError(f"{run.path} has lost its checkpoints. `fedad evaluate` can score it.")
        run = pipeline.execute(config, simulation, started)
        provenance.remember_people(config.cache_dir, run)
    say(describe(run))
    return run
