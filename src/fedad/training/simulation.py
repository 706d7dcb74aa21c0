"""A federation in one process: one working model plays each client in turn."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from fedad.config import Config
from fedad.data.dataset import Dataset
from fedad.data.features import TableEncoder, summarize
from fedad.models.network import Network
from fedad.models.settings import ModelSettings
from fedad.models.split import SplitModel
from fedad.models.tensors import Tensors
from fedad.results import metrics
from fedad.training.aggregators import Aggregator
from fedad.training.batches import Store
from fedad.training.client import Client, summed_loss
from fedad.training.hardware import Hardware
from fedad.training.inputs import Inputs, standardize
from fedad.training.messages import Task, Update
from fedad.training.server import Server


@dataclass(frozen=True)
class Share:
    """A client's rows in the data set."""

    train: np.ndarray
    val: np.ndarray


class Simulation:
    def __init__(
        self,
        config: Config,
        dataset: Dataset,
        shares: dict[str, Share],
        method: Aggregator,
        hardware: Hardware,
    ) -> None:
        self.shares = shares
        self.sizes = {client: len(share.train) for client, share in shares.items()}
        self.labels = dataset.labels
        self.encoder = None
        if config.backbone.reads_table:
            table = dataset.manifest.features
            summaries = [summarize(table.iloc[share.train]) for share in shares.values()]
            self.encoder = TableEncoder.fit(summaries, config.backbone.table.clip)

        width = self.encoder.width if self.encoder else 0
        network = Network(ModelSettings.of(config), len(dataset.manifest.classes), width)
        network.run_on(hardware.device, hardware.dtype)
        inputs = Inputs(config, dataset, network, self.encoder, hardware)
        if dataset.pixels and config.backbone.standardize:
            standardize(network, [inputs.feature_sums(share.train) for share in shares.values()])

        self.model = SplitModel(network, config.split, config.u_shaped)
        self.server = Server(self.model, method, config, hardware)
        store = Store(inputs.arrays, hardware.device)
        self.client = Client(self.model, method, config, hardware, store, self.server)

    def train(self, tasks: Iterable[Task]) -> Iterator[Update]:
        for task in tasks:
            self.server.begin(task)
            update = self.client.train(task, self.shares[task.client].train)
            yield replace(update, weights=self.model.state)

    def validate(self, weights: Tensors, personal: dict[str, Tensors]) -> dict[str, float | None]:
        rows = {client: share.val for client, share in self.shares.items()}
        labels = self.labels[np.concatenate(list(rows.values()))]
        probabilities = self.predict(weights, personal, rows)
        loss = summed_loss(labels, probabilities) / len(labels)
        return {"loss": loss} | (metrics.scores(labels, probabilities) if np.isfinite(loss) else {})

    def predict(
        self, weights: Tensors, personal: dict[str, Tensors], rows: dict[str, np.ndarray]
    ) -> np.ndarray:
        """Class probabilities for each client's `rows` in turn, from the model that it uses."""
        groups = [(personal.get(client, {}), own) for client, own in rows.items()]
        if not personal:  # one model serves all, so their rows can share batches
            groups = [({}, np.concatenate(list(rows.values())))]
        parts = []
        for own, group in groups:
            if len(group):
                self.load(weights | own)
                parts.append(self.client.predict(group))
        return np.concatenate(parts)

    def load(self, weights: Tensors) -> None:
        self.client.learner.load(weights)
        self.server.learner.load(weights)
