"""Who trains, who validates and who is tested.

A site's people stand on a circle, in an order that a hash of their IDs decides, with each label
spread evenly around it. A role or a fold is an arc of that circle. One more person therefore moves
only those at the ends of the arcs, and a deployed site needs nobody else's people.
"""

from collections.abc import Sequence

import numpy as np

from fedad.data.people import People, name_keys, random_numbers

ROLES = ("train", "val", "test")
TRAIN, VAL, TEST = range(3)
_TEST_SHARE, _VAL_SHARE = 0.2, 0.1
_VAL_SHARE_WITHOUT_TEST = _VAL_SHARE / (1 - _TEST_SHARE)
# Giving every label a place in every role at many smaller sites would leave too few in training.
# Each label's limit is drawn from this range, so that one more person does not pass them all.
_LARGE_SITE = (30, 50)


def assign_roles(
    people: People, seed: int, fold: int | None = None, folds: int = 5, test: bool = True
) -> np.ndarray:
    """An index into `ROLES` for each person. Without `test`, people only train or validate."""
    stratum = np.unique(people.site * len(people.labels) + people.label, return_inverse=True)[1]
    position = _positions(people, stratum, seed)
    roles = _arcs(position, fold, folds, test)
    # A fold's test set stays as it is, or somebody would be tested in two folds or in none.
    movable = (TRAIN, TEST, VAL) if test and fold is None else (TRAIN, VAL)
    size = np.bincount(people.site)[people.site]
    lot = random_numbers(name_keys(people.labels), seed, "large sites")[people.label]
    large = (size >= np.interp(lot, (0, 1), _LARGE_SITE)) | (np.array(people.sites) == "")[
        people.site
    ]
    order = np.argsort(random_numbers(people.key, seed, "roles"))
    _fill(roles, stratum, order[large[order]], movable, movable)
    _fill(roles, people.site, order, (TRAIN,), movable)
    roles[size == 1] = TRAIN
    return roles


def independent_roles(
    people: People, seed: int, fold: int | None = None, folds: int = 5, test: bool = True
) -> np.ndarray:
    """As `assign_roles`, but each role depends on that person's own ID and the seed alone.

    Differential privacy needs this. The price is that the shares hold only on average.
    """
    return _arcs(random_numbers(people.key, seed, "roles"), fold, folds, test)


def fill_empty_roles(
    people: People, roles: np.ndarray, seed: int, needed: Sequence[int], free: np.ndarray
) -> np.ndarray:
    """Mend what small sites, each rounding on its own, left empty over the whole cohort.

    Only the people marked in `free` move, and only among training and the `needed` roles.
    """
    roles, lots = roles.copy(), random_numbers(people.key, seed, "empty roles")

    def alike(codes: np.ndarray, counted: np.ndarray) -> np.ndarray:
        return np.bincount(codes, counted)[codes]

    for label in np.setdiff1d(people.label, people.label[roles == TRAIN]):
        if len(spare := np.flatnonzero((people.label == label) & free & np.isin(roles, needed))):
            roles[spare[lots[spare].argmin()]] = TRAIN
    for role in needed:
        share = _TEST_SHARE if role == TEST else _VAL_SHARE
        for _ in range(0 if role in roles else max(1, round(len(people) * share))):
            trains = roles == TRAIN
            if not (trains & free).any():
                break
            # Reasons not to take somebody, the weightiest last.
            reasons = (
                lots,
                alike(people.label, roles == role) / alike(people.label, np.ones(len(people))),
                alike(people.site, trains) == 1,
                alike(people.label, trains) == 1,
                ~(trains & free),
            )
            roles[np.lexsort(reasons)[0]] = role
    return roles


def _positions(people: People, stratum: np.ndarray, seed: int) -> np.ndarray:
    """Each person's place in [0, 1) on their site's circle.

    A named site's circle is turned at random, so that over many small sites the rounding favours
    no role and no label. Without sites, shares are rounded to the nearest person.
    """
    named = (np.array(people.sites) != "")[people.site]
    site_key = name_keys(people.sites)[people.site]
    label_key = name_keys(people.labels)[people.label]
    lot = random_numbers(people.key, seed, "roles")
    offset = np.where(named, random_numbers(site_key ^ (label_key >> 1), seed, "labels"), 0.5)
    among_label = (_ranks(stratum, lot) + offset) / np.bincount(stratum)[stratum]
    # Ties go by label, not by person: which label gets the odd place must not change with them.
    rank = _ranks(people.site, among_label, random_numbers(label_key, seed, "ties"))
    turn = np.where(named, random_numbers(site_key, seed, "sites"), 0)
    return ((rank + 0.5) / np.bincount(people.site)[people.site] + turn) % 1


def _ranks(group: np.ndarray, *keys: np.ndarray) -> np.ndarray:
    """Each item's rank from 0 within its group, by the first key and then by the next."""
    order = np.lexsort((*keys[::-1], group))
    ranks = np.empty(len(group), int)
    ranks[order] = np.arange(len(group)) - np.searchsorted(group[order], group[order])
    return ranks


def _arcs(position: np.ndarray, fold: int | None, folds: int, test: bool) -> np.ndarray:
    """The test people's arc, followed by the validation people's."""
    if fold is None:
        fold, folds = 0, round(1 / _TEST_SHARE)
    share = _VAL_SHARE if test else _VAL_SHARE_WITHOUT_TEST
    roles = np.where((position - (fold + 1) / folds) % 1 < share, VAL, TRAIN)
    if test:
        roles[(position * folds).astype(int) == fold] = TEST
    return roles


def _fill(
    roles: np.ndarray,
    group: np.ndarray,
    order: np.ndarray,
    wanted: Sequence[int],
    movable: Sequence[int],
) -> None:
    """Give each group of the people in `order` somebody in each `wanted` role, as far as it can.

    `movable` lists the roles that may give a person up, the one that needs them most first.
    """
    counts = np.zeros((group.max() + 1, len(ROLES)), int)
    np.add.at(counts, (group[order], roles[order]), 1)
    for rank, role in enumerate(wanted):
        for lacking in np.flatnonzero((counts[:, role] == 0) & counts.any(axis=1)):
            held = counts[lacking]
            donors = [r for i, r in enumerate(movable) if held[r] > (0 if i > rank else 1)]
            if donors:
                donor = max(donors, key=held.__getitem__)
                roles[order[(group[order] == lacking) & (roles[order] == donor)][0]] = role
                held[[donor, role]] += (-1, 1)
