"""A federation in one process: one site plays every client of a data set."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fedad import privacy, provenance
from fedad.config import Config
from fedad.data.dataset import Dataset
from fedad.data.people import name_keys, random_numbers
from fedad.errors import DataError
from fedad.models.tensors import Tensors
from fedad.notes import Note
from fedad.objectives import objective_for
from fedad.results.recorder import Recorder, write_table
from fedad.training.driver import Driver, State
from fedad.training.hardware import Hardware
from fedad.training.local_backend import LocalBackend
from fedad.training.recipe import Recipe
from fedad.training.requests import Role
from fedad.training.site import ClientRows
from fedad.vertical.local_backend import VerticalBackend

_HELD_OUT: tuple[Role, ...] = ("val", "test")
_BORROWED_MODELS = Note(
    "An isolated client that trains nothing has no model, so each of its test people is scored by "
    "another client's, drawn at random. cross_site.csv has every model's own scores.",
    important=True,
)
_OVERSAMPLING_LEAKS = Note(
    "Oversampling shows the imaging centre who has a rare label, so a deployed vertical job never "
    "does it. To simulate such a job, add oversample=false."
)


class Simulation:
    """The `Federation` of `fedad train`. An audit's name marks the run as no result."""

    self_contained = False

    def __init__(self, config: Config, dataset: Dataset, audit: str | None = None) -> None:
        self.config, self.dataset, self.audit = config, dataset, audit
        self.clients = dataset.cohort.training_clients
        self.seen_before = provenance.warm_start(config, dataset, refuse=audit is None)
        self.objective = objective = objective_for(
            config.task, dataset.manifest.classes, config.horizon
        )
        if config.setting == "isolated":  # the clients' predictions are pooled, so they share units
            targets = objective.targets(dataset.manifest)[dataset.cohort.indices("train")]
            self.objective = objective.fit(objective.describe(targets))
        self.rows_by_owner = _rows_by_owner(config.setting, dataset)
        self.folder = provenance.run_folder(config, dataset.key, len(self.clients), audit or "")
        self.tables: dict[Role, dict[str | None, pd.DataFrame]] = {role: {} for role in _HELD_OUT}

    def hardware(self) -> Hardware:
        return Hardware.choose(self.config)

    def cohort_table(self) -> pd.DataFrame:
        return self.dataset.table

    def facts(self) -> dict[str, Any]:
        dataset, notes = self.dataset, list(self.dataset.notes)
        if self.config.setting == "isolated" and self.clients != dataset.cohort.clients:
            notes.append(_BORROWED_MODELS)
        if self.config.setting == "vertical" and self.config.oversample:
            notes.append(_OVERSAMPLING_LEAKS)
        facts = provenance.data_facts(self.config, dataset, self.seen_before)
        if self.config.task == "classification":
            counts = np.bincount(dataset.labels[dataset.cohort.indices("train")])
            facts["majority"] = dataset.manifest.classes[counts.argmax()]
        return facts | {
            "notes": notes,
            **({"audit": self.audit} if self.audit else {}),
        }

    def backends(
        self, recipe: Recipe, hardware: Hardware
    ) -> Iterator[tuple[str | None, LocalBackend]]:
        for position, (owner, clients) in enumerate(self.rows_by_owner.items()):
            states = self.folder / "checkpoints" / f"clients-{position}"
            given = self.dataset, clients, recipe, hardware, states, self.config.cache_dir
            self.backend = (
                VerticalBackend(*given)
                if recipe.is_vertical
                else LocalBackend(privacy.site_class(recipe)(*given), states / "server-half")
            )
            yield owner, self.backend

    def test(self, owner: str | None, driver: Driver, best: State) -> dict[str, Tensors]:
        for role in _HELD_OUT[:1] if self.config.search else _HELD_OUT:
            driver.evaluate(role, best.weights, best.round)
            self.tables[role][owner] = self.backend.site.prediction_table(role)
        return self.backend.personal_models() if self.config.setting == "federated" else {}

    def finish(self, recorder: Recorder, facts: dict[str, Any]) -> None:
        validation, test = (self.tables[role] for role in _HELD_OUT)
        validated = pd.concat(validation.values()).sort_index()
        if self.seen_before is not None:
            write_table(self.folder / "inherited.csv", self.seen_before.people)
        if self.config.search:
            recorder.finish_untested(validated, facts)
            return
        if None in test:
            recorder.finish(test[None], facts, validation=validated)
            return
        crossed = pd.concat(table.assign(trained_on=owner) for owner, table in test.items())
        scored_by = scoring_clients(crossed, self.clients, self.config.seed)
        own = crossed[crossed["trained_on"] == scored_by].drop(columns="trained_on")
        recorder.finish(own.sort_index(), facts, crossed, validated)


def scoring_clients(rows: pd.DataFrame, owners: Sequence[str], seed: int) -> np.ndarray:
    """Whose isolated model scores each row: its `client`'s, or else one drawn for its `subject`."""
    draws = random_numbers(name_keys(rows["subject"]), seed, "borrowed models")
    drawn = np.array(owners)[(draws * len(owners)).astype(int)]
    return np.where(rows["client"].isin(owners), rows["client"], drawn)


def _rows_by_owner(setting: str, dataset: Dataset) -> dict[str | None, dict[str, ClientRows]]:
    """For each model of a run, the clients that train or test it."""

    def rows_of(client: str | None) -> ClientRows:
        return ClientRows(*(dataset.cohort.indices(role, client) for role in ("train", *_HELD_OUT)))

    if setting in ("centralized", "vertical"):
        return {None: {"pooled": rows_of(None)}}
    clients = {client: rows_of(client) for client in dataset.cohort.clients}
    if setting == "federated":
        return {None: clients}
    owners = {client: rows for client, rows in clients.items() if len(rows.train)}
    if bare := [client for client, rows in owners.items() if not len(rows.val)]:
        raise DataError.listing(
            "setting=isolated stops each client on its own validation people, and these have none",
            bare,
        )
    everybody = dataset.cohort.indices("test")
    return {c: {c: ClientRows(rows.train, rows.val, everybody)} for c, rows in owners.items()}
