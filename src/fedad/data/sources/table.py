"""`data=table`: the user's own table, with a row per image."""

from pathlib import Path

import pandas as pd

from fedad.config.data import Data, Task
from fedad.data.sources import tree
from fedad.data.sources.listing import Listing
from fedad.data.tables import Table, read_table
from fedad.errors import ConfigError

BARRED: dict[str, str] = {}


def read(data: Data, task: Task) -> Listing:
    path = tree.table_of(data)
    if path is None:
        raise ConfigError("data=table needs its table: add data.table=FILE.")
    root = tree.root_of(data) if data.root else path.parent
    return list_rows(read_table(path, data.column_names), root, data)


def list_rows(table: Table, root: Path, data: Data) -> Listing:
    """The images, subjects and sites in the columns that `data.columns` names."""
    columns = data.columns
    jobs = {"image": columns.image, "subject": columns.subject, "label": columns.label}
    if columns.site != "site" or "site" in table:
        jobs["site"] = columns.site
    named = {job: name for job, name in jobs.items() if name}
    absent = [job for job, name in named.items() if name not in table]
    advice = [f"Name the right one with {' '.join(f'data.columns.{job}=NAME' for job in absent)}."]
    if "image" in absent:
        advice.append("For a table without images, add data.columns.image=null.")
    table.require(named.values(), *advice)

    rows = pd.DataFrame({"image": "", "site": ""}, index=list(table.rows))
    rows["subject"] = table.values(columns.subject)
    if name := named.get("image"):
        rows["image"] = table.paths(name)
    if name := named.get("site"):  # NA can be a site's initials
        rows["site"] = table.values(name).mask(table[name].str.upper() == "NA", table[name])
    return Listing(root, rows, table, numbered=True)
