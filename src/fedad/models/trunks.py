"""ResNets and DenseNets from timm, seen as the same five stages."""

import difflib
from typing import Any

import timm
import torch
from timm.models.densenet import DenseBlock
from torch import Tensor, nn

from fedad.config import STAGES
from fedad.errors import ConfigError
from fedad.models import weights as starting_weights
from fedad.models.volumetric import inflate


class Trunk(nn.Module):
    """A grey-image network without its classifier.

    Tensors keep timm's names. `stages` only groups the layers, so no name depends on a cut.
    """

    def __init__(self, name: str, weights: str, volumetric: bool) -> None:
        super().__init__()
        check_name(name)
        self.network = timm.create_model(name, in_chans=1, num_classes=0, global_pool="")
        self.widths: dict[str, int] = {
            stage: info["num_chs"]
            for stage, info in zip(STAGES, self.network.feature_info, strict=True)  # type: ignore[arg-type]
        }
        starting_weights.load(self.network, name, weights)
        if volumetric:
            inflate(self.network, name)
        for path, block in list(self.network.named_modules()):
            if isinstance(block, DenseBlock):
                self.network.set_submodule(path, _GrowingBlock(dict(block.items())))
        self.stages = _group(self.network)

    def forward(self, maps: Tensor, stage: str) -> Tensor:
        return self.stages[stage](maps)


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


def check_name(name: str) -> None:
    known = timm.list_models(module="resnet") + timm.list_models(module="densenet")
    if name not in known:
        close = ", ".join(difflib.get_close_matches(name, known)) or "resnet50"
        raise ConfigError(f"backbone: {name} is no timm ResNet or DenseNet. Did you mean {close}?")


def _group(network: nn.Module) -> dict[str, nn.Sequential]:
    """A DenseNet's transition opens the next stage, so stage2 ends with denseblock2."""
    openers = ("layer", "denseblock1", "transition")
    groups: list[list[nn.Module]] = [[]]
    for name, layer in getattr(network, "features", network).named_children():
        if name.startswith(openers):
            groups.append([])
        groups[-1].append(layer)
    return {stage: nn.Sequential(*group) for stage, group in zip(STAGES, groups, strict=True)}
