"""A site's end of a job: the simulator's client, over the site's own data."""

import dataclasses
import hashlib
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from msgspec.structs import replace

from fedad import __version__
from fedad.console import say
from fedad.deploy import holdings
from fedad.deploy import messages as m
from fedad.deploy.job import exposure
from fedad.deploy.link import RemoteLink
from fedad.deploy.local import Local, Refusal
from fedad.errors import FedadError, RunError
from fedad.models.network import Network
from fedad.models.settings import ModelSettings, without_weights
from fedad.models.split import SplitModel
from fedad.models.tensors import Tensors, under
from fedad.pipeline import prediction_table
from fedad.results import metrics
from fedad.results.recorder import write_table
from fedad.seeds import digest
from fedad.training import aggregators
from fedad.training.batches import Store
from fedad.training.client import Client, summed_loss
from fedad.training.hardware import Hardware
from fedad.training.inputs import Inputs
from fedad.training.messages import Task

Answer = tuple[m.Message, Tensors]

_HELD_OUT: tuple[m.Role, ...] = ("val", "test")


class Site:
    def __init__(self, name: str, local: Local, server: m.Channel) -> None:
        self.name, self.local, self.server = name, local, server
        self.device = torch.device("cpu")
        # Calls arrive on many threads, and torch keeps its device and its thread pool per thread.
        self._worker = ThreadPoolExecutor(1)

    def answer(self, frame: bytes) -> bytes:
        return self._worker.submit(self._answer, frame).result()

    def _answer(self, frame: bytes) -> bytes:
        """Errors name rows, people and paths, so their text goes to the site's terminal only."""
        try:
            return m.encode(*self._handle(*m.decode(frame, m.Request, self.device)))
        except Refusal as refusal:
            detail = reason = f"it refuses the job: {refusal}"
        except m.Fault as fault:
            detail, reason = str(fault), "it had no usable message from the server"
        except FedadError as error:
            detail, reason = str(error), "its data or settings are at fault; its terminal says why"
        except Exception as error:
            detail = traceback.format_exc()
            reason = f"it failed with {type(error).__name__}; its terminal has the details"
        say(f"Site {self.name}: {detail}")
        return m.encode(m.Failure(reason))

    def _handle(self, request: m.Request, tensors: Tensors) -> Answer:
        match request:
            case m.Join():
                return self._join(request), {}
            case m.Load():
                return self._load(request), {}
            case m.Build():
                return m.Done(), self._build(request, tensors)
            case m.Standardize():
                self.client.model.network.head.load_state_dict(tensors, strict=False)
                return m.Done(), {}
            case m.Train():
                return self._train(request, tensors)
            case m.Evaluate():
                return self._evaluate(request.role, tensors), {}

    def _join(self, request: m.Join) -> m.Offer:
        if request.version != __version__:
            raise Refusal(f"the site has fedad {__version__}, and the server {request.version}")
        request.config.check()
        config = self.local.accept(request.config)
        self.config = config = replace(config, backbone=without_weights(config.backbone))
        say(f"Site {self.name} joins a job. {exposure(config)}")
        hardware = Hardware.choose(config)
        # Without the job's classes, which could hide the rows that bear the site's name.
        own = replace(config.data, classes=self.local.data.classes)
        self.labels = tuple(sorted(set(holdings.read(own, self.name).rows["label"])))
        labels = () if request.config.data.classes else self.labels
        return m.Offer(labels, hardware.precision, hardware.name)  # type: ignore[arg-type]

    def _load(self, request: m.Load) -> m.Census:
        config, fewest = self.config, self.local.policy.fewest
        data = replace(config.data, classes=request.classes)
        # The classes pass the site's rules again, since they now come from the other sites too.
        config = self.local.accept(replace(config, data=data, precision=request.precision))
        if set(map(str.casefold, self.labels)).isdisjoint(map(str.casefold, request.classes)):
            raise Refusal("it has none of the labels in data.classes")
        dataset = holdings.load(config, self.name)
        rows = dataset.cohort.indices
        if holdings.headcount(dataset, rows("train")) < fewest:
            raise Refusal(f"fewer than {fewest} of its people would train (--min-people)")
        self.config, self.dataset = config, dataset
        self.withheld = tuple(r for r in _HELD_OUT if holdings.headcount(dataset, rows(r)) < fewest)
        for note in dataset.notes:
            say(f"Site {self.name}: {note}")
        summary, masked = holdings.guarded_summary(dataset, fewest)
        pictured = dataset.cohort.rows["image"] != ""
        self.summed = np.intersect1d(rows("train"), np.flatnonzero(pictured))
        few = 0 < holdings.headcount(dataset, self.summed) < fewest
        if few and dataset.pixels and config.backbone.standardize:
            self.summed, masked = self.summed[:0], (*masked, "image features")
        counts = np.bincount(dataset.labels[rows("train")], minlength=len(request.classes))
        return m.Census(
            people=dataset.cohort.rows["subject"].nunique(),
            scans=len(dataset.labels),
            training=tuple(counts.tolist()),
            withheld=self.withheld,
            summary=summary if config.backbone.reads_table else None,
            masked=masked,
            id=holdings.identity(dataset),
            test_id="" if "test" in self.withheld else dataset.test_id,
            features_id=dataset.features_id,
            key=dataset.key,
        )

    def _build(self, request: m.Build, frozen: Tensors) -> Tensors:
        config, dataset, encoder = self.config, self.dataset, request.encoder
        self.folder = Path(config.output_dir) / f"{request.run}-at-{self.name}"
        self._keep("cohort.csv", dataset.cohort.rows)
        hardware = Hardware.choose(config)
        hardware.tune()
        self.device = hardware.device
        classes, width = len(dataset.manifest.classes), encoder.width if encoder else 0
        network = Network(ModelSettings.of(config), classes, width, pretrained=False)
        network.load_state_dict(frozen, strict=False)
        network.run_on(hardware.device, hardware.dtype)
        if dataset.pixels:
            # The cache knows weights by their name, and these came without one.
            weights = hashlib.sha256(m.encode(m.Done(), frozen)).hexdigest()
            pixels = dataclasses.replace(dataset.pixels, key=digest(dataset.pixels.key, weights))
            dataset = dataclasses.replace(dataset, pixels=pixels)
        inputs = Inputs(config, dataset, network, encoder, hardware)
        self.client = Client(
            SplitModel(network, config.split, config.u_shaped),
            aggregators.choose(config),
            config,
            hardware,
            Store(inputs.arrays, hardware.device),
            RemoteLink(self.server, hardware.device),
        )
        standardizes = dataset.pixels and config.backbone.standardize
        return inputs.feature_sums(self.summed) if standardizes else {}

    def _train(self, request: m.Train, tensors: Tensors) -> Answer:
        task = Task(
            round=request.round,
            client=self.name,
            seed=request.seed,
            weights=under("weights/", tensors),
            hints=under("hints/", tensors),
            rates=request.rates,
            loss_scale=request.loss_scale,
        )
        done = self.client.train(task, self.dataset.cohort.indices("train"))
        report = m.Trained(done.steps, done.loss, done.loss_scale, done.bytes_up, done.bytes_down)
        return report, done.weights

    def _evaluate(self, role: m.Role, weights: Tensors) -> m.Counts | m.Done:
        rows, withheld = self.dataset.cohort.indices(role), role in self.withheld
        # Across a cut, even a prediction that stays here would send its scan's activations.
        if not len(rows) or (withheld and self.client.model.is_split):
            return m.Done()
        self.client.learner.load(weights)
        labels, probabilities = self.dataset.labels[rows], self.client.predict(rows)
        if not np.isfinite(probabilities).all():
            raise Refusal("the model's predictions are not finite. Try a lower lr")
        if role == "test":
            self._keep("predictions.csv", prediction_table(self.dataset, rows, probabilities))
            say(f"Site {self.name} keeps its predictions in {self.folder}")
        if withheld:
            return m.Done()
        confusion = metrics.confusion(labels, probabilities).tolist()
        if role == "val":
            return m.Counts(confusion, loss=summed_loss(labels, probabilities))
        return m.Counts(confusion, auc=metrics.scores(labels, probabilities)["auc"])

    def _keep(self, name: str, table: pd.DataFrame) -> None:
        try:
            write_table(self.folder / name, table)
        except OSError as error:
            raise RunError(f"cannot write {self.folder}: {error}") from error
