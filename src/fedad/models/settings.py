"""The settings that decide what a network is."""

from typing import Any, Self

from msgspec import Struct, structs

from fedad.config.schema import Backbone


class ModelSettings(Struct, frozen=True):
    backbone: Backbone
    view: str = "axial"
    image_size: int = 224
    colour: bool = False
    seed: int = 0

    @classmethod
    def of(cls, config: Any) -> Self:
        """The model's part of a run's `Config`."""
        colour = getattr(config.preprocess, "colour", False)
        return cls(config.backbone, config.view, config.image_size, colour, config.seed)


def without_weights(backbone: Backbone) -> Backbone:
    """The same network and frozen stages for a site, which must not learn the server's paths."""
    frozen = backbone.frozen[-1] if backbone.frozen else "none"
    return structs.replace(backbone, weights="none", freeze=frozen)
