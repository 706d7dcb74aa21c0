"""Turning a 2D network into its 3D counterpart."""

from typing import Any

from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn import functional

from fedad.errors import ConfigError


def inflate(network: nn.Module, name: str) -> None:
    """Swap each layer for a 3D one in place.

    A filter is repeated along the new axis and divided by its depth, so that it answers a volume
    of equal slices as it answered one slice (Carreira and Zisserman 2017).
    """
    for path, layer in list(network.named_modules()):
        inflated = _inflated(layer)
        if inflated is not None:
            network.set_submodule(path, inflated)
        elif not _works_in_3d(layer):
            raise ConfigError(f"view=volume: {name}'s {type(layer).__name__} has no 3D form")


def _inflated(layer: Any) -> nn.Module | None:
    if type(layer) is nn.Conv2d:
        depth = layer.kernel_size[0]
        geometry = (depth, layer.stride[0], layer.padding[0], layer.dilation[0], layer.groups)
        conv = nn.Conv3d(layer.in_channels, layer.out_channels, *geometry, layer.bias is not None)
        stacked = layer.weight.unsqueeze(-1).expand_as(conv.weight) / depth
        conv.load_state_dict({**layer.state_dict(), "weight": stacked})
        return conv
    if isinstance(layer, nn.BatchNorm2d):
        kind = _BatchNormRelu3d if isinstance(layer, BatchNormAct2d) else nn.BatchNorm3d
        norm = kind(layer.num_features)
        norm.load_state_dict(layer.state_dict())
        return norm
    if type(layer) is nn.MaxPool2d:
        return _MaxPool3d(layer.kernel_size, layer.stride, layer.padding)
    if type(layer) is nn.AvgPool2d:
        return _AvgPool3d(layer.kernel_size, layer.stride, ceil_mode=layer.ceil_mode)  # type: ignore[arg-type]
    return None


def _works_in_3d(layer: nn.Module) -> bool:
    kind = type(layer)
    return (
        kind in (nn.Sequential, nn.Identity, nn.ReLU, nn.Dropout)
        or kind.__module__.startswith("timm.models")
        or kind.__name__ == "SelectAdaptivePool2d"  # switched off: the network pools by itself
    )


class _BatchNormRelu3d(nn.BatchNorm3d):
    def forward(self, maps: Tensor) -> Tensor:
        return super().forward(maps).relu_()


class _AvgPool3d(nn.AvgPool3d):
    """Pools in fp32, since the CPU has no 16-bit kernel for it."""

    def forward(self, maps: Tensor) -> Tensor:
        return super().forward(maps.float()).to(maps.dtype)


class _MaxPool3d(nn.Module):
    """Two 2D poolings, because the backward pass of CUDA's 3D pooling is not repeatable."""

    def __init__(self, *window: Any) -> None:
        super().__init__()
        self.size, self.stride, self.padding = window

    def forward(self, maps: Tensor) -> Tensor:
        planes = maps.transpose(1, 2).flatten(0, 1)
        planes = functional.max_pool2d(planes, self.size, self.stride, self.padding)
        columns = planes.unflatten(0, (len(maps), -1)).transpose(1, 2).flatten(3)
        columns = functional.max_pool2d(
            columns, (self.size, 1), (self.stride, 1), (self.padding, 0)
        )
        return columns.unflatten(3, planes.shape[2:])
