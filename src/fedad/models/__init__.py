"""Networks as named stages, the table branch, their fusion, the cut, and stored models."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedad.models.settings import ModelSettings

_sound: set[str] = set()  # a sweep builds each of its networks once


def check(settings: "ModelSettings", split: str = "none") -> None:
    """Refuse a network that cannot be built, cut at `split` or given its starting weights."""
    import msgspec

    from fedad import plugins
    from fedad.console import say
    from fedad.models import weights
    from fedad.models.network import Network
    from fedad.seeds import digest

    if not settings.backbone.networks:
        return
    backbone = msgspec.to_builtins(settings.backbone)
    start, code = weights.identify(settings.backbone), plugins.code_digest(backbone)
    if _is_standard(settings):
        return
    key = digest(backbone, settings.image_shape, split, start, code)
    if key not in _sound:
        network = Network(settings, outputs=1, table_width=1)
        network.require_cut(split)
        for name, trunk in network.trunks.items():
            if trunk.side not in (None, settings.image_size):
                say(f"{name} gets the images resized to {trunk.side} pixels a side.")
        _sound.add(key)


def _is_standard(settings: "ModelSettings") -> bool:
    """A 2D ResNet or DenseNet with its own weights or none always builds, and has every stage."""
    from fedad.models import timm_models

    backbone = settings.backbone
    usual = settings.view != "volume" and backbone.weights in ("imagenet", "none")
    return usual and all(
        timm_models.is_sequential(name) and timm_models.describe(name) for name in backbone.networks
    )
