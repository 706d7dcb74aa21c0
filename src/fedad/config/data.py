"""Where the data is and how to read it."""

from fedad.config.section import Count, Section


class Columns(Section, frozen=True):
    image: str | None
    label: str
    subject: str
    site: str | None


class Data(Section, frozen=True):
    name: str
    root: str | None
    table: str | None
    columns: Columns
    features: tuple[str, ...]
    classes: tuple[str, ...] | None
    people: Count | None
