"""Who trains, who validates and who is tested.

Each site is dealt on its own, so a deployed site that sees only its own people gives them the
roles that a simulation does. Rounding is by lot, which keeps many small sites fair in sum.
"""

import numpy as np

from fedad.data.people import People
from fedad.seeds import generator

ROLES = ("train", "val", "test")
TRAIN, VAL, TEST = range(3)
FOLDS = 5
_SHARES = {TEST: 0.2, VAL: 0.1}
_DRAWS = 30


def assign_roles(people: People, seed: int, fold: int | None) -> np.ndarray:
    """An index into `ROLES` for each person. Every site keeps somebody in training."""
    roles = np.empty(len(people), int)
    by_site = np.split(np.argsort(people.site, kind="stable"), np.bincount(people.site).cumsum())
    for site, members in zip(people.sites, by_site, strict=False):
        labels = people.label[members]
        # Without sites, the draw is repeated to get rare labels into every role. At each of many
        # sites, that would add up to far too many of them held out.
        draws = (_deal(labels, seed, site, fold, draw) for draw in range(1 if site else _DRAWS))
        roles[members] = max(draws, key=lambda dealt: _coverage(labels, dealt))
    return roles


def fill_empty_roles(people: People, roles: np.ndarray, seed: int, fold: int | None) -> np.ndarray:
    """Where the lot at small sites gave a role nobody, take its share from all who train.

    A fold's test set stays as it is, or somebody would be tested in two folds.
    """
    roles = roles.copy()
    lots = generator(seed, "empty roles", str(fold)).random(len(people))

    def alike(codes: np.ndarray, counted: np.ndarray) -> np.ndarray:
        return np.bincount(codes, counted)[codes]

    everybody = np.ones(len(people))
    for role in (TEST, VAL) if fold is None else (VAL,):
        for _ in range(0 if role in roles else max(1, round(len(people) * _SHARES[role]))):
            trains = roles == TRAIN
            # Reasons not to take somebody, the weightiest last.
            reasons = (
                lots,
                alike(people.label, roles == role) / alike(people.label, everybody),
                alike(people.site, trains) == 1,
                alike(people.label, trains) == 1,
                ~trains,
            )
            roles[np.lexsort(reasons)[0]] = role
    return roles


def _deal(labels: np.ndarray, seed: int, site: str, fold: int | None, draw: int) -> np.ndarray:
    roles = np.full(len(labels), TRAIN)
    rng = generator(seed, "roles", site, str(fold), draw)
    # A minimum at each of many small sites would take most of their people out of training.
    fewest = int(not site and len(labels) >= len(ROLES))
    if fold is None:
        _hold_out(labels, roles, TEST, fewest, rng)
    elif len(labels) > 1:
        shared = generator(seed, "folds", site)  # by all five folds
        line = np.lexsort((shared.random(len(labels)), labels))
        roles[line[(fold + shared.integers(FOLDS)) % FOLDS :: FOLDS]] = TEST
    _hold_out(labels, roles, VAL, fewest, rng)
    return roles


def _hold_out(
    labels: np.ndarray, roles: np.ndarray, role: int, fewest: int, rng: np.random.Generator
) -> None:
    """Take the role's share at even steps along the training people, lined up by label."""
    line = np.lexsort((rng.random(len(labels)), labels))
    line = line[roles[line] == TRAIN]
    count = int(len(labels) * _SHARES[role] + rng.random())
    count = min(max(count, fewest), len(line) - 1)
    if count > 0:
        roles[line[(np.arange(count) * len(line) + rng.integers(len(line))) // count]] = role


def _coverage(labels: np.ndarray, roles: np.ndarray) -> list[int]:
    """How many labels each role has, the role that needs them most first."""
    return [len(np.unique(labels[roles == role])) for role in (TRAIN, TEST, VAL)]
