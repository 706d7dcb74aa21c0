"""`data=table`: the user's own table, with a row per image."""

from pathlib import Path

import pandas as pd

from fedad.config.data import Data, Task
from fedad.data.manifest import first_image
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
    jobs: dict[str, str | None] = {"subject": columns.subject, "label": columns.label}
    if columns.site != "site" or "site" in table:
        jobs["site"] = columns.site
    named = {job: name for job, name in jobs.items() if name}
    wanted = [*(("image", name) for name in columns.images if name), *named.items()]
    absent = dict.fromkeys(job for job, name in wanted if name not in table)
    advice = [f"Name the right one with {' '.join(f'data.columns.{job}=NAME' for job in absent)}."]
    if "image" in absent:
        advice.append("For a table without images, add data.columns.image=null.")
    table.require((name for _, name in wanted), *advice)

    rows = pd.DataFrame({"image": "", "site": ""}, index=list(table.rows))
    rows["subject"] = table.values(columns.subject)
    images = pd.concat([table.paths(n) if n else rows["image"] for n in columns.images], axis=1)
    rows["image"] = first_image(images)
    if name := named.get("site"):  # NA can be a site's initials
        rows["site"] = table.values(name).mask(table[name].str.upper() == "NA", table[name])
    several = images.set_axis(columns.images, axis=1) if columns.images[1:] else pd.DataFrame()
    return Listing(root, rows, table, numbered=True, images=several)
