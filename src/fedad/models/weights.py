"""Finding and loading a network's starting weights.

timm is imported where it is used, so that a model without images starts a second sooner.
"""

import hashlib
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from torch import nn

from fedad.config.backbone import Backbone
from fedad.errors import ConfigError
from fedad.models import tensors

_HUB_FILE = "model.safetensors"
_ALTERNATIVES = (
    "Use backbone.weights=FILE for a .safetensors file with timm's or torchvision's names, "
    "or backbone.weights=none to start from random weights."
)


def locate(backbone: Backbone) -> list[Path | None]:
    """Each network's file, or None for a random start. Weights that cannot be had are refused."""
    return [_locate(name, backbone.weights) for name in backbone.networks]


def identify(backbone: Backbone) -> str | None:
    """Name the weights wherever they lie, once it is certain that they can be had."""
    if not backbone.networks:
        return None
    files = locate(backbone)
    if backbone.weights == "imagenet":
        return " + ".join(_hub_name(name) for name in backbone.networks)
    if files[0] is None:
        return "none"
    with files[0].open("rb") as file:
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"


def load(network: nn.Module, name: str, weights: str) -> None:
    """Fill the one-channel, headless `network` completely, or refuse."""
    from timm.models import adapt_input_conv

    path = _locate(name, weights)
    if path is None:
        return
    stored, _ = tensors.read(path)
    stored = tensors.under(f"images.{name}.network.", stored) or stored  # a fedad model
    state = network.state_dict()
    first = next(iter(state))
    if first in stored and stored[first].ndim == 4:
        stored[first] = adapt_input_conv(1, stored[first])
    wanted = {key: value for key, value in state.items() if value.is_floating_point()}
    unfit = [k for k, v in wanted.items() if k not in stored or stored[k].shape != v.shape]
    # A deeper network of the same family holds every name of a shallower one.
    unfit += [k for k in stored if k not in state and not k.startswith(("fc.", "classifier."))]
    if unfit:
        raise ConfigError(
            f"backbone.weights: {path} does not fit {name}: {len(unfit)} tensors are missing, "
            f"extra or of another shape, first of all {unfit[0]}. {_ALTERNATIVES}"
        )
    network.load_state_dict({key: stored[key] for key in wanted}, strict=False)


def _locate(name: str, weights: str) -> Path | None:
    if weights == "none":
        return None
    if weights != "imagenet":
        path = Path(weights)
        if not path.is_file():
            raise ConfigError(f"backbone.weights is imagenet, none or a file: {path} is no file")
        return path
    repository = _hub_name(name)
    cached = try_to_load_from_cache(repository, _HUB_FILE)
    try:
        return Path(cached if isinstance(cached, str) else hf_hub_download(repository, _HUB_FILE))
    except Exception as error:  # the hub passes on its HTTP library's errors, which share no base
        raise ConfigError(
            f"backbone.weights=imagenet: {repository} could not be downloaded from huggingface.co "
            f"({type(error).__name__}). {_ALTERNATIVES}"
        ) from None


def _hub_name(name: str) -> str:
    """Torchvision's weights, which the papers use; else timm's first ImageNet-1k weights."""
    import timm

    tagged = timm.list_pretrained(f"{name}.tv_in1k") or timm.list_pretrained(f"{name}.*_in1k")
    if not tagged:
        raise ConfigError(f"backbone.weights=imagenet: timm has none for {name}. {_ALTERNATIVES}")
    return f"timm/{tagged[0]}"
