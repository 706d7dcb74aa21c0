"""The settings that decide what a network is."""

from typing import Any, Self

from msgspec import Struct, structs

from fedad.config.backbone import Backbone
from fedad.config.preprocess import GRID


class ModelSettings(Struct, frozen=True):
    backbone: Backbone
    view: str = "axial"
    image_size: int = 224
    colour: bool = False
    seed: int = 0

    @classmethod
    def of(cls, config: Any) -> Self:
        """The model's part of a run's `Config`."""
        colour = config.preprocess.colour
        return cls(config.backbone, config.view, config.image_size, colour, config.seed)

    @property
    def image_shape(self) -> tuple[int, ...]:
        """(channels, *sides) of one image."""
        sides = GRID if self.view == "volume" else (self.image_size, self.image_size)
        return (3 if self.colour else 1, *sides)


def without_weights(backbone: Backbone) -> Backbone:
    """The same network and frozen stages for a site, which must not learn the server's paths."""
    return backbone if backbone.weights == "none" else structs.replace(backbone, weights="imagenet")
