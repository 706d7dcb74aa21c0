"""The server's end of a job: agree on the task with the sites, then run the round loop."""

import shutil
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import numpy as np
import pandas as pd
import torch
from msgspec import to_builtins
from msgspec.structs import replace

from fedad import __version__, pipeline, provenance
from fedad.config import Config
from fedad.console import say
from fedad.data.features import TableEncoder
from fedad.data.sources import labels
from fedad.deploy import messages as m
from fedad.deploy.federation import Deployment
from fedad.deploy.job import Job, exposure
from fedad.deploy.link import Half
from fedad.deploy.local import Local
from fedad.deploy.roster import Roster
from fedad.errors import DataError
from fedad.models import model_io
from fedad.models.network import Network
from fedad.models.settings import ModelSettings, without_weights
from fedad.models.split import SplitModel
from fedad.results.recorder import Recorder, record
from fedad.results.run import Run
from fedad.seeds import digest
from fedad.training import aggregators, checkpoints
from fedad.training.hardware import Hardware
from fedad.training.inputs import standardize
from fedad.training.rounds import Loop

_SETS = {"val": "validation", "test": "test"}


class Coordinator:
    def __init__(self, job: Job, local: Local, channels: Mapping[str, m.Channel]) -> None:
        self.job, self.local, self.channels = job, local, channels
        self.config = replace(job.config, output_dir=local.output_dir)
        self.halves: dict[str, Half] = {}

    def exchange(self, site: str, frame: bytes) -> bytes:
        """Answer a site's call across the cut."""
        if site not in self.halves:
            return m.encode(m.Failure("this job has no cut"))
        return self.halves[site].answer(frame)

    def run(self) -> Run:
        """Train, resume or, if the run is finished already, only open it."""
        started, config = time.perf_counter(), self.config
        pipeline.check_model(config)
        self._enrol()
        key = digest({site: to_builtins(census) for site, census in self.censuses.items()})
        self.folder = provenance.run_folder(config, key, len(self.censuses), "deployed")
        earlier = Run(self.folder)
        if earlier.status == "finished":
            say("This run is finished already.")
            return earlier
        self.hardware.tune()
        facts = self._facts(earlier)
        say(pipeline.announcement(config, facts, len(self.censuses)))
        say("\n".join([exposure(config), *facts["notes"]]))
        with record(self.folder, config, None, facts) as recorder:
            self._carry_out(recorder, facts["notes"], started)
            shutil.rmtree(self.folder / "checkpoints")
        return Run(self.folder)

    def _enrol(self) -> None:
        """Settle the classes and the precision, and learn how much data the sites have."""
        job, own = self.job, Hardware.choose(self.local.place(self.config))
        channels = {site: self.channels[site] for site in job.sites}
        self.roster = roster = Roster(channels, job.quorum, own.device)
        join = m.Join(
            __version__,
            msgspec.structs.replace(job.config, backbone=without_weights(job.config.backbone)),
        )
        offers = roster.everyone(lambda site: roster.ask(site, join, m.Offer)[0]).values()

        found = [label for offer in offers for label in offer.labels]
        named = pd.Series(job.config.data.class_names or found, dtype=str)
        spelled = tuple(labels.spell(named, ()))
        self.classes = spelled if job.config.data.classes else labels.order(spelled)
        if len(set(self.classes)) < 2:
            raise DataError(f"Every site has only the label {self.classes[0]}.")
        precisions = {offer.precision for offer in offers}
        precisions |= {own.precision} if job.config.split != "none" else set()
        precision: m.Precision = precisions.pop() if len(precisions) == 1 else "fp32"
        self.hardware = Hardware(own.device, precision)
        self.devices = " + ".join(sorted({offer.device for offer in offers}))

        load = m.Load(self.classes, precision)
        self.censuses = roster.everyone(lambda site: self._census(site, load))
        self.training = np.sum([census.training for census in self.censuses.values()], axis=0)
        if problems := list(self._problems()):
            raise DataError.listing("The sites' data cannot be used together", problems)

    def _census(self, site: str, load: m.Load) -> m.Census:
        census, _ = self.roster.ask(site, load, m.Census)
        if len(census.training) != len(self.classes) or not sum(census.training):
            raise m.Fault("its counts do not fit the classes")
        if self.config.backbone.reads_table and census.summary is None:
            raise m.Fault("it sent no summary of its table")
        return census

    def _problems(self) -> Iterator[str]:
        for name, count in zip(self.classes, self.training, strict=True):
            if not count:
                yield f"Nobody in training has the label {name}. Choose labels with data.classes"
        for role, name in _SETS.items():
            if all(role in census.withheld for census in self.censuses.values()):
                yield f"Every site's {name} set is smaller than its --min-people"
        ids = Counter(census.id for census in self.censuses.values())
        if twins := [site for site, census in self.censuses.items() if ids[census.id] > 1]:
            yield f"The sites {', '.join(twins)} read the same rows"

    def _facts(self, earlier: Run) -> dict[str, Any]:
        config, censuses = self.config, self.censuses.values()
        facts = provenance.setup_facts(config, self.hardware, self.classes)
        facts["device"] = self.devices
        features = [census.features_id for census in censuses]
        return facts | {
            "deployed": True,
            "synthetic": config.data.name == "demo",
            "majority": self.classes[self.training.argmax()],
            "data": {
                "id": digest([census.id for census in censuses]),
                "test_id": digest([census.test_id for census in censuses]),
                "features": digest(features) if any(features) else None,
                "people": sum(census.people for census in censuses),
                "scans": sum(census.scans for census in censuses),
            },
            "notes": [*self._withholdings(), *provenance.notes(config, facts, earlier)],
        }

    def _withholdings(self) -> Iterator[str]:
        for site, census in self.censuses.items():
            for role in census.withheld:
                yield f"Site {site} has too few {_SETS[role]} people to report on them."
            if census.masked:
                yield f"Site {site} reports rare values as missing in: {', '.join(census.masked)}."

    def _carry_out(self, recorder: Recorder, notes: list[str], started: float) -> None:
        config, method = self.config, aggregators.choose(self.config)
        encoder = None
        if config.backbone.reads_table:
            summaries = [census.summary for census in self.censuses.values() if census.summary]
            encoder = TableEncoder.fit(summaries, config.backbone.table.clip)
        network = Network(
            ModelSettings.of(config), len(self.classes), encoder.width if encoder else 0
        )
        model = SplitModel(
            network.run_on(self.hardware.device, self.hardware.dtype), config.split, config.u_shaped
        )
        _equip(self.roster, config, model, m.Build(encoder, self.folder.name))

        sites = Deployment(config, model, method, self.hardware, self.roster, self.censuses)
        self.halves = sites.halves
        loop = Loop(config, method, model, sites)
        best, history = checkpoints.fit(loop, self.folder / "checkpoints" / "0", recorder.history)
        personal = loop.personal(best.kept)
        models = dict([(None, best.weights), *personal.items()])
        details = {"classes": self.classes, "table": msgspec.to_builtins(encoder)}
        model_io.save(self.folder, network, models, self.job.sites, details)

        tested = sites.evaluate("test", best.weights, personal)
        absent: dict[str, list[int]] = {site: [] for site in self.roster.lost}
        for row in history:
            for site in filter(None, row["absent"].split(";")):
                absent.setdefault(site, []).append(row["round"])
        recorder.finish_counts(
            {site: counts.confusion for site, counts in tested.items()},
            {site: counts.auc for site, counts in tested.items()},
            provenance.outcome_facts(history, best.round)
            | {
                "absent": absent,
                "notes": [*notes, *self._absences(absent)],
                "seconds": provenance.seconds(started, history),
            },
        )

    def _absences(self, absent: Mapping[str, list[int]]) -> Iterator[str]:
        for site, rounds in absent.items():
            if site in self.roster.lost:
                yield f"{self.roster.lost[site]} The test scores leave it out."
            if rounds:
                yield f"Site {site} missed {len(rounds)} of the rounds, from round {rounds[0]} on."


def _equip(roster: Roster, config: Config, model: SplitModel, build: m.Build) -> None:
    """Give the sites the layers that they run and never train, so that none needs a download."""
    network, backbone = model.network, config.backbone
    standardizes = bool(backbone.networks) and backbone.standardize
    # Feature sums take the whole trunk, wherever it is cut.
    stages = [s for s in backbone.frozen if standardizes or s in model.client_stages]
    layers = {module for layer in network.layers(stages) for module in layer.modules()}
    paths = {path for path, module in network.named_modules() if module in layers}
    frozen = {k: t for k, t in network.state_dict().items() if k.rpartition(".")[0] in paths}
    due = {}
    if standardizes:
        vector = network.head.center.double()
        due = {"count": torch.zeros((), dtype=torch.float64), "sum": vector, "squares": vector}

    def feature_sums(site: str) -> m.Tensors:
        _, sums = roster.ask(site, build, m.Done, frozen)
        m.check(sums, due, "its feature summary")
        return sums

    sums = roster.everyone(feature_sums)
    if standardizes:
        standardize(network, list(sums.values()))
        scaling = dict(network.head.named_buffers(recurse=False))
        roster.everyone(lambda site: roster.ask(site, m.Standardize(), m.Done, scaling))
