"""The split: a role and a client for every row, with each person in one of each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from fedad.config.schema import Config
from fedad.data.holdout import FOLDS, ROLES, TRAIN, assign_roles, fill_empty_roles
from fedad.data.manifest import Manifest
from fedad.data.partition import assign_clients
from fedad.data.people import People, gather, some
from fedad.errors import ConfigError, DataError


@dataclass(frozen=True)
class Cohort:
    """`rows` has the manifest's index and `image, subject, site, label, role, client`."""

    rows: pd.DataFrame
    clients: tuple[str, ...]
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for column, allowed in (("role", ROLES), ("client", self.clients)):
            if unknown := set(self.rows[column].unique()) - set(allowed):
                raise DataError(f"Unknown {column} in the cohort: {some(map(str, unknown))}")
            subjects = self.rows.drop_duplicates(["subject", column])["subject"]
            if len(torn := subjects[subjects.duplicated()]):
                raise DataError(f"People with more than one {column}: {some(torn)}")

    def indices(self, role: str, client: str | None = None) -> np.ndarray:
        """The positions of a role's rows, at one client or at all."""
        roles, clients = self._codes
        chosen = roles == ROLES.index(role)
        if client is not None:
            chosen &= clients == self.clients.index(client)
        return np.flatnonzero(chosen)

    @cached_property
    def _codes(self) -> tuple[np.ndarray, np.ndarray]:
        return (
            pd.Index(ROLES).get_indexer(self.rows["role"]),
            pd.Index(self.clients).get_indexer(self.rows["client"]),
        )


def split(manifest: Manifest, fingerprints: Sequence[str], config: Config) -> Cohort:
    """Deal people into roles, then to clients. Roles depend on `seed` and `fold` alone."""
    rows = manifest.rows[["image", "subject", "site", "label"]]
    if rows.empty:
        raise DataError("The data has no rows to split: check data.classes")
    by_site = config.partition.name == "site"
    if by_site:
        _require_sites(rows)
    people = gather(rows, fingerprints)
    roles = assign_roles(people, config.seed, config.fold)
    roles = fill_empty_roles(people, roles, config.seed, config.fold)
    _require_roles(people, roles, config.fold)
    rows = rows.assign(role=np.array(ROLES)[roles[people.of_row]])
    if untrained := _lacking(rows, "train", "label", manifest.classes):
        raise DataError(
            f"Nobody in training has the label {untrained}. Add people, or leave the class out "
            "with data.classes"
        )
    names, clients = assign_clients(people, roles, config)
    rows = rows.assign(client=np.array(names)[clients[people.of_row]])
    if idle := _lacking(rows, "train", "client", names):
        raise DataError(
            f"The sites are too small for partition=site: nobody is left to train at {idle}. "
            "Merge sites, or use partition=iid"
        )
    notes = (*_lone_sites(people, roles), *_gaps(rows, manifest.classes, names, by_site))
    return Cohort(rows, names, (*people.notes, *notes))


def oversample(labels: np.ndarray, rng_seed: int) -> np.ndarray:
    """Every position once, then random repeats until each label present is as common as the rest.

    This is imbalanced-learn's RandomOverSampler, whose import would delay every run's start.
    """
    rng = np.random.default_rng(rng_seed)
    present, counts = np.unique(labels, return_counts=True)
    repeats = [
        rng.choice(np.flatnonzero(labels == label), counts.max() - count)
        for label, count in zip(present, counts, strict=True)
    ]
    return np.concatenate([np.arange(len(labels)), *repeats])


def _require_sites(rows: pd.DataFrame) -> None:
    unplaced = rows.loc[rows["site"] == "", "subject"]
    if len(unplaced) == len(rows):
        raise ConfigError(
            "partition=site, but the data names no sites: set data.columns.site (for data=folder, "
            "a group (?P<site>...) in data.pattern), or use partition=iid"
        )
    if len(unplaced):
        raise DataError.listing(
            "partition=site needs a site (data.columns.site) for everybody, and these have none",
            sorted(set(unplaced)),
        )


def _require_roles(people: People, roles: np.ndarray, fold: int | None) -> None:
    needed = len(ROLES) if fold is None else FOLDS
    purpose = "training, validation and testing" if fold is None else f"fold={fold}"
    if len(people) < needed:
        raise DataError(
            f"Too few people for {purpose}: found {len(people)}, need {needed}. Check that "
            "data.columns.subject tells people apart, and that their images differ"
        )
    if len(np.unique(roles)) < len(ROLES):
        raise DataError(
            f"The sites are too small for {purpose}: the largest has "
            f"{np.bincount(people.site).max()} of the {len(people)} people. Merge sites, or ignore "
            "them with data.columns.site=null"
        )


def _lone_sites(people: People, roles: np.ndarray) -> Iterator[str]:
    alone = np.bincount(people.site)[people.site] == 1
    if lone := some(people.sites[site] for site in people.site[alone & (roles == TRAIN)]):
        yield f"Sites of one person, who always trains and is never tested: {lone}."


def _lacking(rows: pd.DataFrame, role: str, column: str, expected: Sequence[str]) -> str:
    return some(set(expected) - set(rows.loc[rows["role"] == role, column].unique()))


def _gaps(
    rows: pd.DataFrame, classes: Sequence[str], clients: Sequence[str], by_site: bool
) -> Iterator[str]:
    if by_site and len(moved := rows.loc[rows["site"] != rows["client"], "subject"]):
        yield (
            "People or identical images found at several sites, whose scans all go to the client "
            f"that has most of them: {some(moved)}."
        )
    for role, name in (("val", "validation"), ("test", "test")):
        for column, expected, plural in (
            ("label", classes, "Labels"),
            ("client", clients, "Clients"),
        ):
            if lacking := _lacking(rows, role, column, expected):
                yield f"{plural} with nobody in the {name} set: {lacking}."
