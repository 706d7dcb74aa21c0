"""Clients with different inputs. A branch that some lack is averaged apart from the rest."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from fedad.data.dataset import Dataset
from fedad.models.settings import ModelSettings


def has_input(
    dataset: Dataset, model: ModelSettings, clients: Sequence[np.ndarray]
) -> dict[str, np.ndarray]:
    """For each branch (see `Network.branch_of`), whether some of each client's rows have its input.

    Empty for a model with one input, which every client has.
    """
    manifest, by_row = dataset.manifest, {}
    if model.backbone.networks and model.backbone.reads_table:
        by_row["image"] = (manifest.rows["image"] != "").to_numpy()
        by_row["table"] = manifest.features.notna().any(axis=1).to_numpy()
    if dataset.pixels and dataset.pixels.present is not None:
        by_row |= {f"image{number}": own for number, own in enumerate(dataset.pixels.present.T)}
    return {
        name: np.array([has[rows].any() for rows in clients], bool) for name, has in by_row.items()
    }


def at_table_holders(dataset: Dataset, model: ModelSettings, training: np.ndarray) -> np.ndarray:
    """Whether each row is at one of the cohort's clients with a table value in these rows."""
    client = dataset.cohort.codes[1]
    if not model.backbone.networks:
        return np.ones(len(client), bool)
    has_value = dataset.manifest.features.notna().any(axis=1).to_numpy()
    return np.isin(client, client[training[has_value[training]]])


def groups(branch_of: Mapping[str, str], partial: Collection[str]) -> dict[str, list[str]]:
    """The tensors of each `partial` branch, which some clients lack, and under "" the rest."""
    found: dict[str, list[str]] = {} if partial else {"": []}
    for name, branch in branch_of.items():
        found.setdefault(branch if branch in partial else "", []).append(name)
    return found


def prefix(branch: str) -> str:
    """What the names of a group's sums begin with."""
    return f"{branch}/" if branch else ""
