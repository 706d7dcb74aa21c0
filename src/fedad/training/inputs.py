"""From a data set to the arrays that a network reads."""

from dataclasses import replace

import numpy as np

from fedad.config import STAGES
from fedad.data.dataset import Dataset
from fedad.models.split import SplitModel
from fedad.models.tensors import Tensors
from fedad.training.batches import Arrays
from fedad.training.frozen_cache import FrozenCache
from fedad.training.hardware import Hardware
from fedad.training.recipe import Recipe
from fedad.training.requests import Build
from fedad.training.sums import Sums, from_numbers

_CHUNK_VALUES = 2**23


class Inputs:
    """One site's data as one model reads it.

    Without augmentation, what the frozen stages make of each image is computed once and takes the
    image's place. A site that `plays_server` too, as in a simulation, does so past the cut.
    """

    def __init__(
        self,
        dataset: Dataset,
        build: Build,
        model: SplitModel,
        recipe: Recipe,
        hardware: Hardware,
        cache_dir: str | None,
        plays_server: bool,
    ) -> None:
        manifest = dataset.manifest
        self.targets = build.objective.targets(manifest)
        has_image = (manifest.rows["image"] != "").to_numpy()
        self.arrays = replace(
            Arrays.of(has_image, dataset.pixels, manifest.features, build.encoder),
            targets=self.targets,
            person=manifest.rows["subject"].factorize()[0],
            strata=build.objective.strata(self.targets),
        )
        self.features: np.ndarray | None = None
        if not dataset.pixels:
            return
        backbone = recipe.model.backbone
        # The cache also covers withheld images, since its key is that of the pixels.
        decoded = replace(self.arrays, has_image=np.array(dataset.pixels.fingerprints) != "")
        cache = FrozenCache(decoded, dataset.pixels.key, model.network, hardware, cache_dir)
        stages = () if recipe.augment.enabled else backbone.frozen
        # Quantising changes what the server's stages read, so those must really run.
        stops_at_cut = model.is_split and (recipe.cut.quantize or not plays_server)
        if stops_at_cut:
            stages = stages[: len(model.client_stages)]
        pooled = stages == STAGES and not stops_at_cut
        if pooled or backbone.standardize:
            self.features = cache.features()
        if pooled:
            self.arrays = replace(self.arrays, pictures=self.features, kind="features")
        elif stages and (cached := cache.activations(stages)):
            self.arrays = replace(cached, has_image=has_image)
        past_cut = pooled or len(stages) > len(model.client_stages)
        if model.is_split and past_cut and self.arrays.kind != "image":
            skipped = cache.bytes_after(model.client_stages) - cache.bytes_of(self.arrays)
            self.arrays = replace(self.arrays, uncounted_bytes=skipped)

    def feature_sums(self, rows: np.ndarray) -> Sums:
        """What `standardization` needs to know of these rows' frozen features."""
        assert self.features is not None
        rows, (_, slices, width) = rows[self.arrays.has_image[rows]], self.features.shape
        present, (total, squares) = self.arrays.present, np.zeros((2, width))
        for chunk in np.array_split(rows, len(rows) * slices * width // _CHUNK_VALUES + 1):
            counted = present[chunk].repeat(width // present.shape[1], axis=1)
            values = (self.features[chunk] * counted[:, None]).reshape(-1, width)
            total += values.sum(axis=0, dtype=float)
            squares += np.einsum("ij,ij->j", values, values, dtype=float)
        counts = present[rows].sum(axis=0).squeeze() * slices  # of each image
        return from_numbers({"count": counts, "sum": total, "squares": squares})


def reads_features(recipe: Recipe) -> bool:
    """Whether cached features take the images' place at a deployed site."""
    fixed = recipe.model.backbone.frozen == STAGES and not recipe.augment.enabled
    return fixed and recipe.cut.split == "none"


def standardization(total: Sums) -> Tensors:
    """The head's constants: the mean and deviation of all the clients' training features."""
    count = total["count"].repeat_interleave(len(total["sum"]) // total["count"].numel())
    mean = total["sum"] / count.clamp_min(1)
    variance = (total["squares"] / count - mean.square()).clamp_min(0)
    scale = (variance + 1e-5).sqrt().where(count > 0, 1)  # with BatchNorm's guard for dead features
    return {"head.center": mean.float(), "head.scale": scale.float()}
