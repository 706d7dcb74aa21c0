"""Which client holds each person."""

import numpy as np

from fedad.config.schema import Config
from fedad.data.holdout import ROLES, TRAIN
from fedad.data.people import People
from fedad.errors import ConfigError
from fedad.seeds import generator

_BALANCING_STEPS = 1000
_TINY = 1e-9  # keeps a share above zero, so that every row and column can be rescaled


def assign_clients(
    people: People, roles: np.ndarray, config: Config
) -> tuple[tuple[str, ...], np.ndarray]:
    """The clients' names, and an index into them for each person."""
    if config.partition.name == "site":
        used, client = np.unique(people.site, return_inverse=True)
        return tuple(people.sites[site] for site in used), client
    count, training = config.clients, int((roles == TRAIN).sum())
    if count > training:
        raise ConfigError(
            f"clients={count}, but only {training} people are in training: use clients={training} "
            "or fewer"
        )
    names = tuple(f"client-{number:0{len(str(count))}}" for number in range(1, count + 1))
    rng = generator(config.seed, "clients")
    if config.partition.name == "iid":
        # Dealt like cards, role by role and label by label.
        order = np.lexsort((rng.random(len(people)), people.label, roles))
        return names, np.argsort(order) % count
    return names, _skewed(people.label, roles, _dirichlet(people.label, config, rng), rng)


def _dirichlet(label: np.ndarray, config: Config, rng: np.random.Generator) -> np.ndarray:
    """The share of each label (rows) that goes to each client (columns)."""
    alpha = config.partition.alpha
    if alpha is None:
        raise ConfigError("partition=dirichlet needs a number for partition.alpha")
    sizes = np.bincount(label) + _TINY
    if not config.partition.equal_sizes:
        return rng.dirichlet(np.full(config.clients, alpha), len(sizes)) + _TINY
    # Each client draws its mix of labels. Sinkhorn scaling then finds the nearest table in which
    # the clients are equal and every label is used up.
    shares = rng.dirichlet(np.full(len(sizes), alpha), config.clients).T + _TINY
    for _ in range(_BALANCING_STEPS):
        shares /= shares.sum(axis=0)
        shares *= (sizes / shares.sum(axis=1))[:, None]
    return shares


def _skewed(
    label: np.ndarray, roles: np.ndarray, shares: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    client = np.empty(len(label), int)
    for role in range(len(ROLES)):
        members = rng.permutation(np.flatnonzero(roles == role))
        counts = _round(shares, np.bincount(label[members], minlength=len(shares)))
        _fill_empty(counts, shares)
        for code, row in enumerate(counts):
            client[members[label[members] == code]] = np.repeat(np.arange(len(row)), row)
        if role == TRAIN:
            shares = counts + _TINY  # held-out people follow the skew that training really has
    return client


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
