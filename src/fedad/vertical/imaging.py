"""The party that has the scans. It is sent no table value and no label."""

from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import torch
from torch import Tensor

from fedad.data.dataset import Dataset
from fedad.data.manifest import COLUMNS, Manifest
from fedad.models.split import SplitModel
from fedad.models.tensors import Tensors
from fedad.models.vertical import VerticalModel
from fedad.objectives.regression import Regression
from fedad.seeds import derive_seed
from fedad.training.augment import Augmenter
from fedad.training.batches import BatchLoader
from fedad.training.hardware import Hardware
from fedad.training.inputs import Inputs, standardization
from fedad.training.recipe import Recipe
from fedad.training.requests import Build, Evaluate, Train
from fedad.vertical import requests
from fedad.vertical.learner import PartyLearner

_CLIENT = "imaging"


class ImagingCentre:
    """Runs the image branch on the scans of `dataset`. Its weights are stored in `folder`."""

    def __init__(
        self,
        dataset: Dataset,
        model: VerticalModel,
        recipe: Recipe,
        hardware: Hardware,
        folder: Path | None,
        cache_dir: str | None,
    ) -> None:
        self.network = model.network
        scans = replace(dataset, manifest=_scans_only(dataset.manifest))
        uncut, no_task = SplitModel(self.network, "none"), Build(Regression(), None)
        self.inputs = Inputs(scans, no_task, uncut, recipe, hardware, cache_dir, False)
        self.loader = BatchLoader(self.inputs.arrays, hardware.device)
        self.learner = PartyLearner(model.server, recipe, hardware, folder)
        self.generator, self.augment = torch.Generator(hardware.device), None
        if recipe.augment.enabled:
            sides = self.loader.arrays.sample_shape[1:]
            self.augment = Augmenter(recipe.augment, sides, self.generator)

    def answer(self, request: requests.ImagingRequest, tensors: Tensors) -> Tensors:
        """All that leaves the imaging centre is returned here."""
        match request:
            case requests.Prepare():
                self._prepare(tensors["scans"].cpu().numpy())
            case Train() | Evaluate():
                self._open(request)
            case requests.Forward():
                return {"outputs": self._forward(tensors["pictures"]).detach()}
            case requests.Backward():
                return {"norm": self._backward(**tensors)}
            case requests.EndRound():
                self.learner.end(0, 1.0)
                self.learner.close()
        return {}

    def _prepare(self, training: np.ndarray) -> None:
        if self.network.backbone.standardize:
            scaling = standardization(self.inputs.feature_sums(training))
            self.network.load_state_dict(scaling, strict=False)
        # Of several images, one that nobody trains on must add nothing for whoever has it.
        for number in np.flatnonzero(~self.loader.arrays.present[training].any(axis=0)):
            self.learner.initial[f"weights/head.image.1.weight.{number}"].zero_()

    def _open(self, request: Train | Evaluate) -> None:
        self.training = isinstance(request, Train)
        self.network.train(self.training)
        if isinstance(request, Train):
            (seed,) = request.seeds.values()
            request = msgspec.structs.replace(request, seeds={_CLIENT: seed})
            self.generator.manual_seed(derive_seed(seed, "augment"))
            torch.manual_seed(derive_seed(seed, "layers"))
        self.learner.open(request, {})
        self.learner.begin(_CLIENT)

    def _forward(self, pictures: Tensor) -> Tensor:
        loader, numbers = self.loader, pictures.cpu().numpy()
        if not self.training:
            with torch.no_grad():
                return torch.cat([self._branch(batch) for batch in loader.in_order(numbers)])
        batch = loader.gather(numbers // loader.slices, numbers)
        if self.augment:
            batch["image"] = self.augment(batch["image"])
        self._outputs = self._branch(batch)
        return self._outputs

    def _branch(self, batch: Tensors) -> Tensor:
        features = self.network.image_signals(batch)["features"]
        return self.network.head.image_branch(features, batch.get("has_image"))

    def _backward(self, gradient: Tensor, norm: Tensor, loss_scale: Tensor) -> Tensor:
        self._outputs.backward(gradient)
        own = self.learner.gradient_norm(loss_scale)
        both = torch.hypot(norm, own)
        self.learner.step(both, (~both.isfinite()).float() if self.learner.scales_loss else None)
        return own


def _scans_only(manifest: Manifest) -> Manifest:
    """A simulation's manifest has the clinic's columns too."""
    rows = manifest.rows[list(COLUMNS)].assign(label="0")
    return replace(manifest, rows=rows, features=rows[[]], classes=(), task="regression")
