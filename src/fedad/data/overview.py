"""A data set in one screen: people and scans by class, site and client, and what is not in."""

from collections.abc import Iterator, Sequence

import pandas as pd

from fedad.data.dataset import Dataset
from fedad.data.holdout import ROLES
from fedad.data.manifest import Manifest
from fedad.notes import some

_SHOWN = 10  # of what is left out for one reason
_FEATURES_SHOWN = 50


def describe(dataset: Dataset) -> str:
    manifest, cohort = dataset.manifest, dataset.cohort
    rows, classes = cohort.rows, manifest.classes
    head = f"{rows['subject'].nunique():,} people, {len(rows):,} scans"
    head += ", all synthetic" if manifest.synthetic else f", from {manifest.root}"
    head += _target(manifest)
    groups = {"role": [(role, rows[rows["role"] == role]) for role in ROLES]}
    sites = dict(list(rows.groupby("site")))
    sites_are_clients = rows["site"].equals(rows["client"])
    if any(sites) and not sites_are_clients:
        groups["site"] = list(sites.items())
    title = "site = client" if sites_are_clients else "client"
    groups[title] = [(client, rows[rows["client"] == client]) for client in cohort.clients]

    lines = [["people (scans)", *classes, "all"], _counts("all", rows, classes)]
    for title, members in groups.items():
        lines += [[], [title], *(_counts(f"  {name}", own, classes) for name, own in members)]
    parts = [head, _align(lines), _features(manifest), _left_out(manifest), *dataset.remarks]
    return "\n\n".join(filter(None, parts))


def _target(manifest: Manifest) -> str:
    if manifest.task == "classification":
        return (
            f"\nThe positive class is {manifest.classes[1]}." if len(manifest.classes) == 2 else ""
        )
    is_time = manifest.task == "survival"
    values = manifest.rows["time"] if is_time else pd.Series(manifest.targets)
    return (
        f"\nThe {'follow-up' if is_time else 'target'} runs from {values.min():g} to "
        f"{values.max():g}, with a median of {values.median():g}."
    )


def _counts(name: str, rows: pd.DataFrame, classes: Sequence[str]) -> list[str]:
    people, labels = rows["subject"].to_numpy(), rows["label"].to_numpy()
    shares = [*(people[labels == label] for label in classes), people]
    return [name, *(f"{len(set(share)):,} ({len(share):,})" for share in shares)]


def _align(lines: Sequence[Sequence[str]]) -> str:
    widths = [max(len(line[i]) for line in lines if i < len(line)) for i in range(len(lines[0]))]
    return "\n".join(
        "  ".join(
            cell.rjust(widths[i]) if i else cell.ljust(widths[0]) for i, cell in enumerate(line)
        ).rstrip()
        for line in lines
    )


def _features(manifest: Manifest) -> str:
    lines = [["feature", "missing", "values"]]
    features = manifest.features
    for name, column in features.iloc[:, :_FEATURES_SHOWN].items():
        known = column.dropna()
        if known.empty:
            values = "none"
        elif pd.api.types.is_numeric_dtype(column):
            values = f"{known.min():g} to {known.max():g}"
        else:
            values = some(known)
        lines.append([f"  {name}", f"{len(column) - len(known):,}", values])
    if (rest := features.shape[1] - _FEATURES_SHOWN) > 0:
        lines.append([f"  and {rest:,} more"])
    return _align(lines) if len(lines) > 1 else ""


def _left_out(manifest: Manifest) -> str:
    def lines() -> Iterator[str]:
        for kind, entries in manifest.left_out_by_kind().items():
            yield f"Left out {len(entries):,}: {kind}"
            yield from (f"  {entry}" for entry in entries[:_SHOWN])
            if len(entries) > _SHOWN:
                yield f"  and {len(entries) - _SHOWN:,} more, all in left_out.csv"

    return "\n".join(lines()) or "Nothing was left out."
