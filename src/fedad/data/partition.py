"""Which client holds each person."""

import numpy as np

from fedad.config.schema import Partition
from fedad.data.holdout import ROLES, TRAIN
from fedad.data.people import People, random_numbers
from fedad.errors import ConfigError
from fedad.seeds import generator

_BALANCING_STEPS = 1000
_TINY = 1e-9  # keeps a share above zero, so that every row and column can be rescaled


def assign_clients(
    people: People, roles: np.ndarray, partition: Partition, count: int, seed: int
) -> tuple[tuple[str, ...], np.ndarray]:
    """The clients' names, and an index into them for each person.

    The people of one role and label are lined up by a hash of their IDs, and each client takes a
    stretch of that line. One more person moves only those at the ends of the stretches.
    """
    if partition.name == "site":
        used, client = np.unique(people.site, return_inverse=True)
        return tuple(people.sites[site] for site in used), client
    training = int((roles == TRAIN).sum())
    if count > training:
        raise ConfigError(
            f"clients={count}, but only {training} people are in training: use clients={training} "
            "or fewer"
        )
    label, client = people.label, np.empty(len(people), int)
    line = np.lexsort((random_numbers(people.key, seed, "clients"), label))
    shares = _dirichlet(label, partition, count, seed) if partition.name == "dirichlet" else None
    for role in range(len(ROLES)):
        members = line[roles[line] == role]
        sizes = np.bincount(label[members], minlength=label.max() + 1)
        if shares is None:
            counts = np.zeros((len(sizes), count), int)
            np.add.at(counts, (label[members], np.arange(len(members)) % count), 1)
        else:
            counts = _round(shares, sizes)
            _fill_empty(counts, shares)
            if role == TRAIN:
                shares = counts + _TINY  # held-out people follow the skew that training really has
        client[members] = np.repeat(np.tile(np.arange(count), len(sizes)), counts.ravel())
    return _names(count), client


def independent_clients(
    people: People, roles: np.ndarray, partition: Partition, count: int, seed: int
) -> tuple[tuple[str, ...], np.ndarray]:
    """As `assign_clients` for iid or dirichlet, but from each person's own ID and label alone."""
    shares = np.ones((len(people.labels), count))
    if partition.name == "dirichlet":
        shares = _dirichlet(np.arange(len(people.labels)), partition, count, seed)
    ends = shares.cumsum(axis=1) / shares.sum(axis=1, keepdims=True)
    lots, client = random_numbers(people.key, seed, "clients"), np.empty(len(people), int)
    for label, own in enumerate(ends):
        client[people.label == label] = np.searchsorted(own[:-1], lots[people.label == label])
    if idle := count - len(np.unique(client[roles == TRAIN])):
        raise ConfigError(
            f"clients={count}, but {idle} of them drew nobody to train on. Under privacy.epsilon "
            "each person's client is drawn alone: use fewer clients"
        )
    return _names(count), client


def _names(count: int) -> tuple[str, ...]:
    return tuple(f"client-{n:0{len(str(count))}}" for n in range(1, count + 1))


def _dirichlet(label: np.ndarray, partition: Partition, count: int, seed: int) -> np.ndarray:
    """The share of each label (rows) that goes to each client (columns)."""
    alpha, rng = partition.alpha, generator(seed, "clients")
    if alpha is None:
        raise ConfigError("partition=dirichlet needs a number for partition.alpha")
    sizes = np.bincount(label) + _TINY
    if not partition.equal_sizes:
        return rng.dirichlet(np.full(count, alpha), len(sizes)) + _TINY
    # Each client draws its mix of labels. Sinkhorn scaling then finds the nearest table in which
    # the clients are equal and every label is used up.
    shares = rng.dirichlet(np.full(len(sizes), alpha), count).T + _TINY
    for _ in range(_BALANCING_STEPS):
        shares /= shares.sum(axis=0)
        shares *= (sizes / shares.sum(axis=1))[:, None]
    return shares


def _round(shares: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Whole people in proportion to `shares`. What a client loses on one label, it gains later."""
    fair = shares / shares.sum(axis=1, keepdims=True) * sizes[:, None]
    counts = fair.astype(int)
    owed = np.zeros(shares.shape[1])
    for row, exact, size in zip(counts, fair, sizes, strict=True):
        part = exact - row
        row[np.lexsort((-(owed + part), part < 1e-3))[: size - row.sum()]] += 1
        owed += exact - row
    return counts


def _fill_empty(counts: np.ndarray, shares: np.ndarray) -> None:
    """Give each empty client somebody, of its likeliest label, while another client has two."""
    held = counts.sum(axis=0)
    for empty in np.flatnonzero(held == 0):
        spare = counts * (held > 1)
        if not spare.any():
            return
        label = np.where(spare.any(axis=1), shares[:, empty], -1).argmax()
        donor = spare[label].argmax()
        counts[label, [donor, empty]] += (-1, 1)
        held[[donor, empty]] += (-1, 1)
