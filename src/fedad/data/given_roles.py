"""Roles that are not drawn: those in the user's own column, and those of an earlier run."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fedad.data import train_overlap
from fedad.data.holdout import ROLES
from fedad.data.people import People
from fedad.errors import ConfigError, DataError
from fedad.notes import Note, some
from fedad.results.run import Run

FREE = len(ROLES)  # in place of an index into ROLES, for somebody whose role is not given


def from_column(
    rows: pd.DataFrame, people: People, fold: int | None
) -> tuple[np.ndarray, list[Note]]:
    """Each person's role in `rows["role"]`, and notes. Somebody with two roles is refused."""
    if not (filled := (rows["role"] != "").to_numpy()).any():
        return np.full(len(people), FREE), []
    if fold is not None:
        raise ConfigError(
            f"fold={fold} would change nothing, since data.columns.role gives the test people: "
            "use fold=null or data.columns.role=null"
        )
    codes = pd.Index([*ROLES, ""]).get_indexer(rows["role"])
    given = _first_role(codes, people)
    if len(torn := people.of_row[filled & (codes != given[people.of_row])]):
        concerned = filled & np.isin(people.of_row, torn)
        raise DataError.listing(
            "data.columns.role puts one person, or IDs with an identical image, in several roles",
            [
                f"{some(own['subject'])}: {' and '.join(sorted(set(own['role'])))}"
                for _, own in rows[concerned].groupby(people.of_row[concerned])
            ],
        )
    blank = rows["subject"][given[people.of_row] == FREE]
    text = "People with no role in data.columns.role, who were given one at random"
    return given, [Note(text, blank, important=True)] if len(blank) else []


def from_run(
    folder: str,
    fold: tuple[int, int] | None,
    rows: pd.DataFrame,
    fingerprints: Sequence[str],
    people: People,
) -> tuple[np.ndarray, list[Note]]:
    """Each person's role in an earlier run, and notes. `fold` is this run's (fold, folds)."""
    run = Run(folder)
    if (cohort := train_overlap.stored_roles(run)) is None:
        raise ConfigError(
            f"roles_from={folder} has no cohort.csv. Name the folder of one run that was not "
            "deployed, or give the roles with data.columns.role."
        )
    if fold is not None and fold != (run.config.get("fold"), run.config.get("folds", 5)):
        raise ConfigError(
            f"fold={fold[0]} of {fold[1]} is not the split of roles_from={folder}, whose test "
            "people stay the same: use fold=null, or the run of that fold"
        )
    known = pd.concat([cohort, run.inherited])
    earlier = train_overlap.roles_in(known, rows["subject"].tolist(), fingerprints)
    codes = pd.Index([*ROLES, ""]).get_indexer(earlier)
    given = _first_role(codes, people)
    if (given == FREE).all():
        raise DataError(
            f"roles_from={folder} has none of these people, by ID or by image. Check "
            "data.columns.subject, or leave roles_from out."
        )
    role = given[people.of_row]
    findings = {
        "People who are not in the run of roles_from, and were given a role at random": (
            role == FREE
        ),
        "People who had two roles in the run of roles_from, and keep the one nearer training": (
            (codes != FREE) & (codes != role)
        ),
    }
    return given, [Note(text, rows["subject"][who]) for text, who in findings.items() if who.any()]


def _first_role(codes: np.ndarray, people: People) -> np.ndarray:
    """Of the roles in each person's rows, the first in `ROLES`."""
    given = np.full(len(people), FREE)
    np.minimum.at(given, people.of_row, codes)
    return given
