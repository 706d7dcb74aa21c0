"""Where the data is and how to read it."""

import re
from typing import Any, Literal

from msgspec import field
from msgspec.structs import astuple, force_setattr, replace

from fedad.config.section import Count, Section
from fedad.errors import ConfigError

Source = Literal["demo", "table", "folder", "adni", "bids", "oasis", "covid_cxr", "custom"]
Task = Literal["classification", "regression", "survival"]
# The settings that only some sources read. Their values are in conf/data/SOURCE.yaml.
OWN_SETTINGS = {
    "demo": ("people",),
    "adni": ("visits", "description", "groups", "within_days", "site_by"),
    "bids": ("visits", "groups", "within_days"),
    "oasis": ("min_age",),
    "folder": ("pattern", "one_file_per_person"),
}
SOURCE_SETTINGS = frozenset(name for own in OWN_SETTINGS.values() for name in own)


class Columns(Section, frozen=True):
    image: str | tuple[str, ...] | None
    label: str
    subject: str
    site: str | None
    role: str | None = None
    time: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.image, tuple) and len(self.image) < 2:
            force_setattr(self, "image", self.image[0] if self.image else None)

    @property
    def images(self) -> tuple[str, ...]:
        """A column for each of a row's image files. An empty name is one that this data lacks."""
        return self.image if isinstance(self.image, tuple) else (self.image or "",)

    def for_model(self, model: "Columns") -> "Columns":
        """These columns, with an image column for each one that `model` was given.

        As many columns go by their order, and fewer by their names.
        """
        own, wanted = tuple(filter(None, self.images)), model.images
        if len(self.images) == len(wanted):
            return self
        if not set(own) <= set(wanted):
            raise ConfigError(
                "data.columns.image must name as many columns as the model reads, or some of "
                f"those by the model's names: {', '.join(wanted)}"
            )
        return replace(self, image=tuple(name if name in own else "" for name in wanted))


class Groups(Section, frozen=True):
    """The label that each of ADNI's finer enrolment groups gets; null leaves its people out."""

    EMCI: str | None
    LMCI: str | None
    SMC: str | None


class Data(Section, frozen=True):
    """What every source reads, and then the `SOURCE_SETTINGS`, which are None for the others."""

    name: Source
    root: str | None
    table: str | None
    columns: Columns
    features: tuple[str, ...]
    categorical: tuple[str, ...]
    missing: tuple[str | int | float, ...]
    classes: tuple[str | int | float | bool, ...] | None

    where: tuple[str, ...] = ()
    relabel: tuple[str, ...] = ()
    unlabelled: Literal["refuse", "drop"] = "refuse"
    many_classes: bool = True

    people: Count | None = None
    visits: Literal["all", "baseline"] | None = None
    description: str | None = None
    groups: Groups | None = None
    within_days: Count | None = None
    site_by: Literal["site", "phase"] | None = None
    min_age: Count | None = None
    pattern: str | None = None
    one_file_per_person: bool | None = None

    # The user's own source: the import path of its factory, and that factory's arguments.
    target: str | None = field(default=None, name="_target_")
    args: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # The command line turns labels such as 0 and 0.5 into numbers.
        if self.classes is not None:
            force_setattr(self, "classes", self.class_names)

    @property
    def class_names(self) -> tuple[str, ...]:
        """`classes` as text; empty when the data decides."""
        return tuple(map(str, self.classes or ()))

    @property
    def column_names(self) -> list[str]:
        """Every column, or pattern of columns, that these settings name."""
        filtered = (re.split("[<>=!]", condition)[0].strip() for condition in self.where)
        named = (*self.columns.images, *astuple(self.columns)[1:])
        return [*filter(None, named), *self.features, *filtered]
