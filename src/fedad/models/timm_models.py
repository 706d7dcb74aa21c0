"""What timm says about a model, and building it from that. timm is slow to import."""

import difflib
import re
from typing import Any

import timm
import torch
from timm.models.densenet import DenseBlock
from torch import Tensor, nn

from fedad.errors import ConfigError
from fedad.models.tensors import Tensors

_MOST_PARAMETERS = 2 * 10**9


def describe(name: str) -> Any:
    """timm's `PretrainedCfg` for a name with or without a weights tag.

    Without a tag, a ResNet or DenseNet has torchvision's weights, which the papers use, or else
    its first ImageNet-1k weights. Any other model has timm's default.
    """
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        close = ", ".join(difflib.get_close_matches(architecture, timm.list_models())) or "resnet50"
        raise ConfigError(f"backbone: {architecture} is no timm model. Did you mean {close}?")
    if not tag and is_sequential(name):
        usual = timm.list_pretrained(f"{name}.tv_in1k") or timm.list_pretrained(f"{name}.*_in1k")
        name = next(iter(usual), name)
    try:
        described = timm.get_pretrained_cfg(name)
    except RuntimeError:
        raise ConfigError(f"backbone: timm has no weights {name}. {other_tags(name)}") from None
    return described or timm.models.PretrainedCfg(architecture=architecture)


def other_tags(name: str) -> str:
    tagged = timm.list_pretrained(name.partition(".")[0] + ".*")
    return f"timm lists {', '.join(tagged) or 'none for this model'}."


def is_sequential(name: str) -> bool:
    """Whether it is of timm's ResNet or DenseNet class, which also run in grey and in 3D."""
    return timm.models.is_model_in_modules(name.partition(".")[0], ["resnet", "densenet"])


def sizes(name: str, wanted: int) -> list[int]:
    """Sides to try in turn: the wanted one in whole patches, and the model's own."""
    found = re.search(r"patch(\d+)", name)
    patch = int(found[1]) if found else 1
    rounded = max(1, round(wanted / patch)) * patch
    return list(dict.fromkeys([rounded, describe(name).input_size[-1]]))


def create(name: str, channels: int, side: int, checkpoint: Tensors | None = None) -> nn.Module:
    """The model without its classifier. timm adapts `checkpoint` to the channels and the size."""
    described = describe(name)
    options: dict[str, Any] = {"in_chans": channels, "num_classes": 0}
    if is_sequential(name):
        options["global_pool"] = ""
    elif described.fixed_input_size:
        options["img_size"] = side
    if checkpoint is not None:
        classifier = described.classifier or ()
        heads = [classifier] if isinstance(classifier, str) else classifier
        prefixes = tuple(f"{head}." for head in heads)
        kept = {
            key: tensor
            for key, tensor in checkpoint.items()
            if not key.startswith(prefixes) and not key.endswith("num_batches_tracked")
        }
        options |= {"pretrained": True, "pretrained_cfg_overlay": {"state_dict": kept}}
    return timm.create_model(name, **options)


def check_size(name: str) -> None:
    with torch.device("meta"):
        size = sum(p.numel() for p in timm.create_model(name, num_classes=0).parameters())
    if size > _MOST_PARAMETERS:
        raise ConfigError(
            f"backbone: {name} has {size:,} parameters, and the limit is {_MOST_PARAMETERS:,}"
        )


def speed_up_dense_blocks(network: nn.Module) -> None:
    for path, block in list(network.named_modules()):
        if isinstance(block, DenseBlock):
            network.set_submodule(path, _GrowingBlock(dict(block.items())))


class _GrowingBlock(nn.ModuleDict):
    """A dense block that appends to one tensor.

    timm joins all earlier maps anew for each layer, so its backward pass adds a gradient per
    pair of layers. This computes the same with one addition per layer.
    """

    def forward(self, maps: Tensor) -> Tensor:
        layer: Any
        for layer in self.values():
            grown = layer.conv2(layer.norm2(layer.conv1(layer.norm1(maps))))
            maps = torch.cat([maps, grown], dim=1)
        return maps
