"""Who trains, who validates and who is tested, balanced over both sites and labels."""

from collections.abc import Iterator

import numpy as np

from fedad.data.people import People
from fedad.errors import DataError
from fedad.seeds import generator

ROLES = ("train", "val", "test")
TRAIN, VAL, TEST = range(3)
FOLDS = 5
_SHARES = {TEST: 0.2, VAL: 0.1}


def assign_roles(people: People, seed: int, fold: int | None) -> np.ndarray:
    """An index into `ROLES` for each person."""
    needed = len(ROLES) if fold is None else FOLDS
    if len(people) < needed:
        purpose = "training, validation and testing" if fold is None else f"fold={fold}"
        raise DataError(
            f"Too few people for {purpose}: found {len(people)}, need {needed}. Check that "
            "data.columns.subject tells people apart, and that their images differ"
        )
    roles = np.full(len(people), TRAIN)
    rng = generator(seed, "roles", -1 if fold is None else fold)
    if fold is None:
        _hold_out(people, roles, TEST, rng)
    else:
        roles[_folds(people, generator(seed, "folds")) == fold] = TEST
    _hold_out(people, roles, VAL, rng)
    return roles


def _by_site(
    people: People, among: np.ndarray, rng: np.random.Generator
) -> Iterator[tuple[int, list[np.ndarray]]]:
    """Each site with its people by label, both in random order.

    Small sites go first, which leaves the large ones to even out the labels.
    """
    among = rng.permutation(among)
    sizes = np.bincount(people.site[among], minlength=len(people.sites))
    labels = range(people.label.max() + 1)
    for site in np.lexsort((rng.random(len(sizes)), sizes)):
        members = among[people.site[among] == site]
        yield site, [members[people.label[members] == label] for label in labels]


def _folds(people: People, rng: np.random.Generator) -> np.ndarray:
    folds = np.empty(len(people), int)
    by_label = np.zeros((people.label.max() + 1, FOLDS), int)
    for _, cells in _by_site(people, np.arange(len(people)), rng):
        at_site = np.zeros(FOLDS, int)
        for label, cell in enumerate(cells):
            # What does not divide by five goes where the site, then the label, has the fewest.
            emptiest = np.lexsort((rng.random(FOLDS), by_label.sum(0), by_label[label], at_site))
            folds[cell] = np.resize(emptiest, len(cell))
            added = np.bincount(folds[cell], minlength=FOLDS)
            at_site += added
            by_label[label] += added
    if not by_label.sum(0).all():  # a handful of people: filling every fold comes first
        folds[np.lexsort((people.label, people.site))] = np.resize(range(FOLDS), len(people))
    return folds


def _hold_out(people: People, roles: np.ndarray, role: int, rng: np.random.Generator) -> None:
    """Move the role's share of everybody out of training, but no site's or label's last person."""
    free = np.flatnonzero(roles == TRAIN)
    quotas = _quotas(people, free, role, rng)
    left = np.bincount(people.label[free], minlength=people.label.max() + 1)
    owed = np.zeros(len(left))  # by label, what rounding at the earlier sites has left over
    for site, cells in _by_site(people, free, rng):
        sizes = np.array([len(cell) for cell in cells])
        fair = sizes * quotas[site] / max(sizes.sum(), 1)
        taken = fair.astype(int)
        for _ in range(quotas[site] - taken.sum()):
            spare = (taken < sizes) & (left - taken > 1)
            claim = owed + fair - taken + 1e-6 * rng.random(len(left))
            best = np.lexsort((claim, taken < fair, spare))[-1]
            taken[best] += spare[best]
        owed += fair - taken
        left -= taken
        for cell, count in zip(cells, taken, strict=True):
            roles[cell[:count]] = role
    if not (roles == role).any():  # every site is tiny, so one of them cannot train
        roles[free[left[people.label[free]].argmax()]] = role


def _quotas(people: People, free: np.ndarray, role: int, rng: np.random.Generator) -> np.ndarray:
    """How many people each site gives to a role: at least one, if it keeps one for training."""
    fair = np.bincount(people.site, minlength=len(people.sites)) * _SHARES[role]
    most = np.maximum(np.bincount(people.site[free], minlength=len(fair)) - 1, 0)
    # A site of two cannot fill three roles, so it is not pressed to give either of them.
    least = np.bincount(people.site, minlength=len(fair)) >= len(ROLES)
    quotas = np.minimum(np.maximum(fair.astype(int), least), most)
    claims = np.lexsort((rng.random(len(fair)), quotas - fair))
    short = max(round(fair.sum()), 1) - quotas.sum()
    quotas[claims[(quotas < most)[claims]][: max(short, 0)]] += 1
    return quotas
