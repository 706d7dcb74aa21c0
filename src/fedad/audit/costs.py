"""What a round costs at each cut, for the clients and the data of a configuration."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fedad.audit.profiler import Step, StepProfiler, at_cut
from fedad.audit.speeds import Speeds
from fedad.config import Config
from fedad.data.dataset import Dataset
from fedad.data.features import TableEncoder, summarize
from fedad.models.tensors import Tensors
from fedad.objectives import objective_for
from fedad.training.batches import Arrays, BatchLoader
from fedad.training.driver import participants
from fedad.training.inputs import reads_features
from fedad.training.recipe import Recipe
from fedad.training.settings import CutSettings

BYTES = ("bytes_cut_up", "bytes_cut_down", "bytes_model")
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Work:
    """One client's round."""

    samples: int
    steps: int
    step: Step

    def total(self, name: str) -> int:
        amount = getattr(self.step, name)
        return amount if name == "bytes_model" else amount * self.samples // self.step.samples

    def seconds(self, speeds: Speeds) -> float:
        """Nothing overlaps: the client waits for the network and for the server."""
        return (
            self.total("client_flops") / (speeds.client_speed * 1e9)
            + self.total("server_flops") / (speeds.server_speed * 1e9)
            + sum(map(self.total, BYTES)) * 8 / (speeds.bandwidth * 1e6)
            + (self.steps * self.step.round_trips + 1) * speeds.latency / 1e3
        )


@dataclass(frozen=True)
class Cost:
    """`shares` says how often each set of clients, as positions in `work`, makes up a round."""

    cut: CutSettings
    work: Sequence[Work]
    shares: dict[tuple[int, ...], float]

    def per_round(self, name: str) -> float:
        amounts = [work.total(name) for work in self.work]
        return sum(share * sum(amounts[i] for i in who) for who, share in self.shares.items())

    def seconds(self, speeds: Speeds) -> float:
        """Clients work side by side and share the server. Under SplitFed v2 they take turns."""
        alone = np.array([work.seconds(speeds) for work in self.work])
        served = np.array(
            [w.total("server_flops") / (speeds.server_speed * 1e9) for w in self.work]
        )

        def seconds(who: list[int]) -> float:
            if self.cut.splitfed == "v2":
                return alone[who].sum()
            return max(alone[who].max(), served[who].sum())

        return float(sum(share * seconds(list(who)) for who, share in self.shares.items()))

    def row(self, speeds: Speeds) -> dict[str, Any]:
        step = max((work.step for work in self.work), key=lambda step: step.client_memory)
        client, server = self.per_round("client_flops"), self.per_round("server_flops")
        traffic = {name: round(self.per_round(name)) for name in BYTES}
        return {
            "cut": self.cut.split,
            "client_share": client / (client + server),
            "client_flops_per_sample": step.client_flops // step.samples,
            "server_flops_per_sample": step.server_flops // step.samples,
            "client_parameters": step.client_parameters,
            "trained_parameters": step.trained_parameters,
            "batch": step.samples,
            "client_memory": step.client_memory,
            "bytes_sent": sum(traffic.values()),
            **traffic,
            "seconds": self.seconds(speeds),
        }


def estimate(
    config: Config, dataset: Dataset, precision: str, cuts: Sequence[str] = ()
) -> list[Cost]:
    """The cost at `cuts`, or else unsplit and at every cut. `dataset` needs no pixels."""
    cohort, slices = dataset.cohort, config.preprocess.slices
    training = [cohort.indices("train", client) for client in cohort.training_clients]
    table = None
    if config.backbone.reads_table:
        features = dataset.manifest.features
        summaries = [summarize(features.iloc[rows]) for rows in training]
        table = TableEncoder.fit(summaries, config.backbone.table.clip).transform(features)
    width = 0 if table is None else table.shape[1]
    manifest, recipe = dataset.manifest, Recipe.of(config)
    objective = objective_for(config.task, manifest.classes, config.horizon)
    objective = objective.fit(
        objective.describe(objective.targets(manifest)[cohort.indices("train")])
    )
    profiler = StepProfiler(recipe.model, objective, width, precision)
    has_image = (manifest.rows["image"] != "").to_numpy()
    whole = np.empty((1, slices, *recipe.model.sample_shape), "f2")
    each_image = np.ones((1, recipe.model.images), bool)
    loader = BatchLoader(Arrays(has_image[:1], whole, each_image=each_image), _CPU)

    # With a pixel for each picture, drawing the real batches costs nothing.
    targets = objective.targets(manifest)
    pixels = np.zeros((len(has_image), slices, 1), np.float16)
    arrays = Arrays(
        has_image, pixels, table=table, targets=targets, strata=objective.strata(targets)
    )
    tiny = BatchLoader(arrays, _CPU)
    counts, largest = [], dict[bool, Tensors]()
    for rows in training:
        batches = list(tiny.training_batches(rows, recipe.batches, seed=0))
        pictured = "image" in batches[0]
        counts.append((sum(map(_size, batches)), len(batches), pictured))
        largest[pictured] = max([*batches, largest.get(pictured, batches[0])], key=_size)

    draws = Counter(
        tuple(sorted(participants(recipe.rounds, len(training), number)))
        for number in range(1, config.rounds + 1)
    )
    shares = {who: count / config.rounds for who, count in draws.items()}
    costs = []
    for cut in cuts or ("none", *profiler.network.cuts):
        moved = at_cut(recipe, cut)
        steps = {
            pictured: profiler.step(moved, loader, _full_size(batch, moved, loader, profiler))
            for pictured, batch in largest.items()
        }
        work = [Work(samples, batches, steps[pictured]) for samples, batches, pictured in counts]
        costs.append(Cost(moved.cut, work, shares))
    return costs


def _size(batch: Tensors) -> int:
    return len(batch["person"])


def _full_size(
    batch: Tensors, recipe: Recipe, loader: BatchLoader, profiler: StepProfiler
) -> Tensors:
    """Put back what a network reads in place of each one-pixel picture."""
    assert loader.arrays.pictures is not None
    batch, size = dict(batch), _size(batch)
    if batch.pop("image", None) is None:
        return batch
    if reads_features(recipe):
        width = len(profiler.network.head.center)
        return batch | {"features": torch.empty(size, width, device="meta")}
    return batch | {"image": torch.empty(size, *loader.arrays.sample_shape, device="meta")}
