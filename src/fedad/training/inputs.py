"""From a data set to the arrays that a network reads, scaled by training rows alone."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from fedad.config import STAGES, Config
from fedad.console import progress
from fedad.data.cache import cached_array
from fedad.data.dataset import Dataset
from fedad.data.features import TableEncoder
from fedad.models import weights
from fedad.models.network import Network
from fedad.models.tensors import Tensors
from fedad.seeds import digest
from fedad.training.batches import Arrays, Store
from fedad.training.hardware import Hardware


class Inputs:
    """One machine's data as one network reads it.

    The features of a wholly frozen trunk are computed once and cached. They replace the images
    unless augmentation or a cut needs the images themselves.
    """

    def __init__(
        self,
        config: Config,
        dataset: Dataset,
        network: Network,
        encoder: TableEncoder | None,
        hardware: Hardware,
    ) -> None:
        self.arrays = Arrays(
            labels=dataset.labels,
            has_image=(dataset.manifest.rows["image"] != "").to_numpy(),
            pictures=dataset.pixels.array if dataset.pixels else None,
            table=encoder.transform(dataset.manifest.features) if encoder else None,
        )
        self.features = None
        replaced = reads_features(config)
        if dataset.pixels and (replaced or config.backbone.standardize):
            self.features = _features(config, dataset.pixels.key, self.arrays, network, hardware)
            if replaced:
                self.arrays = replace(self.arrays, pictures=self.features, kind="features")

    def feature_sums(self, rows: np.ndarray) -> Tensors:
        """What a client sends for `backbone.standardize`."""
        assert self.features is not None
        values = torch.tensor(self.features[rows[self.arrays.has_image[rows]]]).flatten(0, 1)
        values = values.double()
        count = torch.tensor(float(len(values)), dtype=torch.float64)
        return {"count": count, "sum": values.sum(0), "squares": values.square().sum(0)}


def reads_features(config: Config) -> bool:
    """Whether cached features take the images' place."""
    fixed = config.backbone.frozen == STAGES and not config.augment.enabled
    return fixed and config.split == "none"


def standardize(network: Network, sums: Sequence[Tensors]) -> None:
    """Give the head the mean and deviation of the clients' training features."""
    total = {name: torch.stack([part[name] for part in sums]).sum(0) for name in sums[0]}
    if total["count"]:
        mean = total["sum"] / total["count"]
        variance = total["squares"] / total["count"] - mean.square()
        network.head.center.copy_(mean)
        network.head.scale.copy_((variance + 1e-5).sqrt())  # BatchNorm's guard for dead features


def _features(
    config: Config, pixels_key: str, arrays: Arrays, network: Network, hardware: Hardware
) -> np.ndarray:
    assert arrays.pictures is not None
    backbone = config.backbone
    key = digest(
        "features",
        pixels_key,
        backbone.networks,
        config.seed if backbone.weights == "none" else weights.identify(backbone),
        backbone.pool,
        backbone.both_polarities,
        hardware.name,
        hardware.precision,
    )
    rows = np.arange(len(arrays.labels))
    shape = (len(rows), arrays.pictures.shape[1], len(network.head.center))

    @torch.no_grad()
    def fill(features: np.ndarray) -> None:
        samples, done = features.reshape(-1, shape[2]), 0
        with progress("Computing frozen features", len(samples)) as advance:
            for batch in Store(arrays, hardware.device).inference_batches(rows):
                for vector in network.image_signals(batch).get("features", torch.empty(0)).cpu():
                    samples[done] = vector.numpy()
                    done += 1
                    advance()

    return cached_array(config, key, shape, np.float32, fill)
