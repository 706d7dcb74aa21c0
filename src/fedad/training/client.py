"""A client's local training and prediction, with or without a server half."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedad.models.split import SplitModel
from fedad.models.tensors import Tensors, size_in_bytes
from fedad.objectives import Objective
from fedad.seeds import derive_seed
from fedad.training.augment import Augmenter
from fedad.training.batches import BatchLoader
from fedad.training.codec import ActivationCodec
from fedad.training.graphs import CudaGraphStep
from fedad.training.hardware import Hardware
from fedad.training.learner import Learner
from fedad.training.recipe import Recipe
from fedad.training.server_half import Link, ServerHalf, gradients_of, propagate

# The loss scale halves on overflow, and doubles over 2,000 steps without one.
_SCALE_GROWTH = 2 ** (1 / 2000)
_LARGEST_SCALE = 2.0**24


@dataclass(frozen=True)
class LocalResult:
    """How one client's local epochs went."""

    steps: int
    loss: float  # the mean over the samples seen
    loss_scale: float
    bytes_up: int  # across the cut
    bytes_down: int


class Client:
    """Runs the working model on batches. One instance plays every client of a site in turn."""

    def __init__(
        self,
        model: SplitModel,
        learner: Learner,
        link: Link,
        loader: BatchLoader,
        recipe: Recipe,
        objective: Objective,
        hardware: Hardware,
    ) -> None:
        self.model, self.learner, self.link, self.loader = model, learner, link, loader
        self.objective, self.loss = objective, recipe.loss or objective.loss
        self.settings, self.device = recipe.batches, hardware.device
        self.codec = ActivationCodec(recipe.cut.quantize, hardware.dtype)
        self.generator = torch.Generator(self.device)
        self.augment = None
        if recipe.augment.enabled and loader.arrays.pictures is not None:
            sides = loader.arrays.sample_shape[1:]
            self.augment = Augmenter(recipe.augment, sides, self.generator)
        # Kept on the device, so that no step waits for it.
        self.counters = torch.zeros(3, device=self.device)
        self.loss_scale, self.summed_loss, self.skipped_steps = self.counters.unbind()

        self.run_step: Callable[[Tensors], tuple[int, int]] = self.step
        in_one_process = isinstance(link, ServerHalf) or not model.is_split
        # A graph would freeze whatever the user's Python decides anew at each step.
        if self.device.type == "cuda" and in_one_process and not recipe.has_user_code:
            self.run_step = CudaGraphStep(self.step, [self.generator], model.network.zero_grad)

    def train(self, rows: np.ndarray, seed: int, loss_scale: float) -> LocalResult:
        """Run the local epochs on `rows`, from the weights that the learners have loaded."""
        self.generator.manual_seed(derive_seed(seed, "augment"))
        # Ordinary dropout, as in a user's network, draws from the global generator.
        _global_generator(self.device).manual_seed(derive_seed(seed, "layers"))
        self.counters.zero_()
        self.loss_scale.fill_(loss_scale if self.learner.scales_loss else 1.0)
        steps = samples = bytes_up = bytes_down = 0
        for batch in self.loader.training_batches(rows, self.settings, seed):
            up, down = self.run_step(batch)
            steps, samples = steps + 1, samples + len(batch["targets"])
            bytes_up, bytes_down = bytes_up + up, bytes_down + down
        last_scale, summed_loss, skipped = self.counters.tolist()
        return LocalResult(
            steps=steps - round(skipped),
            loss=summed_loss / samples,
            loss_scale=last_scale if self.learner.scales_loss else loss_scale,
            bytes_up=bytes_up,
            bytes_down=bytes_down,
        )

    def step(self, batch: Tensors) -> tuple[int, int]:
        """Learn from one batch, and return the bytes that went up and down across the cut."""
        if self.augment and "image" in batch:
            batch = batch | {"image": self.augment(batch["image"])}
        targets = batch["targets"]
        sent, held = self.model.client_forward(batch)
        wanted = [name for name, signal in sent.items() if signal.requires_grad]
        packet = self.codec.pack(sent)

        reply = None
        if not self.model.head_at_client:
            reply, loss = self.link.learn(packet, wanted, targets, self.loss_scale)
            up, down = size_in_bytes(packet) + targets.nbytes, 0
        else:
            returned = self.link.forward(packet, wanted) if sent else {}
            features = self.codec.unpack(returned)
            for signal in features.values():
                signal.requires_grad_(bool(wanted or self.model.server.parameters))
            loss = self.loss(self.model.network.head(features | held), targets).mean()
            loss.backward(self.loss_scale)
            gradients = self.codec.pack(gradients_of(features))
            if gradients:
                reply = self.link.backward(gradients, self.loss_scale)
            up, down = size_in_bytes(packet) + size_in_bytes(gradients), size_in_bytes(returned)
        if batch.keys() - self.loader.columns.keys():  # it has pictures
            up += self.loader.arrays.uncounted_bytes * len(targets)
        if reply:
            propagate(sent, self.codec.unpack(reply.gradients))
            down += size_in_bytes(reply.gradients)

        norm = self.learner.gradient_norm(self.loss_scale)
        overflow = self._adapt_scale(norm + reply.norm if reply else norm)
        self.learner.step(norm, overflow)
        if reply:
            self.link.step(overflow)
        self.summed_loss.add_(loss.detach(), alpha=len(targets))
        return up, down

    @torch.no_grad()
    def predict(self, rows: np.ndarray) -> np.ndarray:
        """A prediction for each of `rows`, under the loaded weights."""
        outputs = []
        for batch in self.loader.inference_batches(rows):
            sent, held = self.model.client_forward(batch)
            signals = held | (self.link.infer(sent) if sent else {})
            at_client = self.model.head_at_client
            outputs.append(self.model.network.head(signals) if at_client else signals["outputs"])
        return self.objective.pool_slices(torch.cat(outputs), len(rows))

    def _adapt_scale(self, norms: Tensor) -> Tensor | None:
        """Under fp16, 1 if a gradient overflowed and else 0."""
        if not self.learner.scales_loss:
            return None
        finite = norms.isfinite()
        self.loss_scale.mul_(torch.where(finite, _SCALE_GROWTH, 0.5)).clamp_(max=_LARGEST_SCALE)
        overflow = (~finite).float()
        self.skipped_steps.add_(overflow)
        return overflow


def _global_generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator
