"""A reader for each way that researchers hold their data. All lead to one checked Manifest.

A source is a module with `read(data) -> Listing` and `BARRED`, the columns that must not be
features, each with the reason.
"""

from importlib import import_module

from msgspec.structs import asdict, replace

from fedad.config.data import Data
from fedad.data.feature_columns import check_features
from fedad.data.manifest import COLUMNS, Manifest
from fedad.data.sources.listing import finish
from fedad.errors import ConfigError

# The roles whose column the user may name. The other sources' layouts are fixed.
_NAMED_COLUMNS = {
    "table": COLUMNS,
    "covid_cxr": COLUMNS,
    "bids": ("subject", "site", "label"),
}


def read(data: Data, *, features: bool = True, partial: bool = False) -> Manifest:
    """Without `features`, no fault in them can stop a model that reads only images.

    `partial` data, such as one site's share, may lack some of the classes.
    """
    if data.name == "demo":
        check_features(data, {})
        return import_module("fedad.data.demo").manifest(data)
    _refuse_unread(data)
    source = import_module(f"{__name__}.{data.name}")
    check_features(data, source.BARRED)
    if not features:
        data = replace(data, features=(), categorical=())
    return finish(source.read(data), data, partial)


def _refuse_unread(data: Data) -> None:
    """A setting that had no effect would let the user believe in a run that never happened."""
    unread = [
        f"data.columns.{role}"
        for role, name in asdict(data.columns).items()
        if name not in (role, None) and role not in _NAMED_COLUMNS.get(data.name, ())
    ]
    if data.table and data.name == "folder":
        unread.append("data.table")
    if unread:
        raise ConfigError(
            f"data={data.name} does not read {' or '.join(unread)}. For labels, people or sites of "
            "your own, edit the manifest.csv that `fedad prepare` writes, and use data=table."
        )
    if data.people:
        raise ConfigError(f"data.people sizes the demo only: data={data.name} reads everybody.")
