"""`data=covid_cxr`: the six hospitals' chest radiographs, in the MERGE authors' own folder."""

from fedad.config.data import Data, Task
from fedad.data import cells
from fedad.data.sources import tree
from fedad.data.sources.listing import Listing
from fedad.data.sources.table import list_rows
from fedad.data.tables import read_table
from fedad.errors import DataError

BARRED = {"Death": "an outcome, which gives the label away", "Row_number": "an ID"}

_TABLE, _IMAGES = "trainANDtest.xls", "DATASET"
_LABELS = {"0": "mild", "1": "severe"}
_HOSPITALS = dict(zip("123456", "ABCDEF", strict=True))  # as the paper names them


def read(data: Data, task: Task) -> Listing:
    root = tree.root_of(data)
    if (root / "COVID" / _IMAGES).is_dir():
        root /= "COVID"
    path = tree.table_of(data) or root / _TABLE
    if not (root / _IMAGES).is_dir():
        raise DataError(f"data.root={data.root} should be the folder with {_TABLE} and {_IMAGES}/.")
    listing = list_rows(read_table(path, data.column_names), root, data)
    rows = listing.rows
    rows["image"], listing.images = (
        names.map(lambda name: name and f"{_IMAGES}/{name}")
        for names in (rows["image"], listing.images)
    )
    rows["subject"] = rows["subject"].str.removesuffix(".png")
    if task == "classification":
        rows["label"] = listing.table.values(data.columns.label).map(cells.code).replace(_LABELS)
    rows["site"] = rows["site"].map(cells.code).replace(_HOSPITALS)
    return listing
