"""pfl-research's simulation of FedAvg, for tables.

It gets each client's oversampled rows as tensors, and the server validates by itself.
"""

from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.peers.loop import Trainer
from benchmarks.records import Job, Outcome, Round


class _Scored(nn.Module):
    def __init__(self, model: nn.Module, rounds: list[Round]) -> None:
        super().__init__()
        self.model, self.rounds = model, rounds

    def loss(self, table: Tensor, labels: Tensor) -> Tensor:
        self.rounds[-1].steps += 1
        self.rounds[-1].samples += len(labels)
        return functional.cross_entropy(self.model(table=table), labels)

    def metrics(self, table: Tensor, labels: Tensor) -> dict[str, Weighted]:
        """pfl asks for these in the first round only, which is not timed."""
        return {"samples": Weighted.from_unweighted(len(labels))}


def run(job: Job) -> Outcome:
    trainer, rounds, settings = Trainer(job), [Round()], job.settings
    arrays = np.load(Path(job.folder, "data.npz"))
    table, labels = torch.from_numpy(arrays["table"]), torch.from_numpy(arrays["labels"])

    def client_data(client: int) -> Dataset:
        rows = torch.tensor(list(trainer.loaders[client].sampler))
        return Dataset([table[rows], labels[rows]])

    class Validate(TrainingProcessCallback):
        def after_central_iteration(self, *_: Any, **__: Any) -> tuple[bool, Metrics]:
            trainer.validate(rounds[-1])
            trainer.model.train()
            rounds.append(Round())
            return False, Metrics()

    scored, total = _Scored(trainer.model, rounds), job.warm_up + job.rounds
    optimizer = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD}[settings["optimizer"]]
    clients = FederatedDataset(client_data, partial(next, cycle(range(len(job.samples)))))
    FederatedAveraging().run(
        NNAlgorithmParams(total, total + 1, len(job.samples), val_cohort_size=0),
        SimulatedBackend(clients, None, postprocessors=[WeightByDatapoints()]),
        PyTorchModel(
            scored,
            partial(optimizer, weight_decay=settings["weight_decay"]),
            torch.optim.SGD(scored.parameters(), lr=1.0),
        ),
        NNTrainHyperParams(
            local_num_epochs=settings["local_epochs"],
            local_learning_rate=settings["lr"],
            local_batch_size=settings["batch_size"],
            local_max_grad_norm=settings["clip"],
        ),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[Validate()],
        send_metrics_to_platform=False,
    )
    return Outcome(rounds[:-1], trainer.parameters, trainer.precision)
