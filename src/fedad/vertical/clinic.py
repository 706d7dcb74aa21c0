"""The party that has the table and the labels, and the driver that it answers."""

from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from fedad.errors import DataError
from fedad.models.network import Network
from fedad.models.split import SplitModel
from fedad.models.tensors import Tensors, size_in_bytes
from fedad.models.vertical import VerticalModel
from fedad.training.batches import BatchLoader
from fedad.training.client import Client
from fedad.training.driver import Driver
from fedad.training.requests import Build, Evaluate
from fedad.training.site import Site
from fedad.vertical.learner import PartyLearner
from fedad.vertical.requests import Ask, Backward, EndRound, Forward, Prepare

_PICTURES_A_CALL = 256  # in inference, so that no call across a network times out


class VerticalDriver(Driver):
    """It holds no weights, and never learns how the image features are scaled."""

    def _place(self, network: Network) -> SplitModel:
        return VerticalModel(network)

    def _standardization(self) -> Tensors:
        return {}


class Clinic(Site):
    """Its data set has a row for each of the imaging centre's scans, and no pixels."""

    def connect(self, request: Build, model: SplitModel, imaging: Ask, slices: int) -> None:
        """In place of `build`. `slices` is the number of pictures in a scan."""
        recipe, hardware = self.recipe, self.hardware
        learner = PartyLearner(model.client, recipe, hardware, self.folder)
        link: Any = _ImagingLink(imaging, learner)
        self.build(request, model, link)
        arrays = self.inputs.arrays
        if any(self._lacking):
            raise DataError(
                "The imaging centre and the clinic have no people in common: setting=vertical "
                "needs training people with both an image and table values."
            )
        imaging(Prepare(), {"scans": torch.from_numpy(self.training_rows)})
        # Here a picture is only its number, so that batches are drawn as they are in one place.
        numbers = np.arange(len(arrays) * slices).reshape(-1, slices, 1)
        arrays = replace(arrays, pictures=numbers, kind="pictures")
        plain = replace(recipe, augment=msgspec.structs.replace(recipe.augment, enabled=False))
        loader, self.learner = BatchLoader(arrays, hardware.device), learner
        self.client = _ClinicClient(model, learner, link, loader, plain, self.objective, hardware)


class _ImagingLink:
    """As much of a `Link` as a `Site` calls."""

    def __init__(self, ask: Ask, learner: PartyLearner) -> None:
        self.ask, self.learner = ask, learner

    def begin(self, client: str | None) -> None:
        request = self.learner.request
        if isinstance(request, Evaluate):  # without the objective, which names the classes
            request = Evaluate(request.role, request.round)
        self.ask(request, {})

    def end(self, steps: int, share: float, lacking: object = ()) -> None:
        self.ask(EndRound(), {})


class _ClinicClient(Client):
    link: Any

    def step(self, batch: Tensors) -> tuple[int, int]:
        """Learn from one batch. Return the bytes from the imaging centre, and those sent to it."""
        targets, pictures = batch["targets"], _picture_numbers(batch)
        outputs = self.link.ask(Forward(), pictures)["outputs"].requires_grad_()
        loss = self.loss(self._head(batch, outputs), targets).mean()
        loss.backward(self.loss_scale)
        norm = self.learner.gradient_norm(self.loss_scale)
        sent = {"gradient": outputs.grad, "norm": norm, "loss_scale": self.loss_scale}
        reply = self.link.ask(Backward(), sent)
        both = torch.hypot(norm, reply["norm"])
        self.learner.step(both, self._adapt_scale(both))
        self.summed_loss.add_(loss.detach(), alpha=len(targets))
        return outputs.nbytes + size_in_bytes(reply), size_in_bytes(pictures | sent)

    @torch.no_grad()
    def predict(self, rows: np.ndarray) -> np.ndarray:
        pictures = self.loader.pictures_of(rows)
        outputs = [
            self._head(batch, self.link.ask(Forward(), _picture_numbers(batch))["outputs"])
            for part in np.array_split(pictures, len(pictures) // _PICTURES_A_CALL + 1)
            for batch in self.loader.in_order(part)
        ]
        return self.objective.pool_slices(torch.cat(outputs), len(rows))

    def _head(self, batch: Tensors, image_branch: Tensor) -> Tensor:
        if "has_image" in batch:  # a row without one has borrowed a picture
            image_branch = image_branch * batch["has_image"][:, None]
        network = self.model.network
        return network.head(network.table_signals(batch) | {"image_branch": image_branch})


def _picture_numbers(batch: Tensors) -> Tensors:
    return {"pictures": batch["pictures"].flatten().long()}
