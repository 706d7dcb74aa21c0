"""From a configuration to a finished run, in simulation and across sites alike."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import msgspec
import pandas as pd

from fedad import models, privacy, provenance
from fedad.config import Config
from fedad.console import say
from fedad.continuation import Continuation
from fedad.data import dataset as datasets
from fedad.data import sources
from fedad.data.dataset import Dataset
from fedad.errors import ConfigError
from fedad.models import model_io
from fedad.models.settings import ModelSettings
from fedad.models.tensors import Tensors
from fedad.objectives import AnyObjective, objective_for
from fedad.objectives.base import DecisionSettings
from fedad.privacy.accounting import Plan
from fedad.results import schema
from fedad.results.recorder import Recorder, record
from fedad.results.run import Run
from fedad.results.summary import describe
from fedad.simulation import Simulation
from fedad.training import checkpoints
from fedad.training.driver import Driver, State
from fedad.training.hardware import Hardware
from fedad.training.head_start import HeadStart, head_settings
from fedad.training.recipe import Recipe
from fedad.training.requests import Backend
from fedad.vertical.clinic import VerticalDriver

Facts = dict[str, Any]


class Federation(Protocol):
    """Whose data a run uses: a `Simulation`, or the sites of a deployment.

    A run trains one model, whose owner is None, or under `setting=isolated` one per client.
    """

    folder: Path
    clients: tuple[str, ...]
    objective: AnyObjective
    self_contained: bool  # whether the model's file must hold its frozen layers too

    def hardware(self) -> Hardware: ...

    def cohort_table(self) -> pd.DataFrame | None:
        """The contents of `cohort.csv`, unless the rows stay at their sites."""

    def facts(self) -> Facts:
        """What `result.json` says of the data, with its `notes`."""

    def backends(self, recipe: Recipe, hardware: Hardware) -> Iterator[tuple[str | None, Backend]]:
        """Each model's owner, and the way to the sites that train it."""

    def test(self, owner: str | None, driver: Driver, best: State) -> dict[str, Tensors]:
        """Show the test people to the best model. Return the clients' personal tensors, if here."""

    def finish(self, recorder: Recorder, facts: Facts) -> None:
        """Score the tests, and mark the run as finished."""


def locate(config: Config, loader: datasets.Loader | None = None) -> Path:
    """The run's folder, which is the same on any machine. Bad data or settings are refused.

    A sweep passes one `loader` for all its jobs.
    """
    check_model(config)
    simulation = Simulation(config, (loader or datasets.Loader()).load(config))
    simulation.objective.check_decision(config.part(DecisionSettings))
    return simulation.folder


def run(config: Config, dataset: Dataset | None = None, audit: str | None = None) -> Run:
    """Simulate a run, and print its summary.

    An audit brings its own `dataset`, and its name marks the run as no result.
    """
    started = time.perf_counter()
    check_model(config)
    dataset = dataset or datasets.load(config)
    config = msgspec.structs.replace(
        config, data=sources.resolved(config.data, dataset.manifest.features)
    )
    finished = execute(config, Simulation(config, dataset, audit), started)
    finished = provenance.update_covariates(finished, dataset)
    provenance.remember_people(config.cache_dir, finished)
    say(describe(finished, test=not config.search))
    return finished


def check_model(config: Config) -> None:
    """Refuse a model or a method that cannot be built, before any data is read."""
    measures = objective_for(config.task, (), config.horizon).higher_is_better
    if config.select not in measures:
        raise ConfigError(
            f"select={config.select} is no measure of task={config.task}: use {', '.join(measures)}"
        )
    HeadStart.of(Recipe.of(config))
    models.check(ModelSettings.of(config), config.split)


def execute(config: Config, federation: Federation, started: float) -> Run:
    """Train, resume or, if the run is finished already, only open it."""
    folder = federation.folder
    earlier = Run(folder)
    if config.search and earlier.complete and not earlier.searched:  # it joins the ranking
        schema.write(folder, {**earlier.result, "notes": earlier.notes, "search": True})
        earlier = Run(folder)
    if earlier.answers(config):
        say("This run is finished already.")
        return earlier
    if earlier.defect:
        say(f"{earlier.defect}, so this run is made anew.")
    federation.objective.check_decision(config.part(DecisionSettings))
    hardware = federation.hardware()
    hardware.tune()
    facts = provenance.setup_facts(config, hardware) | federation.objective.facts()
    facts |= federation.facts()
    if config.search or earlier.searched:
        facts["search"] = True
    if config.privacy.epsilon is not None:
        facts["privacy"] = Plan.of(Recipe.of(config), federation.objective).facts()
    facts["notes"] += provenance.notes(config, facts, earlier)
    say("\n".join([_announcement(config, facts, len(federation.clients)), *facts["notes"]]))
    with record(folder, config, federation.cohort_table(), facts) as recorder:
        history: list[Facts] = []
        outcomes, recipe = {}, Recipe.of(config)
        continuation = Continuation(config, recipe, folder, facts, len(federation.clients))
        continuation.begin(federation.clients)
        for owner, backend in federation.backends(recipe, hardware):
            kind = VerticalDriver if recipe.is_vertical else privacy.driver_class(recipe)
            driver = kind(recipe, federation.objective, backend, hardware)
            outcomes[owner] = _train(owner, driver, federation, recorder, history)
        outcome = outcomes.get(None) or {"best_round": None, "rounds": None, "loops": outcomes}
        outcome |= driver.objective.facts()
        if isinstance(driver, privacy.PrivateDriver):
            outcome["privacy"] = driver.facts()
        federation.finish(recorder, outcome | {"seconds": provenance.seconds(started, history)})
        if not config.search:  # otherwise `fedad test` goes on from the checkpoints
            continuation.end()
    return Run(folder)


def _train(
    owner: str | None, driver: Driver, federation: Federation, recorder: Recorder, done: list[Facts]
) -> Facts:
    """Train, test and store one model. Its rounds are added to `done`."""
    tag = {} if owner is None else {"client": owner}
    position = 0 if owner is None else federation.clients.index(owner)
    best, history = checkpoints.fit(
        driver,
        federation.folder / "checkpoints" / str(position),
        lambda rows: recorder.history([*done, *(row | tag for row in rows)]),
        "Round" if owner is None else f"{owner}: round",
    )
    done += [row | tag for row in history]
    driver.fit_decision(best)
    trained = dict([(owner, best.weights), *federation.test(owner, driver, best).items()])
    details = msgspec.to_builtins(driver.objective) | {"table": msgspec.to_builtins(driver.encoder)}
    if driver.recipe.is_closed_form:
        details["head_settings"] = head_settings(driver.recipe.model.backbone)
    network, whole = driver.model.network, federation.self_contained
    if not (whole and driver.recipe.is_vertical):  # deployed parties keep their own branches
        model_io.save(federation.folder, network, trained, federation.clients, details, whole)
    fitted = {key: details[key] for key in ("threshold", "recalibration") if details.get(key)}
    return provenance.outcome_facts(history, best.round) | fitted


def _announcement(config: Config, facts: Facts, clients: int) -> str:
    data = facts["data"]
    scans = "synthetic scans" if facts["synthetic"] else "scans"
    how = config.agg["name"] if config.setting == "federated" else config.setting
    who = "2 parties" if config.setting == "vertical" else f"{clients} clients"
    size = f"{data['scans']} {scans} of {data['people']} people"
    return (
        f"Training {config.backbone.name} ({how}, {who}) on "
        f"{size if data['scans'] else scans}, with {facts['device']} in {facts['precision']}."
    )
