"""The base of every group of settings, and the ranges that they share."""

from typing import Annotated, Any

from msgspec import Meta, Struct, structs, to_builtins

Count = Annotated[int, Meta(ge=1)]
Positive = Annotated[float, Meta(gt=0, le=1e9)]
NonNegative = Annotated[float, Meta(ge=0, le=1e9)]
Share = Annotated[float, Meta(ge=0, lt=1)]


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    """Types and ranges. What a new run starts from is in `conf/`.

    A setting that is added later also gets a default here: the value that describes the runs
    stored before it existed. That default never changes.
    """


def identity(section: Struct) -> dict[str, Any]:
    """Settings as plain values, to be hashed. Those at the schema's default are left out."""
    values = {}
    for field in structs.fields(section):
        value = getattr(section, field.name)
        default = field.default_factory() if callable(field.default_factory) else field.default
        if value != default:
            nested = isinstance(value, Struct)
            values[field.encode_name] = identity(value) if nested else to_builtins(value)
    return values
