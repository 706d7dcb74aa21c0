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
    images: int = 1  # of each row

    @classmethod
    def of(cls, config: Any) -> Self:
        """The model's part of a run's `Config`."""
        view, colour, images = config.views[0].view, config.preprocess.colour, config.image_names
        return cls(config.backbone, view, config.image_size, colour, config.seed, len(images))

    @property
    def image_shape(self) -> tuple[int, ...]:
        """(channels, *sides) of one image."""
        sides = GRID if self.view == "volume" else (self.image_size, self.image_size)
        return (3 if self.colour else 1, *sides)

    @property
    def sample_shape(self) -> tuple[int, ...]:
        """(images * channels, *sides) of one sample in a batch."""
        channels, *sides = self.image_shape
        return (self.images * channels, *sides)


def without_weights(backbone: Backbone) -> Backbone:
    """The same network and frozen stages for a site, which must not learn the server's paths."""
    return backbone if backbone.weights == "none" else structs.replace(backbone, weights="imagenet")
