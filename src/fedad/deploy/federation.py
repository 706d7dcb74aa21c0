"""The server's end of a job: it agrees on the task with the sites, and runs the pipeline."""

import json
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd
from msgspec.structs import replace

from fedad import pipeline, provenance
from fedad.console import say
from fedad.data import sources
from fedad.data.sources import labels
from fedad.deploy import messages as m
from fedad.deploy import shared_people
from fedad.deploy.backend import RemoteBackend
from fedad.deploy.job import DeployedJob, Refusal
from fedad.deploy.machine import MachineSettings
from fedad.deploy.site_group import SiteGroup, SitesLost
from fedad.deploy.site_job import SET_NAMES, copy_checkpoints
from fedad.deploy.vertical import VerticalRemoteBackend
from fedad.errors import ConfigError, DataError, RunError
from fedad.models import weights
from fedad.models.settings import without_weights
from fedad.models.tensors import Tensors, prefixed
from fedad.notes import Note
from fedad.objectives import objective_for
from fedad.results import summed
from fedad.results.recorder import Recorder
from fedad.results.run import Run
from fedad.seeds import digest
from fedad.training.aggregator import overrides
from fedad.training.driver import Driver, State
from fedad.training.hardware import Hardware
from fedad.training.recipe import Recipe, build_aggregator
from fedad.training.requests import Evaluate
from fedad.training.sums import from_numbers, to_arrays
from fedad.training.table_sums import Vocabulary


class Deployment:
    """The `Federation` of sites on other machines, which `channels` reach."""

    self_contained = True  # the run's folder is sent to another machine
    folder: Path  # known once the sites have described their data

    def __init__(
        self, job: DeployedJob, machine: MachineSettings, channels: Mapping[str, m.Channel]
    ) -> None:
        self.job, self.machine, self.channels = job, machine, channels
        self.config = replace(job.config, output_dir=machine.output_dir)
        self.clients = job.trainers
        self.backend: RemoteBackend | None = None
        self._continues: Path | None = None
        self._absent_from: dict[str, int] = {}

    def exchange(self, site: str, frame: bytes) -> bytes:
        """Answer a site's call across the cut, or pass on its call to another site."""
        if self.backend is None or site not in self.backend.sessions:
            return self.sites.relay(site, frame)
        return self.backend.sessions[site].answer(frame)

    def run(self) -> Run:
        """Train, resume or, if the run is finished already, only open it."""
        started = time.perf_counter()
        try:
            self.job.require_known_code(self.machine.consent.modules)
        except Refusal as refusal:
            raise ConfigError(f"The server refuses the job: {refusal}") from None
        pipeline.check_model(self.config)
        say("\n".join(self.job.disclosures()))
        self._enrol()
        while True:
            try:
                run = pipeline.execute(self.config, self, started)
                break
            except SitesLost as loss:
                self._go_on_without(loss)
        if self.backend and run.tested:  # until then, the sites keep their checkpoints
            with suppress(SitesLost):
                self.sites.total(m.Close())
                self.sites.tell_imaging(m.Close())
        return run

    def _go_on_without(self, loss: SitesLost) -> None:
        """Branch off another run from the last finished round. The complete one can resume."""
        sites, history = self.sites, Run(self.folder).history
        left = len(sites.present) - len(loss.explanations)
        if left < self.job.quorum:
            needs = (
                f"The run needs {self.job.quorum} of its {len(self.job.sites)} sites (--quorum)."
            )
            raise RunError(f"{loss} {needs}") from None
        sites.lost |= loss.explanations
        self._absent_from |= dict.fromkeys(
            loss.explanations, 1 if history is None else len(history) + 1
        )
        say(
            f"{' '.join(loss.explanations.values())} Going on with {left} of {len(self.job.sites)} "
            "sites, as another run."
        )
        self._continues, self.folder = self.folder, self._locate()
        if not Run(self.folder).complete:
            copy_checkpoints(self._continues, self.folder)

    def _enrol(self) -> None:
        """Agree on keys, classes and precision, and learn how much data the sites have in all."""
        job, config = self.job, self.config
        own = Hardware.choose(self.machine.place(config))
        self.sites = sites = SiteGroup(job, self.channels, own.device)
        told = replace(job.config, backbone=without_weights(config.backbone))
        offers = sites.ask(m.Join(replace(job, config=told)), m.Offer, sites=job.members)
        if keys := {site: offer.key for site, offer in offers.items() if offer.key}:
            sites.ask(m.ShareKeys(keys), m.Plain, sites=job.members)
        precisions = {offer.precision for offer in offers.values()}
        precisions |= {own.precision} if config.split != "none" else set()
        precision: m.Precision = precisions.pop() if len(precisions) == 1 else "fp32"
        self._hardware = Hardware(own.device, precision)
        self._devices = " + ".join(sorted({offer.device for offer in offers.values()}))

        classes = self._classes() if config.task == "classification" else ()
        self.objective = objective_for(config.task, classes, config.horizon)
        if job.imaging and not sites.total(m.Match("everybody"))["sharing"]:
            raise DataError(
                f"{job.sites[0]} and {job.imaging} have no people in common. Both must give a "
                "person the same ID in data.columns.subject."
            )
        sites.tell_imaging(m.Load((), precision))
        load = partial(self._load, min_people=max(offer.min_people for offer in offers.values()))
        load(request := m.Load(classes, precision))
        # Under privacy a role follows from the ID already, and no exact count may leave a site.
        matches = len(job.sites) > 1 and not config.privacy.epsilon
        self._shared = list(shared_people.keep_apart(sites, request, load)) if matches else []
        self._notes = sites.names("notes")
        self._vocabulary = self._categories() if config.backbone.reads_table else {}
        self.config = replace(config, data=sources.resolved(config.data, self._vocabulary))
        self.folder = self._locate()

    def _load(self, request: m.Load, min_people: int) -> None:
        counts, self._by_id = self.sites.total(request), request.by_id
        self._counts: dict[str, Any] = {n: t.round().long().tolist() for n, t in counts.items()}
        self._hashes = self.sites.names("hashes")
        if problems := list(self._problems(min_people)):
            raise DataError.listing("The sites' data cannot be used together", problems)

    def _classes(self) -> tuple[str, ...]:
        named = self.config.data.class_names
        found = named or sorted(self.sites.names("labels").elements())
        spelled = tuple(labels.spell(pd.Series(found, dtype=str), ()))
        if len(set(spelled)) < 2:
            raise DataError(f"Every site has only the label {spelled[0]}.")
        return spelled if named else labels.order(spelled)

    def _categories(self) -> Vocabulary:
        """Each site lists every column with its position, and with each of its categories."""
        positions: dict[str, list[int]] = defaultdict(list)
        levels: dict[str, list[str]] = defaultdict(list)
        for entry, sites in self.sites.names("categories").items():
            name, detail = json.loads(entry)
            if isinstance(detail, int):
                positions[name] += [detail] * sites
            else:
                levels[name].append(detail)
        if not positions:
            raise DataError("No site offers data.features: use a backbone that reads only images.")
        firsts = sum(own.count(0) for own in positions.values())  # one for each site with a table
        if odd := sorted(n for n, own in positions.items() if len(own) < firsts):
            raise DataError(f"The sites differ in data.features: {', '.join(odd)}")
        names = sorted(positions, key=lambda name: (min(positions[name]), name))
        return {name: tuple(sorted(levels[name])) for name in names}

    def _problems(self, min_people: int) -> Iterator[str]:
        counts = self._counts
        if not counts:  # a private site counts nothing exactly
            return
        for name, count in zip(self.objective.facts()["classes"], counts["classes"], strict=False):
            if not count:
                yield f"Nobody in training has the label {name}. Choose labels with data.classes"
        for role, name in SET_NAMES.items():
            consented = role == "test" and self.config.test_site is not None
            if counts[f"people/{role}"] < (min_people if self.job.masked else 1):
                yield f"The {name} set is smaller than the sites' --min-people"
            elif self.job.masked and counts[f"sites/{role}"] == 1 and not consented:
                yield (
                    f"Only one site reports on {name} people, so the sum would be its own counts. "
                    "That needs --unmasked"
                )
        if self.job.masked and any(n.startswith("holders/") and c == 1 for n, c in counts.items()):
            yield (
                "Only one site has one of the model's inputs, so that branch's sum would be the "
                "site's own update. That needs --unmasked"
            )
        if duplicates := sum(n for h, n in self._hashes.items() if h.startswith("rows ") and n > 1):
            yield f"{duplicates} of the sites read the same rows"

    def _digest(self, kind: str) -> str | None:
        found = sorted(h for h in self._hashes.elements() if h.startswith(f"{kind} "))
        return digest(found) if found else None

    def _key(self) -> str:
        """All that the sites decide about the result, who was lost included."""
        withheld = sorted(self._notes.items())
        absent = sorted(self._absent_from.items())
        return digest(self.job.sites, self.job.masked, self._digest("key"), withheld, absent)

    def _locate(self) -> Path:
        prefix = "deployed-incomplete" if self._absent_from else "deployed"
        return provenance.run_folder(self.config, self._key(), len(self.clients), prefix)

    def hardware(self) -> Hardware:
        return self._hardware

    def cohort_table(self) -> None:
        return None

    def facts(self) -> dict[str, Any]:
        counts, classes = self._counts, self.objective.facts()["classes"]
        notes = list(self._shared)
        for entry, sites in self._notes.items():
            text, important = json.loads(entry)
            times = f" This holds for {sites} sites." if sites > 1 else ""
            notes.append(Note(text + times, important=important))
        for explanation in self.sites.lost.values():
            rest = "The run went on without it, and the test scores leave it out."
            notes.append(Note(f"{explanation} {rest}", important=True))
        from_file = str(weights.identify(self.config.backbone)).startswith("sha256:")
        return {
            **({"warm_start": {"people": 0, "known": False}} if from_file else {}),
            "deployed": True,
            "masked": self.job.masked,
            **({"roles_by_id": True} if self._by_id or self.job.imaging else {}),
            "personal": overrides(build_aggregator(self.config.agg), "personal"),
            "identity": provenance.run_identity(self.config, self._key(), len(self.clients)),
            "device": self._devices,
            "synthetic": self.config.data.name == "demo",
            "majority": classes[np.argmax(counts["classes"])] if classes and counts else None,
            "data": {
                "id": self._digest("rows"),
                "test_id": digest(self._digest("test_id"), sorted(self.sites.lost)),
                "key": self._key(),
                "features": self._digest("features"),
                "people": counts.get("people"),
                "scans": counts.get("scans"),
            },
            "absent": {site: [] for site in self.sites.lost},
            "notes": sorted(notes),
        }

    def backends(self, recipe: Recipe, hardware: Hardware) -> Iterator[tuple[None, RemoteBackend]]:
        earlier = self._continues.name if self._continues else None
        self.sites.total(m.Open(self.folder.name, earlier))
        self.sites.tell_imaging(m.Open(self.folder.name))
        states = self.folder / "checkpoints"
        kind = VerticalRemoteBackend if self.job.imaging else RemoteBackend
        self.backend = kind(self.sites, self._vocabulary, recipe, hardware, states)
        yield None, self.backend

    def test(self, owner: str | None, driver: Driver, best: State) -> dict[str, Tensors]:
        assert self.backend
        self._scores: dict[str, Any] = {}
        if self.config.search:
            return {}
        driver.evaluate("val", best.weights, best.round)  # for each site's validation.csv

        def ask(step: str, given: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
            return to_arrays(self.sites.total(m.Score(step), from_numbers(given)))

        task = msgspec.to_builtins(driver.objective)
        facts = {"majority": self.facts().get("majority")}
        if self.config.privacy.epsilon is None:
            self.backend.total(Evaluate("test", best.round), prefixed("weights/", best.weights))
            self._scores = summed.score(task | facts, ask)
        else:
            self._scores = summed.noisy(task, driver.evaluate("test", best.weights, best.round))
        details = task | {"table": msgspec.to_builtins(driver.encoder)}
        saved = self.sites.ask(m.Save(details, facts), m.Saved, self.backend.personal_tensors())
        self.sites.tell_imaging(m.Save({}, {}))
        if own := {site: answer.scores for site, answer in saved.items() if answer.scores}:
            self._scores |= {"clients": own, "sites": own}
        return {}

    def finish(self, recorder: Recorder, facts: dict[str, Any]) -> None:
        rounds = range(1, facts["rounds"] + 1)
        absent = {s: [r for r in rounds if r >= first] for s, first in self._absent_from.items()}
        recorder.finish_scored(self._scores, facts | {"absent": absent})
