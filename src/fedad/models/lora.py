"""Low-rank adapters (Hu et al. 2022), added to a network by peft."""

import re
from collections.abc import Iterable

import torch
from torch import nn

from fedad.errors import ConfigError
from fedad.models.tensors import Tensors

_SCALE = 2  # alpha / rank
_ATTENTION = re.compile(r"attn|attention")
_DOWN, _UP = ".lora_A.default.weight", ".lora_B.default.weight"


def add_adapters(network: nn.Module, paths: Iterable[str], rank: int) -> None:
    """Adapt some of the modules at `paths`, in place, and freeze every other parameter.

    These are the attention projections if there are any, and else all linear layers and all
    ordinary convolutions.
    """
    from peft import LoraConfig, inject_adapter_in_model

    layers = [path for path in paths if _is_adaptable(network.get_submodule(path))]
    targets = [path for path in layers if _ATTENTION.search(path.lower())] or layers
    if not targets:
        raise ConfigError("backbone.lora: no unfrozen stage has a linear layer or a convolution")
    pattern = "|".join(map(re.escape, targets))
    config = LoraConfig(r=rank, lora_alpha=_SCALE * rank, target_modules=pattern)
    inject_adapter_in_model(config, network)
    if any(isinstance(module, nn.TransformerEncoderLayer) for module in network.modules()):
        # In evaluation its fused kernel would read the weights past their adapters.
        torch.backends.mha.set_fastpath_enabled(False)


def separate(tensors: Tensors) -> tuple[Tensors, Tensors]:
    """An adapted network's tensors under the plain network's names, and each weight's update."""
    updates = {}
    for name, down in tensors.items():
        if name.endswith(_DOWN):
            layer = name.removesuffix(_DOWN)
            update = _SCALE * tensors[layer + _UP].flatten(1) @ down.flatten(1)
            updates[f"{layer}.weight"] = update.unflatten(1, down.shape[1:])
    plain = {
        name.replace(".base_layer.weight", ".weight").replace(".base_layer.bias", ".bias"): tensor
        for name, tensor in tensors.items()
        if not name.endswith((_DOWN, _UP))
    }
    return plain, updates


def _is_adaptable(module: nn.Module) -> bool:
    return type(module) is nn.Linear or (
        type(module) in (nn.Conv2d, nn.Conv3d) and bool(module.groups == 1)
    )
