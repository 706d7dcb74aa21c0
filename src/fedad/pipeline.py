"""From a configuration to a finished run."""

import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from fedad import provenance
from fedad.config import Config
from fedad.console import say
from fedad.data import dataset as datasets
from fedad.data.dataset import Dataset
from fedad.errors import DataError
from fedad.models import model_io, weights
from fedad.results.recorder import Recorder, record
from fedad.results.run import Run
from fedad.results.summary import describe
from fedad.training import aggregators, checkpoints
from fedad.training.hardware import Hardware
from fedad.training.rounds import Loop
from fedad.training.simulation import Share, Simulation


def locate(config: Config) -> Path:
    """The run's folder, which is the same on any machine. Bad data or settings are refused."""
    check_model(config)
    return _Experiment(config, datasets.load(config)).folder


def run(config: Config, dataset: Dataset | None = None, audit: str | None = None) -> Run:
    """Train, resume or, if the run is finished already, only open it.

    An audit brings its own `dataset`, and its name marks the run as no result.
    """
    started = time.perf_counter()
    check_model(config)
    experiment = _Experiment(config, dataset or datasets.load(config), audit)
    earlier = Run(experiment.folder)
    if earlier.status == "finished":
        say("This run is finished already.")
    else:
        hardware = Hardware.choose(config)
        hardware.tune()
        facts = experiment.facts(hardware, earlier)
        say(announcement(config, facts, len(experiment.dataset.cohort.clients)))
        rows = experiment.dataset.cohort.rows.assign(fingerprint=experiment.dataset.fingerprints)
        with record(experiment.folder, config, rows, facts) as recorder:
            experiment.carry_out(hardware, recorder, started)
            shutil.rmtree(experiment.folder / "checkpoints")
    finished = Run(experiment.folder)
    say(describe(finished))
    return finished


def check_model(config: Config) -> None:
    aggregators.choose(config)
    for name in config.backbone.networks:
        from fedad.models.trunks import check_name  # only here, as timm is slow to import

        check_name(name)
    weights.locate(config.backbone)


@dataclass
class _Experiment:
    config: Config
    dataset: Dataset
    audit: str | None = None

    def __post_init__(self) -> None:
        cohort = self.dataset.cohort
        self.loops = _loops(self.config.setting, self.dataset)
        self.test_rows = {client: cohort.indices("test", client) for client in cohort.clients}
        self.folder = provenance.run_folder(
            self.config, self.dataset.key, len(cohort.clients), self.audit or ""
        )

    def facts(self, hardware: Hardware, earlier: Run) -> dict[str, Any]:
        dataset, rows = self.dataset, self.dataset.cohort.rows
        classes = dataset.manifest.classes
        counts = np.bincount(dataset.labels[dataset.cohort.indices("train")])
        facts = provenance.setup_facts(self.config, hardware, classes)
        return facts | {
            "synthetic": dataset.manifest.synthetic,
            "majority": classes[counts.argmax()],
            "data": {
                "id": dataset.id,
                "test_id": dataset.test_id,
                "key": dataset.key,
                "features": dataset.features_id,
                "people": rows["subject"].nunique(),
                "scans": len(rows),
            },
            "notes": [*map(str, dataset.notes), *provenance.notes(self.config, facts, earlier)],
            **({"audit": self.audit} if self.audit else {}),
        }

    def carry_out(self, hardware: Hardware, recorder: Recorder, started: float) -> None:
        history: list[dict[str, Any]] = []
        outcomes, tables = {}, {}
        for owner in self.loops:
            outcomes[owner], tables[owner] = self._train(owner, hardware, recorder, history)
        seconds = provenance.seconds(started, history)
        if None in self.loops:
            recorder.finish(tables[None], outcomes[None] | {"seconds": seconds})
            return
        crossed = pd.concat(table.assign(trained_on=owner) for owner, table in tables.items())
        own = crossed[crossed["trained_on"] == crossed["client"]].drop(columns="trained_on")
        facts = {"best_round": None, "rounds": None, "loops": outcomes, "seconds": seconds}
        recorder.finish(own.sort_index(), facts, crossed)

    def _train(
        self, owner: str | None, hardware: Hardware, recorder: Recorder, done: list[dict[str, Any]]
    ) -> tuple[dict[str, Any], pd.DataFrame]:
        """Run one loop, store its best model, and only then show that model the test set."""
        config, clients = self.config, self.dataset.cohort.clients
        method = aggregators.choose(config)
        simulation = Simulation(config, self.dataset, self.loops[owner], method, hardware)
        loop = Loop(config, method, simulation.model, simulation)
        tag = {} if owner is None else {"client": owner}
        best, history = checkpoints.fit(
            loop,
            self.folder / "checkpoints" / str(list(self.loops).index(owner)),
            lambda rows: recorder.history([*done, *(row | tag for row in rows)]),
            "Round" if owner is None else f"{owner}: round",
        )
        done += [row | tag for row in history]

        personal = loop.personal(best.kept) if config.setting == "federated" else {}
        models = dict([(owner, best.weights), *personal.items()])
        details = {
            "classes": self.dataset.manifest.classes,
            "table": msgspec.to_builtins(simulation.encoder),
        }
        model_io.save(self.folder, simulation.model.network, models, clients, details)
        probabilities = simulation.predict(best.weights, personal, self.test_rows)
        rows = np.concatenate(list(self.test_rows.values()))
        table = prediction_table(self.dataset, rows, probabilities)
        return provenance.outcome_facts(history, best.round), table


def prediction_table(dataset: Dataset, rows: np.ndarray, probabilities: np.ndarray) -> pd.DataFrame:
    """The contents of `predictions.csv`, in the cohort's order."""
    classes, scans = dataset.manifest.classes, dataset.cohort.rows.iloc[rows]
    table = scans[["subject", "label"]].assign(
        predicted=np.array(classes)[probabilities.argmax(axis=1)],
        **{f"p_{name}": column for name, column in zip(classes, probabilities.T, strict=True)},
    )
    return table.join(scans[["image", "site", "client"]]).sort_index()


def _loops(setting: str, dataset: Dataset) -> dict[str | None, dict[str, Share]]:
    """The clients of each round loop, by the loop's owner: None, or an isolated client."""
    indices = dataset.cohort.indices
    if setting == "centralized":
        return {None: {"pooled": Share(indices("train"), indices("val"))}}
    shares = {c: Share(indices("train", c), indices("val", c)) for c in dataset.cohort.clients}
    if setting == "federated":
        return {None: shares}
    if bare := [client for client, share in shares.items() if not len(share.val)]:
        raise DataError.listing(
            "setting=isolated stops each client on its own validation people, and these have none",
            bare,
        )
    return {client: {client: share} for client, share in shares.items()}


def announcement(config: Config, facts: dict[str, Any], clients: int) -> str:
    data = facts["data"]
    kind = "synthetic " * facts["synthetic"]
    how = config.agg["name"] if config.setting == "federated" else config.setting
    return (
        f"Training {config.backbone.name} ({how}, {clients} clients) on {data['scans']} {kind}"
        f"scans of {data['people']} people, with {facts['device']} in {facts['precision']}."
    )
