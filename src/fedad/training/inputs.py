"""From a data set to the arrays that a network reads."""

from dataclasses import replace

import numpy as np
import torch

from fedad.config import STAGES
from fedad.console import progress
from fedad.data.cache import cached_array
from fedad.data.dataset import Dataset
from fedad.models.network import Network
from fedad.models.tensors import Tensors
from fedad.seeds import digest
from fedad.training.batches import Arrays, BatchLoader
from fedad.training.hardware import Hardware
from fedad.training.recipe import Recipe
from fedad.training.requests import Build
from fedad.training.sums import Sums, from_numbers


class Inputs:
    """One site's data as one network reads it.

    The features of a wholly frozen trunk are computed once and cached. They replace the images
    unless augmentation or a cut needs the images themselves.
    """

    def __init__(
        self,
        dataset: Dataset,
        build: Build,
        network: Network,
        recipe: Recipe,
        hardware: Hardware,
        cache_dir: str | None,
    ) -> None:
        manifest = dataset.manifest
        self.targets = build.objective.targets(manifest)
        self.arrays = Arrays(
            has_image=(manifest.rows["image"] != "").to_numpy(),
            pictures=dataset.pixels.array if dataset.pixels else None,
            table=build.encoder.transform(manifest.features) if build.encoder else None,
            targets=self.targets,
            person=manifest.rows["subject"].factorize()[0],
            strata=build.objective.strata(self.targets),
        )
        self.features = None
        replaced, backbone = reads_features(recipe), recipe.model.backbone
        if dataset.pixels and (replaced or backbone.standardize):
            key = digest(
                "features",
                dataset.pixels.key,
                network.features_key,
                hardware.name,
                hardware.precision,
            )
            self.features = _features(self.arrays, network, hardware.device, cache_dir, key)
            if replaced:
                self.arrays = replace(self.arrays, pictures=self.features, kind="features")

    def feature_sums(self, rows: np.ndarray) -> Sums:
        """What `standardization` needs to know of these rows' frozen features."""
        assert self.features is not None
        values = self.features[rows[self.arrays.has_image[rows]]]
        values = values.reshape(-1, values.shape[-1])
        squares = np.einsum("ij,ij->j", values, values, dtype=float)
        total = values.sum(axis=0, dtype=float)
        return from_numbers({"count": len(values), "sum": total, "squares": squares})


def reads_features(recipe: Recipe) -> bool:
    """Whether cached features take the images' place."""
    fixed = recipe.model.backbone.frozen == STAGES and not recipe.augment.enabled
    return fixed and recipe.cut.split == "none"


def standardization(total: Sums) -> Tensors:
    """The head's constants: the mean and deviation of all the clients' training features."""
    if not total["count"]:
        return {}
    mean = total["sum"] / total["count"]
    variance = (total["squares"] / total["count"] - mean.square()).clamp_min(0)
    scale = (variance + 1e-5).sqrt()  # BatchNorm's guard for dead features
    return {"head.center": mean.float(), "head.scale": scale.float()}


def _features(
    arrays: Arrays, network: Network, device: torch.device, cache_dir: str | None, key: str
) -> np.ndarray:
    assert arrays.pictures is not None
    shape = (len(arrays), arrays.pictures.shape[1], len(network.head.center))

    @torch.no_grad()
    def fill(features: np.ndarray) -> None:
        samples, done = features.reshape(-1, shape[2]), 0
        with progress("Computing frozen features", len(samples)) as advance:
            for batch in BatchLoader(arrays, device).inference_batches(np.arange(len(arrays))):
                for vector in network.image_signals(batch).get("features", torch.empty(0)).cpu():
                    samples[done] = vector.numpy()
                    done += 1
                    advance()

    return cached_array(cache_dir, key, shape, np.float32, fill)
