"""`data=custom`: a function of the user's that returns a DataFrame, read like `data=table`.

def read(root, quality=3):  # data=custom data._target_=lab.read data.root=DIR +data.quality=4
    scans = pandas.read_json(f"{root}/scans.json")
    return scans[scans.quality >= quality]  # image, subject, label, site and any features
"""

import inspect
import traceback
from collections.abc import Mapping
from pathlib import Path

import pandas as pd
from msgspec.structs import replace

from fedad import plugins
from fedad.config.data import Data, Task
from fedad.data import cells
from fedad.data.sources import tree
from fedad.data.sources.listing import Listing
from fedad.data.sources.table import list_rows
from fedad.data.tables import Table
from fedad.errors import ConfigError, DataError, FedadError

BARRED: dict[str, str] = {}


def read(data: Data, task: Task) -> Listing:
    root = tree.root_of(data) if data.root else None
    frame = _call(data, {"root": root, "table": tree.table_of(data)})
    if not isinstance(frame, pd.DataFrame):
        raise DataError(
            f"{data.target} returned {type(frame).__name__}. A source returns a pandas DataFrame "
            "with the columns image, subject and label, and any others."
        )
    if frame.empty:
        raise DataError(f"{data.target} returned no rows.")
    table = _as_table(frame, Path(str(data.target)))
    if data.columns.image == "image" and "image" not in table:
        data = replace(data, columns=replace(data.columns, image=None))
    return list_rows(table, root or Path.cwd(), data)


def _call(data: Data, paths: Mapping[str, Path | None]) -> object:
    """The function gets `data.args`, and those of `paths` that it has an argument for."""
    if not data.target:
        raise ConfigError("data=custom needs its function: add data._target_=MODULE.FUNCTION.")
    function = plugins.instantiate_callable("data", data.target, data.args)
    if isinstance(function, pd.DataFrame):  # passed as `data=` in Python
        return function
    if not callable(function):
        raise ConfigError(f"data._target_={data.target} must be a function, or have a __call__.")
    signature = inspect.signature(function)
    if data.table and "table" not in signature.parameters:
        raise ConfigError(f"data.table is not read: {data.target} has no argument named table.")
    given = {name: path for name, path in paths.items() if path and name in signature.parameters}
    try:
        signature.bind(**given)
    except TypeError as error:
        raise ConfigError(f"{data.target} is {error}. Add it as +data.NAME=VALUE.") from None
    try:
        return function(**given)
    except FedadError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[1:]
        place = f" ({frames[0].filename}, line {frames[0].lineno})" if frames else ""
        raise DataError(f"{data.target} failed{place}: {type(error).__name__}: {error}") from error


def _as_table(frame: pd.DataFrame, name: Path) -> Table:
    """Rows are numbered by their position, as `frame.iloc` counts them."""
    if any(frame.index.names) and not set(frame.index.names) & set(frame.columns):
        frame = frame.reset_index()
    columns, texts = [], set()
    for _, column in frame.items():
        values = column.to_numpy(object, na_value="")
        columns.append([cells.as_text(value) for value in values])
        texts |= {value for value in values if isinstance(value, str)}
    header = [cells.tidy(str(title)) for title in frame.columns]
    return Table(name, header, range(len(frame)), columns, marks=cells.decimal_marks(texts))
