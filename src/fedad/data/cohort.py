"""A split as training reads it: a role and a client for every row."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from fedad.data.holdout import ROLES
from fedad.errors import DataError
from fedad.notes import Note, some


@dataclass(frozen=True)
class Cohort:
    """`rows` has the manifest's index and `image, subject, site, label, role, client`.

    Each person has one role and one client. The client of a `test_site` has no training rows.
    """

    rows: pd.DataFrame
    clients: tuple[str, ...]
    notes: tuple[Note, ...] = ()

    def __post_init__(self) -> None:
        subject, subjects = pd.factorize(self.rows["subject"])
        for column, codes in zip(("role", "client"), self.codes, strict=True):
            if (codes < 0).any():
                unknown = some(map(str, self.rows[column][codes < 0]))
                raise DataError(f"Unknown {column} in the cohort: {unknown}")
            of_subject = np.empty(len(subjects), int)
            of_subject[subject] = codes
            if len(torn := subject[of_subject[subject] != codes]):
                raise DataError(f"People with more than one {column}: {some(subjects[torn])}")

    def indices(self, role: str, client: str | None = None) -> np.ndarray:
        """The positions of a role's rows, at one client or at all."""
        if client is None:
            return np.flatnonzero(self.codes[0] == ROLES.index(role))
        order, starts, numbers = self._groups
        group = numbers[client] * len(ROLES) + ROLES.index(role)
        return order[starts[group] : starts[group + 1]].copy()

    @cached_property
    def training_clients(self) -> tuple[str, ...]:
        """The clients that have somebody to train on."""
        return tuple(self.clients[c] for c in np.unique(self.codes[1][self.indices("train")]))

    @cached_property
    def codes(self) -> np.ndarray:
        """Each row's index into `ROLES` and into `clients`, with shape (2, rows)."""
        roles = pd.Index(ROLES).get_indexer(self.rows["role"])
        return np.stack([roles, pd.Index(self.clients).get_indexer(self.rows["client"])])

    @cached_property
    def _groups(self) -> tuple[np.ndarray, np.ndarray, dict[str, int]]:
        """The rows sorted by client and role, where each group starts, and clients' numbers."""
        group = self.codes[1] * len(ROLES) + self.codes[0]
        order = np.argsort(group, kind="stable")
        starts = np.searchsorted(group[order], np.arange(len(self.clients) * len(ROLES) + 1))
        return order, starts, {name: number for number, name in enumerate(self.clients)}
