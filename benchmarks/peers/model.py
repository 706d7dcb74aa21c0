"""A timm network with a frozen stem or LoRA, a small network for a table, or the two joined."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

CLASSES = 2


class Model(nn.Module):
    def __init__(self, settings: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
        super().__init__()
        backbone = settings["backbone"]
        width = backbone["embedding"] if "table" in arrays else CLASSES
        self.stem: list[nn.Module] = []
        if "images" in arrays and backbone["lora"]:
            vit = _adapted_vit(backbone["networks"][0], settings["image_size"], backbone["lora"])
            head = nn.Dropout(backbone["dropout"]), nn.Linear(vit.num_features, width)
            self.image = nn.Sequential(vit, *head)
        elif "images" in arrays:
            import timm  # its memory must not count against a model without images

            (name,) = backbone["networks"]
            trunk: Any = timm.create_model(name, in_chans=1, num_classes=0, global_pool="")
            if settings["view"] == "volume":
                _make_3d(trunk)
            dense = name.startswith("densenet")
            self.stem = (
                [trunk.features.conv0, trunk.features.norm0] if dense else [trunk.conv1, trunk.bn1]
            )
            for layer in self.stem:
                layer.requires_grad_(False)
            pool = nn.AdaptiveAvgPool3d if settings["view"] == "volume" else nn.AdaptiveAvgPool2d
            head = nn.Dropout(backbone["dropout"]), nn.Linear(trunk.num_features, width)
            self.image = nn.Sequential(trunk, pool(1), nn.Flatten(), *head)
        if "table" in arrays:
            widths = (arrays["table"].shape[1], *backbone["table"]["hidden"])
            self.table = nn.Sequential()
            for before, after in pairwise(widths):
                dropout = nn.Dropout(backbone["table"]["dropout"])
                self.table.extend([nn.Linear(before, after), nn.ReLU(), dropout])
            self.table.append(nn.Linear(widths[-1], width))
            self.join = nn.Linear(width * (2 if "images" in arrays else 1), CLASSES)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self.stem:
            layer.eval()
        return self

    def forward(self, image: Tensor | None = None, table: Tensor | None = None) -> Tensor:
        if table is None:
            return self.image(image)
        branches = [self.table(table)] if image is None else [self.image(image), self.table(table)]
        return self.join(torch.cat(branches, dim=1).relu())


def _adapted_vit(name: str, side: int, rank: int) -> Any:
    import timm
    from peft import LoraConfig, inject_adapter_in_model

    vit = timm.create_model(name, in_chans=1, num_classes=0, img_size=side)
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=r".*attn\.(qkv|proj)")
    return inject_adapter_in_model(config, vit)


def _make_3d(resnet: nn.Module) -> None:
    for path, layer in list(resnet.named_modules()):
        if isinstance(layer, nn.Conv2d):
            geometry = layer.kernel_size[0], layer.stride[0], int(layer.padding[0])
            conv = nn.Conv3d(layer.in_channels, layer.out_channels, *geometry, bias=False)
            resnet.set_submodule(path, conv)
        elif isinstance(layer, nn.BatchNorm2d):
            resnet.set_submodule(path, nn.BatchNorm3d(layer.num_features))
        elif isinstance(layer, nn.MaxPool2d):
            resnet.set_submodule(path, nn.MaxPool3d(3, stride=2, padding=1))
