"""How a scan becomes an array."""

from typing import Literal

from fedad.config.section import Count, Section


class Preprocess(Section, frozen=True):
    slices: Count
    intensity: Literal["percentile", "minmax"]
