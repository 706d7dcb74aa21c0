"""A client's local steps on noisy gradients: DP-SGD (Abadi et al. 2016), person by person."""

import secrets
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fedad.models.tensors import Tensors
from fedad.privacy import mechanism
from fedad.privacy.accounting import Release
from fedad.privacy.gradients import PersonGradients
from fedad.training.client import Client
from fedad.training.recipe import Recipe


class PersonRows:
    """A client's training rows, in the order of their people. `person` numbers every row's."""

    def __init__(self, rows: np.ndarray, person: np.ndarray) -> None:
        self.rows = rows[person[rows].argsort(kind="stable")]
        _, self.starts, self.scans = np.unique(
            person[self.rows], return_index=True, return_counts=True
        )


class PrivateClient:
    """Takes the place of `client`'s steps. `batch_size` only limits the samples in one pass."""

    def __init__(self, client: Client, recipe: Recipe) -> None:
        self.client, self.loader, self.learner = client, client.loader, client.learner
        self.batch_size = recipe.batches.batch_size
        network = client.model.network
        self.gradients = PersonGradients(network, client.loss, recipe.privacy)
        # The user's network or loss might mix samples, so it sees one person at a time.
        is_ours = recipe.loss is None and recipe.model.backbone.target is None
        device = client.device
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            self.batches_people = is_ours and self.gradients.can_batch(self._random_batch)

    def step(self, people: PersonRows, release: Release, noisy_count: float) -> None:
        """One step, on a Poisson sample. The divisor is public, unlike the sample's size."""
        chosen = mechanism.poisson_sample(len(people.scans), release.sample_rate)
        exact = self.clipped_sum(people, chosen)
        noisy = mechanism.add_noise(exact, self.gradients.clip, release.noise_multiplier)
        self.gradients.apply(noisy.div_(release.sample_rate * noisy_count))
        self.learner.step(self.learner.gradient_norm(self.client.loss_scale), None)

    def clipped_sum(self, people: PersonRows, chosen: np.ndarray) -> Tensor:
        total, slices = self.gradients.zeros(), self.loader.slices
        for scans in np.unique(people.scans[chosen]):
            starts = people.starts[chosen[people.scans[chosen] == scans]]
            rows = people.rows[starts[:, None] + np.arange(scans)]
            samples = (rows[..., None] * slices + np.arange(slices)).reshape(len(rows), -1)
            if self.batches_people and (fitting := self.batch_size // samples.shape[1]):
                for some in _pieces(samples, fitting):
                    self.gradients.add_together(total, self._batch(some), len(some))
                continue
            for own in samples:
                batches = (self._batch(some[None]) for some in _pieces(own, self.batch_size))
                self.gradients.add_alone(total, batches, len(own))
        return total

    def _batch(self, samples: np.ndarray) -> Tensors:
        """`samples` has a row per person."""
        flat, loader, augment = samples.ravel(), self.loader, self.client.augment
        pictures = None if loader.arrays.pictures is None else flat
        batch = loader.gather(flat // loader.slices, pictures)
        if augment and "image" in batch:
            for images in batch["image"].chunk(len(samples)):
                # A shared stream would make one person's draws depend on who came before.
                augment.generator.manual_seed(secrets.randbits(63))
                images.copy_(augment(images))
        return batch

    def _random_batch(self) -> Tensors:
        batch = self._batch(np.zeros((2, 1), int))
        inputs = batch.keys() - {"person", "targets"}
        return batch | {name: torch.rand_like(batch[name]) for name in inputs}


def _pieces(values: np.ndarray, size: int) -> Iterator[np.ndarray]:
    return (values[start : start + size] for start in range(0, len(values), size))
