"""Splitting a manifest into a `Cohort`: at random, as the user says, or by an unseen site."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from msgspec import Struct

from fedad.config.privacy import Privacy
from fedad.config.schema import Partition
from fedad.data import cells, given_roles
from fedad.data.cohort import Cohort
from fedad.data.given_roles import FREE
from fedad.data.holdout import (
    ROLES,
    TEST,
    TRAIN,
    VAL,
    assign_roles,
    fill_empty_roles,
    independent_roles,
)
from fedad.data.manifest import Manifest
from fedad.data.partition import assign_clients, independent_clients
from fedad.data.people import People, gather, loose_id, name_keys
from fedad.errors import ConfigError, DataError
from fedad.notes import Note, some


class SplitSettings(Struct, frozen=True):
    """All that decides a split, as in `config.part(SplitSettings)`."""

    seed: int = 0
    fold: int | None = None
    folds: int = 5
    roles_from: str | None = None
    test_site: str | None = None
    partition: Partition = Partition("iid")
    clients: int = 1
    privacy: Privacy = Privacy()
    by_id: bool = False  # at a deployed site: an ID gets the role that it gets at any other

    @property
    def independent(self) -> bool:
        """Whether a person's role and client must not depend on anybody else."""
        return self.by_id or self.privacy.epsilon is not None


def split(
    manifest: Manifest,
    fingerprints: Sequence[str],
    settings: SplitSettings,
    people: People | None = None,
) -> Cohort:
    """Deal people into roles, then to clients. `people` is `people_of`'s result, if it is at hand.

    With a `test_site`, the cohort lacks the rows elsewhere that may neither train nor be tested.
    """
    if manifest.rows.empty:
        raise DataError("The data has no rows to split: check data.classes")
    people = people or people_of(manifest, fingerprints)
    if settings.test_site is None:
        cohort = _deal(manifest, fingerprints, settings, people)
    else:
        cohort = _leave_site_out(manifest, fingerprints, settings, people)
    classes = manifest.classes[1:] if manifest.task == "survival" else manifest.classes
    if untrained := _lacking(cohort, "train", "label", classes):
        if manifest.task == "survival":
            raise DataError("No training row has an event, so there is nothing to learn.")
        raise DataError(
            f"Nobody in training has the label {untrained}. Add people, or leave the class out "
            "with data.classes"
        )
    if not len(cohort.indices("val")):
        raise DataError(
            "Nobody is left for validation: more people are needed outside the test set"
        )
    notes = (*people.notes, *cohort.notes, *_gaps(cohort, classes))
    return replace(cohort, notes=notes)


def split_site(
    manifest: Manifest,
    fingerprints: Sequence[str],
    settings: SplitSettings,
    name: str,
    is_test_site: bool = False,
) -> Cohort:
    """The roles that `split` gives these people, for a deployed site that sees no others.

    Unlike a whole cohort, one site may lack a class or be too small to hold anybody out.
    """
    people, rows = people_of(manifest, fingerprints), manifest.rows.drop(columns="role")
    if is_test_site:
        return Cohort(rows.assign(role="test", client=name), (name,), people.notes)
    if settings.by_id:
        keys = pd.Series(name_keys(map(loose_id, rows["subject"])))
        people = replace(people, key=keys.groupby(people.of_row).min().to_numpy())
    roles, _, notes = _roles(manifest.rows, fingerprints, settings, people)
    rows = rows.assign(role=np.array(ROLES)[roles[people.of_row]], client=name)
    if settings.test_site is not None:
        rows = rows[rows["role"] != "test"]
    return Cohort(rows, (name,), (*people.notes, *notes))


def people_of(manifest: Manifest, fingerprints: Sequence[str]) -> People:
    """The people that a split deals out, each with the stratum that it balances."""
    rows = manifest.rows
    if manifest.task == "regression":  # each site's own quartiles, which it knows when deployed
        share = pd.Series(manifest.targets).groupby(rows["site"]).rank(method="min", pct=True)
        quartile = np.ceil(4 * share).groupby(rows["subject"]).transform("median")
        rows = rows.assign(label=np.ceil(quartile).astype(str))
    return gather(rows, fingerprints)


def subset(manifest: Manifest, rows: np.ndarray) -> Manifest:
    """The manifest of the rows at these positions."""
    tables = {n: getattr(manifest, n) for n in ("rows", "features", "covariates", "images")}
    numbers = tuple(manifest.row_numbers[row] for row in rows) if manifest.row_numbers else ()
    kept = {name: table.iloc[rows].reset_index(drop=True) for name, table in tables.items()}
    return replace(manifest, row_numbers=numbers, **kept)


def _roles(
    rows: pd.DataFrame, fingerprints: Sequence[str], settings: SplitSettings, people: People
) -> tuple[np.ndarray, np.ndarray, list[Note]]:
    """Each person's role, whether it was drawn rather than given, and notes."""
    seed, fold, folds = settings.seed, settings.fold, settings.folds
    given, notes = given_roles.from_column(rows, people, fold)
    has_column = (given != FREE).any()
    assign = independent_roles if settings.independent else assign_roles
    drawn = assign(people, seed, fold, folds, test=settings.test_site is None)
    # Site by site, since a deployed site knows nothing of the others' rows.
    lacks_val = np.setdiff1d(people.site[given != FREE], people.site[given == VAL])
    if (free := np.isin(people.site, lacks_val) & (given != TEST)).any():
        text = "Where a site has no val in data.columns.role, it is drawn from the training people."
        notes.append(Note(text))
        given[free], drawn[free] = FREE, assign(people.only(free), seed, test=False)
    if settings.roles_from is not None:
        if has_column:
            raise ConfigError("roles_from and data.columns.role both give the roles: use one")
        part = None if fold is None else (fold, folds)
        given, notes = given_roles.from_run(settings.roles_from, part, rows, fingerprints, people)
    return np.where(given == FREE, drawn, given), given == FREE, notes


def _deal(
    manifest: Manifest,
    fingerprints: Sequence[str],
    settings: SplitSettings,
    people: People,
) -> Cohort:
    rows, by_site = manifest.rows, settings.partition.name == "site"
    if by_site:
        _require_sites(manifest, people)
    roles, free, notes = _roles(rows, fingerprints, settings, people)
    tests, has_column = settings.test_site is None, (rows["role"] != "").any()
    needed = (TEST, VAL) if tests and settings.fold is None and not has_column else (VAL,)
    if not settings.independent:
        roles = fill_empty_roles(people, roles, settings.seed, needed, free)
    if tests:
        _require_roles(people, roles, settings, has_column)
    assign = independent_clients if settings.independent and not by_site else assign_clients
    names, clients = assign(people, roles, settings.partition, settings.clients, settings.seed)
    # A site that the user's own split only tests or validates is meant to have nobody in training.
    if idle := np.setdiff1d(clients[free], clients[roles == TRAIN]).tolist():
        raise DataError(
            "The sites are too small for partition=site: nobody is left to train at "
            f"{some(names[client] for client in idle)}. Merge sites, or use partition=iid"
        )
    rows = rows.drop(columns="role").assign(
        role=pd.Index(ROLES)[roles[people.of_row]], client=pd.Index(names)[clients[people.of_row]]
    )
    alone = (np.bincount(people.site)[people.site] == 1) & (roles == TRAIN) & free
    if not settings.independent and (lone := [people.sites[s] for s in people.site[alone]]):
        notes.append(Note("Sites of one person, who always trains and is never tested", lone))
    if by_site and len(moved := rows.loc[rows["site"] != rows["client"], "subject"]):
        text = "People with identical images at several sites, whose scans all go to one client"
        notes.append(Note(text, moved))
    return Cohort(rows, names, tuple(notes))


def _leave_site_out(
    manifest: Manifest, fingerprints: Sequence[str], settings: SplitSettings, people: People
) -> Cohort:
    """The other sites are split as if the test site did not exist, so it moves nobody there."""
    site = _find_site(str(settings.test_site), manifest.rows["site"])
    unseen = (manifest.rows["site"] == site).to_numpy()
    elsewhere = np.flatnonzero(~unseen)
    rest, prints = subset(manifest, elsewhere), [fingerprints[row] for row in elsewhere.tolist()]
    others = _deal(rest, prints, settings, people_of(rest, prints))
    rows = others.rows.set_axis(elsewhere)

    shared = np.isin(people.of_row[~unseen], people.of_row[unseen])
    reserved = (rows["role"] == "test").to_numpy() & ~shared
    reasons = {
        f"People left out elsewhere because they, or an identical image, are at {site}": shared,
        f"Test people of other sites, left out because {site} is the whole test set": reserved,
    }
    notes = [Note(why, rows["subject"][out], True) for why, out in reasons.items() if out.any()]
    kept = rows[~shared & ~reserved]
    present = set(kept["client"])
    clients = [client for client in others.clients if client in present]
    client = f"{site} (test)" if site in others.clients else site
    tested = manifest.rows[unseen].assign(role="test", client=client)
    both = pd.concat([kept, tested]).sort_index()
    return Cohort(both, (*clients, client), (*others.notes, *notes))


def _find_site(typed: str, sites: pd.Series) -> str:
    names = sorted(set(sites) - {""})
    if not names:
        raise ConfigError(f"test_site={typed}, but the data names no sites: set data.columns.site")
    alike = [name for name in names if cells.fold(name) == cells.fold(cells.code(typed))]
    if typed not in names and len(alike) != 1:
        raise ConfigError(f"test_site={typed} is not one of the sites: {', '.join(names)}")
    site = typed if typed in names else alike[0]
    if (sites == site).all():
        raise ConfigError(f"test_site={typed} is the only site, so nobody is left to train")
    return site


def _require_sites(manifest: Manifest, people: People) -> None:
    rows = manifest.rows
    if people.sites == ("",):
        raise ConfigError(
            "partition=site, but the data names no sites: set data.columns.site (for data=folder, "
            "a group (?P<site>...) in data.pattern), or use partition=iid"
        )
    if "" in people.sites:
        raise DataError.listing(
            "partition=site needs a site (data.columns.site) for everybody, and these have none",
            sorted(set(rows.loc[rows["site"] == "", "subject"])),
        )
    torn = rows[rows.groupby("subject")["site"].transform("nunique") > 1]
    if len(torn):
        sites = torn.groupby("subject")["site"].agg(lambda own: " and ".join(sorted(set(own))))
        raise DataError.listing(
            "partition=site needs each person at one site",
            [
                f"{manifest.name(row)}: {subject} is at the sites {sites[subject]}"
                for row, subject in zip(torn.index, torn["subject"], strict=True)
            ],
        )


def _require_roles(
    people: People, roles: np.ndarray, settings: SplitSettings, has_column: bool
) -> None:
    fold = settings.fold
    needed = len(ROLES) if fold is None else max(settings.folds, len(ROLES))
    purpose = "training, validation and testing" if fold is None else f"fold={fold}"
    if len(people) < needed:
        raise DataError(
            f"Too few people for {purpose}: found {len(people)}, need {needed}. Check that "
            "data.columns.subject tells people apart, and that their images differ"
        )
    if not (empty := " or ".join(name for code, name in enumerate(ROLES) if code not in roles)):
        return
    if has_column or settings.roles_from is not None:
        key = "data.columns.role" if has_column else "roles_from"
        raise DataError(f"{key} gives nobody in this data the role {empty}")
    if settings.independent:
        raise DataError(
            f"Nobody drew the role {empty}. Under privacy.epsilon each person's role is drawn "
            f"alone, and {len(people)} people are too few for that"
        )
    raise DataError(
        f"The sites are too small for {purpose}: the largest has "
        f"{np.bincount(people.site).max()} of the {len(people)} people. Merge sites, or ignore "
        "them with data.columns.site=null"
    )


def _lacking(cohort: Cohort, role: str, column: str, expected: Sequence[str]) -> str:
    return some(set(expected) - set(cohort.rows[column].iloc[cohort.indices(role)].unique()))


def _gaps(cohort: Cohort, classes: Sequence[str]) -> Iterator[Note]:
    trainers = cohort.training_clients
    for role, name in (("val", "validation"), ("test", "test")):
        if labels := _lacking(cohort, role, "label", classes):
            yield Note(f"Labels with nobody in the {name} set: {labels}.", important=True)
        if role == "test" and len(trainers) < len(cohort.clients):
            continue  # whole clients are held out, so the others are not meant to be tested
        if clients := set(trainers) - set(
            cohort.rows["client"].iloc[cohort.indices(role)].unique()
        ):
            yield Note(f"Clients with nobody in the {name} set", clients)
