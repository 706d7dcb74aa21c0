"""A reader for each way that researchers hold their data. All lead to one checked Manifest.

A built-in source is a module with `read(data, task) -> Listing` and `BARRED`, the columns that
must not be features, each with the reason. `custom.py` calls the user's own.
"""

from collections.abc import Iterable
from importlib import import_module
from typing import Literal

from msgspec.structs import asdict, replace

from fedad.config.data import OWN_SETTINGS, SOURCE_SETTINGS, Data, Task
from fedad.data.feature_columns import check_features, matches
from fedad.data.manifest import COLUMNS, Manifest
from fedad.data.sources import targets
from fedad.data.sources.assemble import assemble
from fedad.data.tables import column_key
from fedad.errors import ConfigError

Lacks = Literal["labels", "files"] | None

# The columns that the user may name, besides the role and a numeric label. Other layouts are fixed.
_NAMED_COLUMNS = {
    **dict.fromkeys(("table", "covid_cxr", "custom"), (*COLUMNS, "time")),
    "bids": ("subject", "site", "label", "time"),
}
_DEFAULT_FEATURES = {
    **dict.fromkeys(("demo", "adni", "bids"), ("age", "sex", "apoe4")),
    "oasis": ("age", "sex"),
}


def read(
    data: Data,
    *,
    task: Task = "classification",
    features: bool = True,
    partial: bool = False,
    lacks: Lacks = None,
) -> Manifest:
    """Read and check the source that `data` names.

    Without `features`, no fault in them can stop a model that reads only images. `partial` data,
    such as one site's share, may lack some of the classes. A party to a vertical job `lacks` the
    image files, or the labels, which a table is then not asked for.
    """
    source = import_module("fedad.data.demo" if data.name == "demo" else f"{__name__}.{data.name}")
    _refuse_unread(data, task)
    targets.check_settings(data, task)
    if not features:
        data = replace(data, features=(), categorical=())
    elif task == "regression" and data.features == _DEFAULT_FEATURES.get(data.name):
        label = column_key(data.columns.label)
        data = replace(data, features=tuple(name for name in data.features if name != label))
    barred = {**_own_columns(data, task), **source.BARRED}
    if task != "classification":
        barred |= {
            name: "the diagnosis" for name, why in source.BARRED.items() if why == "the label"
        }
    check_features(data.features, barred)
    if unlabelled := lacks == "labels" and data.name == "table":
        columns = replace(data.columns, label="", time=None)
        data, task = replace(data, columns=columns, relabel=()), "regression"
    listing = source.read(data, task)
    listing.has_files = lacks != "files"
    if unlabelled:
        listing.rows["label"] = "0"
    return assemble(listing, data, task, barred, partial)


def resolved(data: Data, columns: Iterable[str]) -> Data:
    """The settings as a run stores them, with the columns that were read in place of patterns."""
    data = replace(data, many_classes=True)
    if not (features := tuple(columns)):
        return data
    coded = (name for name in features if any(matches(own, name) for own in data.categorical))
    return replace(data, features=features, categorical=tuple(coded))


def _own_columns(data: Data, task: Task) -> dict[str, str]:
    """The columns that have a job of their own, by their usual names and by the user's."""
    jobs = {"image": "the image's name", "subject": "an ID", "label": "the label"}
    if task == "survival":
        jobs["time"] = "the follow-up time"
    if data.columns.role:
        jobs["role"] = "the split"
    named = {getattr(data.columns, job) or job: jobs[job] for job in jobs if job != "image"}
    return jobs | dict.fromkeys(filter(None, data.columns.images), jobs["image"]) | named


def _refuse_unread(data: Data, task: Task) -> None:
    """A setting that had no effect would let the user believe in a run that never happened."""
    named = {"role", *_NAMED_COLUMNS.get(data.name, ())}
    if task == "regression" and data.name != "folder":
        named.add("label")
    unread = [
        f"data.columns.{job}"
        for job, name in asdict(data.columns).items()
        if name not in (job, None) and job not in named
    ]
    foreign = SOURCE_SETTINGS.difference(OWN_SETTINGS.get(data.name, ()))
    if given := sorted(name for name in foreign if getattr(data, name) is not None):
        raise ConfigError(f"data.{given[0]} is not a setting of data={data.name}.")
    if data.table and data.name == "folder":
        unread.append("data.table")
    if unread:
        advice = (
            "For your own data, name its kind too, as in data=table"
            if data.name == "demo"
            else "For labels, people or sites of your own, edit the manifest.csv that "
            "`fedad prepare` writes, and use data=table"
        )
        if "data.columns.label" in unread and data.name != "folder":
            advice += ". To predict a number, add task=regression"
        raise ConfigError(f"data={data.name} does not read {' or '.join(unread)}. {advice}.")
    if task == "survival" and data.name in ("folder", "oasis"):
        raise ConfigError(f"data={data.name} has no follow-up, which task=survival needs.")
