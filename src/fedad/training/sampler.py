"""Which samples each client's batches hold in a round, drawn for many clients at once.

imbalanced-learn's RandomOverSampler draws the same kind of sample, but for one client a call.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedad.seeds import random_bits
from fedad.training.settings import BatchSettings

_REPEATS, _BORROWED, _FIRST_EPOCH = range(3)  # streams of random numbers


@dataclass(frozen=True)
class Batches:
    """`rows` and `pictures` are shaped (clients, steps, samples), and `sizes` (clients, steps).

    What lies past a batch's size is padding, which names some sample of the same client.
    """

    rows: np.ndarray
    pictures: np.ndarray  # row * slices + slice
    sizes: np.ndarray


class Sampler:
    """Draws shuffled, oversampled batches. A sample is one slice of one row.

    A client's batches depend on its rows and its seed alone, whichever clients are drawn with it.
    """

    def __init__(
        self,
        clients: Sequence[np.ndarray],
        settings: BatchSettings,
        has_image: np.ndarray,
        strata: np.ndarray | None = None,
        slices: int = 1,
    ) -> None:
        self.settings, self.has_image, self.slices = settings, has_image, slices
        balanced = strata if settings.oversample else None
        # An epoch has a slot for each row, and one for each repeat. A slot takes its row from a
        # range of `pool`: the row itself, or for a repeat all the client's rows of that stratum.
        clients = clients or [np.empty(0, int)]  # a site that only evaluates
        pools, starts, lengths = zip(*(_slots(rows, balanced) for rows in clients), strict=True)
        self.pool, self.pool_start = _joined(pools)
        self.slot_start, self.first_slot = _joined(starts)
        self.slot_length = np.concatenate(lengths)
        self.slots = np.array([len(own) for own in starts])
        pictured = [rows[has_image[rows]] for rows in clients]
        self.pictured, self.pictured_start = _joined(pictured)
        self.pictured_count = np.array([len(own) for own in pictured])

        # Duplicate a lone sample: BatchNorm needs two, and the mean gradient is unchanged.
        self.samples = np.maximum(self.slots * slices, 2)
        # A last batch of one joins the batch before it.
        self.epoch_steps = -(-(self.samples - 1) // settings.batch_size)
        self.steps = self.epoch_steps * settings.local_epochs

    def draw(self, clients: np.ndarray, seeds: np.ndarray) -> Batches:
        """The round's batches of the clients at these positions."""
        each = np.arange(len(clients))[:, None, None]
        rows, shown = self._rows(clients, seeds)
        samples, epoch_steps = self.samples[clients, None], self.epoch_steps[clients, None]

        position, epochs = np.arange(samples.max()), np.arange(self.settings.local_epochs)
        keys = random_bits(random_bits(seeds[:, None], _FIRST_EPOCH + epochs)[..., None], position)
        order = np.where(position < samples[..., None], keys, 2**63 - 1).argsort(axis=2)

        epoch, batch = np.divmod(np.arange(self.steps[clients].max()), epoch_steps)
        first = batch * self.settings.batch_size
        sizes = np.where(batch == epoch_steps - 1, samples - first, self.settings.batch_size)
        sizes *= epoch < len(epochs)
        position = np.minimum(first[..., None] + np.arange(sizes.max()), samples[..., None] - 1)
        sample = order[each, np.minimum(epoch, epochs[-1])[..., None], position]
        if self.slices == 1:
            return Batches(rows[each, sample], shown[each, sample], sizes)
        slot, part = np.divmod(sample, self.slices)
        return Batches(rows[each, slot], shown[each, slot] * self.slices + part, sizes)

    def _rows(self, clients: np.ndarray, seeds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each slot's row, and the row whose picture it shows.

        A row without an image borrows one from its client. The head ignores it, and BatchNorm's
        statistics are not skewed by blank pictures.
        """
        slots = self.slots[clients, None]
        position = np.minimum(np.arange(max(slots.max(), 2)), slots - 1)

        def choices(stream: int, among: np.ndarray) -> np.ndarray:
            return random_bits(random_bits(seeds[:, None], stream), position) % among

        slot = self.first_slot[clients, None] + position
        start = self.pool_start[clients, None] + self.slot_start[slot]
        rows = self.pool[start + choices(_REPEATS, self.slot_length[slot])]
        lenders = self.pictured_count[clients, None]
        if not lenders.any() or not (borrows := ~self.has_image[rows] & (lenders > 0)).any():
            return rows, rows
        lent = self.pictured_start[clients, None] + choices(_BORROWED, lenders.clip(1))
        shown = rows.copy()
        shown[borrows] = self.pictured[lent[borrows]]
        return rows, shown


def _slots(rows: np.ndarray, strata: np.ndarray | None) -> tuple[np.ndarray, ...]:
    """A client's pool of rows, and the start and length of each slot's range in it."""
    starts, lengths = np.arange(len(rows)), np.ones(len(rows), int)
    if strata is None:
        return rows, starts, lengths
    pool = rows[np.argsort(strata[rows], kind="stable")]
    _, first, counts = np.unique(strata[pool], return_index=True, return_counts=True)
    repeats = counts.max(initial=0) - counts
    return (
        pool,
        np.append(starts, first.repeat(repeats)),
        np.append(lengths, counts.repeat(repeats)),
    )


def _joined(parts: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The parts as one array, and where each begins."""
    return np.concatenate(parts), np.cumsum([0, *map(len, parts[:-1])])
