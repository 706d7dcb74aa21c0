"""The client: local training and prediction on its own rows, with or without a server half."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fedad.config import STAGES, Config
from fedad.models.split import SplitModel
from fedad.models.tensors import Tensors, size_in_bytes
from fedad.seeds import derive_seed
from fedad.training.aggregators import Aggregator
from fedad.training.augment import Augmenter
from fedad.training.batches import Store
from fedad.training.graphs import Replayed
from fedad.training.hardware import Hardware
from fedad.training.learner import Learner
from fedad.training.messages import Task, Update
from fedad.training.server import Link, Server, gradients_of, propagate
from fedad.training.wire import Wire

# The loss scale halves on overflow, and doubles over 2,000 steps without one.
_SCALE_GROWTH = 2 ** (1 / 2000)
_LARGEST_SCALE = 2.0**24


class Client:
    """Holds no state between tasks, so one instance can play every client of a simulation."""

    def __init__(
        self,
        model: SplitModel,
        method: Aggregator,
        config: Config,
        hardware: Hardware,
        store: Store,
        link: Link,
    ) -> None:
        self.model, self.config, self.store, self.link = model, config, store, link
        self.learner = Learner(model.client, method, config, hardware)
        self.wire = Wire(config.quantize, hardware.dtype)
        self.generator = torch.Generator(hardware.device)
        self.augment = None
        if config.augment.enabled and store.arrays.pictures is not None:
            sides = store.arrays.pictures.shape[2:]
            self.augment = Augmenter(config.augment, sides, self.generator)
        # Kept on the device, so that no step waits for it: loss scale, summed loss, skipped steps.
        self.tally = torch.zeros(3, device=hardware.device)
        self.loss_scale, self.summed_loss, self.skipped = self.tally.unbind()

        self.step: Callable[[Tensors], tuple[int, int]] = self._step
        if hardware.device.type == "cuda" and (isinstance(link, Server) or not model.is_split):
            learners = [self.learner, link.learner] if isinstance(link, Server) else [self.learner]
            generators = [g for learner in learners for g in learner.generators.values()]
            self.step = Replayed(self._step, [self.generator, *generators])

    def train(self, task: Task, rows: np.ndarray) -> Update:
        """Run the local epochs. The update holds the client's side only."""
        if not self.model.network.training:
            self.model.network.train()
        self.learner.begin(task)
        self.generator.manual_seed(derive_seed(task.seed, "augment"))
        self.tally.zero_()
        self.loss_scale.fill_(task.loss_scale if self.learner.scaled else 1.0)
        steps = samples = bytes_up = bytes_down = 0
        for batch in self.store.training_batches(rows, self.config, task.seed):
            up, down = self.step(batch)
            steps, samples = steps + 1, samples + len(batch["labels"])
            bytes_up, bytes_down = bytes_up + up, bytes_down + down
        loss_scale, summed_loss, skipped = self.tally.tolist()
        return Update(
            client=task.client,
            weights=self.model.client.state,
            steps=steps - round(skipped),
            loss=summed_loss / samples,
            loss_scale=loss_scale if self.learner.scaled else task.loss_scale,
            bytes_up=bytes_up,
            bytes_down=bytes_down,
        )

    @torch.no_grad()
    def predict(self, rows: np.ndarray) -> np.ndarray:
        """Class probabilities under the loaded weights, averaged over each row's slices."""
        if self.model.network.training:
            self.model.network.eval()
        logits = []
        for batch in self.store.inference_batches(rows):
            sent, held = self.model.client_forward(batch)
            signals = held | (self.link.infer(sent) if sent else {})
            at_client = self.model.head_at_client
            logits.append(self.model.network.head(signals) if at_client else signals["logits"])
        return pool_slices(torch.cat(logits), len(rows))

    def _step(self, batch: Tensors) -> tuple[int, int]:
        """Learn from one batch, and return the bytes that went up and down across the cut."""
        if self.augment and "image" in batch:
            batch = batch | {"image": self.augment(batch["image"])}
        labels = batch["labels"]
        sent, held = self.model.client_forward(batch)
        wanted = [name for name, signal in sent.items() if signal.requires_grad]
        packet = self.wire.pack(sent)

        reply = None
        if not self.model.head_at_client:
            reply, loss = self.link.learn(packet, wanted, labels, self.loss_scale)
            up, down = size_in_bytes(packet) + labels.nbytes, 0
        else:
            returned = self.link.forward(packet, wanted) if sent else {}
            features = self.wire.unpack(returned)
            for signal in features.values():
                signal.requires_grad_(self.config.backbone.frozen != STAGES)
            loss = self.model.network.head.loss(features | held, labels)
            loss.backward(self.loss_scale)
            gradients = self.wire.pack(gradients_of(features))
            if gradients:
                reply = self.link.backward(gradients, self.loss_scale)
            up, down = size_in_bytes(packet) + size_in_bytes(gradients), size_in_bytes(returned)
        if reply:
            propagate(sent, self.wire.unpack(reply.gradients))
            down += size_in_bytes(reply.gradients)

        norm = self.learner.measure(self.loss_scale)
        overflow = self._adapt_scale(norm + reply.norm if reply else norm)
        self.learner.apply(norm, overflow)
        if reply:
            self.link.apply(overflow)
        self.summed_loss.add_(loss.detach(), alpha=len(labels))
        return up, down

    def _adapt_scale(self, norms: Tensor) -> Tensor | None:
        """Under fp16, 1 if a gradient overflowed and else 0."""
        if not self.learner.scaled:
            return None
        finite = norms.isfinite()
        self.loss_scale.mul_(torch.where(finite, _SCALE_GROWTH, 0.5)).clamp_(max=_LARGEST_SCALE)
        overflow = (~finite).float()
        self.skipped.add_(overflow)
        return overflow


def pool_slices(logits: Tensor, rows: int) -> np.ndarray:
    """A row's class probabilities are the mean of its slices'."""
    return logits.cpu().double().softmax(dim=1).unflatten(0, (rows, -1)).mean(dim=1).numpy()


def summed_loss(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """Cross-entropy. The floor keeps a certain mistake finite, and lets NaN through."""
    return float(-np.log(probabilities[np.arange(len(labels)), labels].clip(1e-300)).sum())
