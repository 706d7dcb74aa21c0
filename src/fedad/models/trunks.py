"""ResNets and DenseNets from timm, seen as the same five stages."""

import difflib

import timm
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
        self.stages = _group(self.network)

    def forward(self, maps: Tensor, stage: str) -> Tensor:
        return self.stages[stage](maps)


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
