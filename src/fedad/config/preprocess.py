"""How a scan becomes an array."""

from typing import Annotated, Literal

from msgspec import Meta

from fedad.config.section import Section
from fedad.errors import ConfigError


class Preprocess(Section, frozen=True):
    slices: Annotated[int, Meta(ge=1, le=256)]
    spacing: Annotated[float, Meta(gt=0, le=100)]
    position: Annotated[float, Meta(ge=-1000, le=1000)]
    centre: Literal["brain", "grid"]
    field_of_view: Annotated[float, Meta(ge=10, le=1000)] | None
    slicer: Literal["anatomical", "med2image"]
    intensity: Literal["percentile", "minmax"]
    register: bool
    orientation: str | None

    def check(self, view: str) -> None:
        """Refuse settings that the chosen view or slicer would have to ignore."""
        by_array_axis = self.slicer == "med2image"
        placed = bool(self.position or self.field_of_view)
        axes = sorted("RLAPSI".find(letter) // 2 for letter in self.orientation or "RAS")
        conflicts = {
            "preprocess.orientation needs one letter each of L/R, A/P and S/I, such as LAS": (
                axes != [0, 1, 2]
            ),
            "view=volume keeps the whole scan: preprocess.slices, preprocess.position, "
            "preprocess.field_of_view and preprocess.slicer apply to slices only": (
                view == "volume" and (self.slices > 1 or placed or by_array_axis)
            ),
            "preprocess.slicer=med2image cuts the stored array around its middle: it cannot be "
            "combined with preprocess.register, preprocess.position or preprocess.field_of_view": (
                by_array_axis and (self.register or placed)
            ),
        }
        for message, found in conflicts.items():
            if found:
                raise ConfigError(message)
