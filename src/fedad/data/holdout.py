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
    groups = np.split(among[np.argsort(people.site[among], kind="stable")], sizes.cumsum())
    labels = range(people.label.max() + 1)
    for site in np.lexsort((rng.random(len(sizes)), sizes)):
        members = groups[site]
        yield site, [members[people.label[members] == label] for label in labels]


def _folds(people: People, rng: np.random.Generator) -> np.ndarray:
    folds = np.empty(len(people), int)
    by_label = np.zeros((people.label.max() + 1, FOLDS), int)
    rarest_first = np.argsort(np.bincount(people.label), kind="stable")
    for _, cells in _by_site(people, np.arange(len(people)), rng):
        at_site = np.zeros(FOLDS, int)
        for label in rarest_first:
            cell = cells[label]
            # What does not divide by five goes where the site, then the label, has the fewest.
            emptiest = np.lexsort((rng.random(FOLDS), by_label.sum(0), by_label[label], at_site))
            folds[cell] = np.resize(emptiest, len(cell))
            added = np.bincount(folds[cell], minlength=FOLDS)
            at_site += added
            by_label[label] += added
    return folds


def _hold_out(people: People, roles: np.ndarray, role: int, rng: np.random.Generator) -> None:
    """Move the role's share of everybody out of training, sparing each label's last person."""
    free = np.flatnonzero(roles == TRAIN)
    quotas = _quotas(people, free, role, rng)
    left = np.bincount(people.label[free], minlength=people.label.max() + 1)
    # By label, what rounding at the earlier sites has left over. A label too rare to be due one
    # person starts with the difference.
    totals = np.bincount(people.label)
    owed = np.maximum(1 - totals * _SHARES[role], 0) * (totals >= len(ROLES))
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
    if not (roles == role).any():  # the sites that were asked had only some label's last person
        roles[free[left[people.label[free]].argmax()]] = role


def _quotas(people: People, free: np.ndarray, role: int, rng: np.random.Generator) -> np.ndarray:
    """How many people each site gives to a role: at least one, if it keeps one for training."""
    sizes = np.bincount(people.site)
    fair = sizes * _SHARES[role]
    available = np.bincount(people.site[free], minlength=len(sizes))
    complete = sizes >= len(ROLES)
    most = np.maximum(available - 1 - (complete & (role == TEST)), 0)
    quotas = np.minimum(np.maximum(fair.astype(int), complete), most)
    # The rest goes by largest remainder, and to sites that cannot spare anybody only in need.
    claims = np.lexsort((rng.random(len(sizes)), quotas - fair, quotas == most))
    short = max(round(fair.sum()), 1) - quotas.sum()
    quotas[claims[(quotas < available)[claims]][: max(short, 0)]] += 1
    return quotas
