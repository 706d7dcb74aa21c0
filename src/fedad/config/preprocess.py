"""How a scan becomes an array."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from fedad.config.section import Section
from fedad.errors import ConfigError

Plane = Literal["axial", "coronal", "sagittal"]
View = Literal[Plane, "volume"]
GRID = (91, 109, 91)  # of a volume: 2 mm voxels, running to the right, the front and the top
# Level and width in Hounsfield units
_WINDOWS = {"brain": (40, 80), "soft_tissue": (40, 400), "lung": (-600, 1500), "bone": (400, 1800)}
_Level = Annotated[float, Meta(ge=-1e9, le=1e9)]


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
    colour: bool = False
    window: Literal["brain", "soft_tissue", "lung", "bone"] | tuple[_Level, _Level] | None = None
    raw: bool = True
    invert_negatives: bool = False

    @property
    def level_and_width(self) -> tuple[float, float] | None:
        return _WINDOWS[self.window] if isinstance(self.window, str) else self.window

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
            "preprocess.colour=true cannot be combined with preprocess.register or "
            "preprocess.slicer=med2image, which work on grey scans": (
                self.colour and (self.register or by_array_axis)
            ),
            "preprocess.window is [level,width], with a width above 0": (
                isinstance(self.window, tuple) and self.window[1] <= 0
            ),
            "preprocess.window cannot be combined with preprocess.register or "
            "preprocess.slicer=med2image, which scale the values themselves": (
                self.window is not None and (self.register or by_array_axis)
            ),
            "preprocess.invert_negatives is for chest radiographs, and preprocess.window for CT": (
                self.invert_negatives and self.window is not None
            ),
        }
        for message, found in conflicts.items():
            if found:
                raise ConfigError(message)


class ImageSettings(Struct, frozen=True):
    """All that decoding needs. `Config.views` has one for each view."""

    preprocess: Preprocess
    view: View
    image_size: int
    cache_dir: str | None = None
