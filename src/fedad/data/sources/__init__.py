"""A reader for each way that researchers hold their data. All lead to one checked Manifest.

A source is a module with `read(data) -> Listing` and `BARRED`, the columns that must not be
features, each with the reason.
"""

from importlib import import_module

from msgspec.structs import replace

from fedad.config.data import Data
from fedad.data.feature_columns import check_features
from fedad.data.manifest import Manifest
from fedad.data.sources.listing import finish


def read(data: Data, *, features: bool = True, partial: bool = False) -> Manifest:
    """Without `features`, no fault in them can stop a model that reads only images.

    `partial` data, such as one site's share, may lack some of the classes.
    """
    if data.name == "demo":
        check_features(data, {})
        return import_module("fedad.data.demo").manifest(data)
    source = import_module(f"{__name__}.{data.name}")
    check_features(data, source.BARRED)
    if not features:
        data = replace(data, features=(), categorical=())
    return finish(source.read(data), data, partial)
