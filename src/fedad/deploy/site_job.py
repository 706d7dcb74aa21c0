"""What a site does for a job: it reads its data, runs the engine's `Site`, and keeps its files."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np
import torch
from msgspec.structs import replace

from fedad import privacy
from fedad.config import Config
from fedad.console import say
from fedad.data.dataset import Dataset
from fedad.data.features import Summary
from fedad.data.holdout import ROLES
from fedad.deploy import messages as m
from fedad.deploy import name_union, site_data
from fedad.deploy.job import DeployedJob, Refusal
from fedad.deploy.link import RemoteLink
from fedad.deploy.machine import MachineSettings
from fedad.deploy.peers import Peers
from fedad.deploy.shared_people import SharedPeople
from fedad.errors import RunError
from fedad.files import atomic
from fedad.models import model_io
from fedad.models.network import Network
from fedad.models.settings import ModelSettings, without_weights
from fedad.models.split import SplitModel
from fedad.models.tensors import Tensors
from fedad.notes import Note
from fedad.results import scoring, summed
from fedad.results.recorder import write_table
from fedad.seeds import digest
from fedad.training import branches, requests
from fedad.training.hardware import Hardware
from fedad.training.recipe import Recipe
from fedad.training.site import ClientRows
from fedad.training.sums import Sums, from_numbers, to_arrays
from fedad.vertical.clinic import Clinic

SET_NAMES = {"val": "validation", "test": "test"}
_FIGURE = re.compile(r"(?<![\w.])\d[\d,]*(\.\d+)?\b")
_BRACKETED_FIGURE = re.compile(r" \([^()]*\d\)")


class SiteJob:
    """`config` is the job's, as this site has accepted it."""

    def __init__(
        self,
        name: str,
        job: DeployedJob,
        config: Config,
        machine: MachineSettings,
        server: m.Channel,
        peers: Peers,
    ) -> None:
        self.name, self.job, self.machine, self.server = name, job, machine, server
        self.config = replace(config, backbone=without_weights(config.backbone))
        self.peers, self.hardware = peers, Hardware.choose(config)
        self.shared_people = SharedPeople(peers, job.sites, machine.consent.matching)
        self.names: dict[m.Topic, list[str]] = {"labels": []}
        self.summaries: list[Summary] = []
        if config.task == "classification":
            # Without the job's classes, which could hide the rows that bear the site's name.
            own = replace(config.data, classes=machine.data.classes)
            rows = site_data.read(own, name, lacks="files" if job.imaging else None).rows
            self.names["labels"] = sorted(set(rows["label"]))

    def answer(self, request: requests.Request, tensors: Tensors) -> Sums:
        """This site's part of the sum that `request` asks for."""
        match request:
            case m.ListNames():
                if request.topic == "labels" and self.job.config.data.classes:
                    raise Refusal("the job names its classes, so it needs no list of labels")
                return name_union.tabulate(self.names[request.topic], request.shape)
            case m.Load():
                return self._load(request)
            case m.Match():
                return self.shared_people.ask(request, self.dataset)
            case m.Open():
                self._open(request)
            case requests.Build():
                self._build(request, tensors)
            case m.Close():
                shutil.rmtree(self._folder(self.run) / "checkpoints", ignore_errors=True)
            case m.Score():
                return self._unless_withheld("test", self._score(request, tensors))
            case _:
                sums = self.site.answer(request, tensors)  # type: ignore[arg-type]
                return self._unless_withheld(getattr(request, "role", type(request)), sums)
        return {}

    def answer_peer(self, site: str, request: m.PeerRequest, tensors: Tensors) -> m.Message:
        """Another site may only ask which people the two share, and under privacy not even that."""
        if not isinstance(request, m.Match) or self.config.privacy.epsilon:
            raise Refusal(f"it does not answer {type(request).__name__} from {site}")
        return m.Plain(), self.shared_people.answer(site, request, tensors, self.dataset)

    def save(self, request: m.Save, beyond_cut: Tensors) -> m.Saved:
        """Keep the predictions, scores and personal model. Only an unmasked job gets the scores."""
        folder, test = self._folder(self.run), self.site.prediction_table("test")
        training = self.training if len(self.training) else None
        scores = scoring.score(self.task | request.facts, test, training) if len(test) else None
        with self._writing(folder):
            write_table(folder / "predictions.csv", test)
            write_table(folder / "validation.csv", self.site.prediction_table("val"))
            with atomic(folder / "scores.json") as scratch:
                scratch.write_bytes(msgspec.json.format(msgspec.json.encode(scores)))
            if own := self._personal() | beyond_cut:
                network = self.site.model.network
                model_io.save_personal(
                    folder, network, self.name, own, self.job.trainers, request.details
                )
        say(f"Site {self.name} keeps its predictions and scores in {folder}")
        if self.job.masked or "test" in self.withheld or scores is None:
            return m.Saved()
        return m.Saved({key: scores[key] for key in ("people", "scans", "test", "intervals")})

    def _personal(self) -> Tensors:
        return self.site.learner.personal(self.name)

    def _dataset(self, request: m.Load) -> Dataset:
        return site_data.load(self.config, self.name, request.by_id, self.shared_people.left_out)

    def _read(self, request: m.Load) -> None:
        job = self.job
        data = replace(job.config.data, classes=request.classes or None)
        # The classes pass the site's rules again, since they now come from the other sites too.
        agreed = replace(job, config=replace(job.config, data=data, precision=request.precision))
        config = self.machine.accept(agreed, self.name, job.sites)
        self.config = replace(config, backbone=self.config.backbone)
        self.hardware = Hardware.choose(self.config)
        self.dataset = self._dataset(request)
        for note in self.dataset.notes:
            say(f"Site {self.name}: {note}")

    def _load(self, request: m.Load) -> Sums:
        own = set(map(str.casefold, self.names["labels"]))
        if own and own.isdisjoint(map(str.casefold, request.classes)):
            raise Refusal("it has none of the labels in data.classes")
        self._read(request)
        job, dataset, minimum = self.job, self.dataset, self.machine.consent.min_people
        self.rows = {role: dataset.cohort.indices(role) for role in ROLES}
        people = {role: site_data.count_people(dataset, rows) for role, rows in self.rows.items()}
        if self.name in job.trainers and people["train"] < minimum:
            raise Refusal(f"fewer than {minimum} of its people would train (--min-people)")
        self.training = dataset.cohort.rows.iloc[self.rows["train"]]
        self.withheld: set[object] = set()
        notes = [*self._withhold(people), *self._warnings()]
        self.names["notes"] = [json.dumps([note.text, note.important]) for note in notes]
        levels = self.summaries[0].columns.items() if self.config.backbone.reads_table else ()
        self.names["categories"] = [
            json.dumps(entry, ensure_ascii=False)
            for position, (name, column) in enumerate(levels)
            for entry in ([name, position], *([name, level] for level in column.categories))
        ]
        hashes = {
            "rows": site_data.rows_digest(dataset),
            "key": digest(self.name, dataset.key),
            "test_id": dataset.test_id if people["test"] >= minimum else None,
            "features": dataset.features_id,
        }
        self.names["hashes"] = [f"{kind} {value}" for kind, value in hashes.items() if value]

        reported = {role: 0 if role in self.withheld else people[role] for role in SET_NAMES}
        labels = self.training["label"]
        held = branches.has_input(dataset, ModelSettings.of(self.config), [self.rows["train"]])
        counts = {
            "people": sum(people.values()),
            "scans": len(dataset.fingerprints),
            "classes": [(labels == name).sum() for name in dataset.manifest.classes],
            **{f"people/{role}": count for role, count in reported.items()},
            **{f"sites/{role}": count > 0 for role, count in reported.items()},
            **{f"holders/{branch}": own.sum() for branch, own in held.items()},
        }
        return from_numbers(counts)

    def _withhold(self, people: dict[str, int]) -> Iterator[Note]:
        """Decide what covers too few people to be sent, and say so for the run's notes."""
        dataset, minimum = self.dataset, self.machine.consent.min_people
        who = "A site" if self.job.masked else f"Site {self.name}"
        # Under masks a small set is only part of a sum, unless it crosses a cut scan by scan.
        exposed = not self.job.masked or self.config.split != "none"
        for role, name in SET_NAMES.items():
            if exposed and 0 < people[role] < minimum:
                self.withheld.add(role)
                yield Note(f"{who} has too few {name} people to report on them.")
        summary, hidden = site_data.summary_without_rare(dataset, minimum)
        self.summaries = [summary]
        train, pixels = self.rows["train"], dataset.pixels
        images = (pixels.parts or (pixels,)) if pixels else ()
        pictured = [train[np.array(image.fingerprints)[train] != ""] for image in images]
        holders = [site_data.count_people(dataset, rows) for rows in pictured]
        yield from self._lacking(who, holders)
        if any(0 < count < minimum for count in holders) and self.config.backbone.standardize:
            self.withheld.add(requests.DescribeFeatures)
            hidden = (*hidden, "image features")
        if hidden:
            yield Note(f"{who} reports rare values as missing in: {', '.join(hidden)}.")

    def _lacking(self, who: str, image_holders: list[int]) -> Iterator[Note]:
        """So that a site which only forgot to offer an input does not go unnoticed."""
        names = self.job.config.image_names if image_holders[1:] else ["image"]
        lacking = [name for name, count in zip(names, image_holders, strict=False) if not count]
        if self.config.backbone.reads_table and not self.dataset.manifest.features.count().any():
            lacking.append("table")
        if lacking and len(self.training):
            text = f"{who} has no {' or '.join(lacking)}, and trains the rest of the model."
            yield Note(text, important=True)

    @property
    def _where(self) -> str:
        return "a site" if self.job.masked else f"site {self.name}"

    def _own_settings(self) -> Iterator[Note]:
        own, wanted = self.config.data, self.job.config.data
        chosen = {
            "roles_from": self.config.roles_from,
            "data.columns.role": own.columns.role and not wanted.columns.role,
            "data.where": set(own.where) - set(wanted.where),
            "data.relabel": set(own.relabel) - set(wanted.relabel),
        }
        if keys := [key for key, differs in chosen.items() if differs]:
            yield Note(f"At {self._where}: it has its own {' and '.join(keys)}.", important=True)

    def _warnings(self) -> Iterator[Note]:
        """The notes that change what the result means, without the site's own figures."""
        yield from self._own_settings()
        for note in self.dataset.notes:
            if isinstance(note, Note) and note.important:
                text = _FIGURE.sub("#", _BRACKETED_FIGURE.sub("", note.text)).removesuffix(".")
                yield Note(f"At {self._where}: {text}.", important=True)

    def _unless_withheld(self, what: object, sums: Sums) -> Sums:
        return {n: torch.zeros_like(t) for n, t in sums.items()} if what in self.withheld else sums

    def _open(self, request: m.Open) -> None:
        self.run, folder = request.run, self._folder(request.run)
        with self._writing(folder):
            write_table(folder / "cohort.csv", self.dataset.table)
            with atomic(folder / "config.yaml") as scratch:
                scratch.write_bytes(msgspec.yaml.encode(self.config))
            if request.continues:
                copy_checkpoints(self._folder(request.continues), folder)
        # Across a cut, even a prediction that stays here would send its scan's activations.
        unused = self.withheld if self.config.split != "none" else ()
        rows = {role: own for role, own in self.rows.items() if role not in unused}
        self.hardware.tune()
        recipe = Recipe.of(self.config)
        self.site = (Clinic if recipe.is_vertical else privacy.site_class(recipe))(
            self.dataset,
            {self.name: ClientRows(**rows)},
            recipe,
            self.hardware,
            folder / "checkpoints",
            self.config.cache_dir,
        )
        self.site.summaries = self.summaries if self.site.summaries else []

    def _build(self, request: requests.Build, frozen: Tensors) -> None:
        recipe, hardware = self.site.recipe, self.hardware
        self.task = msgspec.to_builtins(request.objective)
        table_width = request.encoder.width if request.encoder else 0
        network = Network(recipe.model, request.objective.width, table_width, pretrained=False)
        network.load_state_dict(frozen, strict=False)
        network.run_on(hardware.device, hardware.dtype)
        self._connect(request, network)

    def _connect(self, request: requests.Build, network: Network) -> None:
        model = SplitModel(network, self.config.split, self.config.u_shaped)
        self.site.build(request, model, RemoteLink(self.server, self.hardware.device))

    def _score(self, request: m.Score, tensors: Tensors) -> Sums:
        given, test = to_arrays(tensors), self.site.prediction_table("test")
        return from_numbers(summed.site_sums(request.step, given, self.task, test, self.training))

    def _folder(self, run: str) -> Path:
        return Path(self.config.output_dir) / f"{run}-at-{self.name}"

    @contextmanager
    def _writing(self, folder: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(f"cannot write {folder}: {error}") from error


def copy_checkpoints(source: Path, target: Path) -> None:
    """Let the run in `target` go on from where the one in `source` stopped."""
    shutil.rmtree(target / "checkpoints", ignore_errors=True)
    if (source / "checkpoints").exists():
        shutil.copytree(source / "checkpoints", target / "checkpoints")
