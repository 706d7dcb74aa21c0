"""Image networks of three kinds, behind one interface of named stages."""

import copy
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedad import plugins
from fedad.errors import ConfigError
from fedad.models import lora, staging, tensors, timm_models, weights
from fedad.models.settings import ModelSettings
from fedad.models.stages import POOL, LayerStages, Stages
from fedad.models.tracing import Trace
from fedad.models.volumetric import inflate
from fedad.models.weights import Start

# ImageNet's statistics, averaged over its three colours.
_GREY_MEAN, _GREY_DEVIATION = 0.449, 0.226
_PLAIN_ATTENTION_SIDE = 336  # above it, the attention matrices take gigabytes


class Trunk(nn.Module):
    """A network from images to features. Its tensors keep their own names, whatever the cut."""

    network: nn.Module
    stages: Stages
    callable_layers: Iterable[str]  # the modules that run through their own `forward`
    side: int | None = None  # what images are resized to, if it cannot take any size
    channels_last = True  # whether it may use that memory layout, which is faster

    def prepare(self, images: Tensor) -> Tensor:
        """From (batch, channels, *sides) between 0 and 1 to the network's input."""
        raise NotImplementedError

    def forward(self, signal: Tensor, parts: Sequence[str]) -> Tensor:
        """Take the output of the stage before `parts` through these consecutive parts."""
        return self.stages.run(self.network, signal, parts)

    def grid(self, signal: Tensor) -> Tensor | None:
        """A stage's output as (batch, channels, *sides); None if it has no positions."""
        if signal.ndim != 3:
            return signal if signal.ndim > 3 else None
        # Tokens. Class and register tokens come first, and have no position.
        extra = getattr(self.network, "num_prefix_tokens", 0)
        side = math.isqrt(max(signal.shape[1] - extra, 1))
        patches = signal[:, -side * side :]
        square = signal.shape[1] - side * side <= max(extra, 2)
        return patches.transpose(1, 2).unflatten(2, (side, side)) if square else None

    def average(self, signal: Tensor, cells: int = 1) -> Tensor:
        """A stage's output as a float32 vector per image: its means over `cells` cells a side."""
        maps = self.grid(signal)
        if cells > 1:
            if maps is None:
                raise ConfigError("backbone.grid needs stages with positions: set backbone.grid=1")
            pool = (
                functional.adaptive_avg_pool2d if maps.ndim == 4 else functional.adaptive_avg_pool3d
            )
            return pool(maps.float(), cells).flatten(1)
        if maps is None:
            return signal.mean(dim=1, dtype=torch.float32) if signal.ndim == 3 else signal.float()
        # Channels go last first, so that the gradient comes back in the layout of `maps`.
        return maps.movedim(1, -1).flatten(1, -2).mean(dim=1, dtype=torch.float32)

    def part_of(self, name: str) -> str:
        """The stage, or `POOL`, of a module or a tensor of `network`."""
        while name and name not in self.stages.part_of:
            name = name.rpartition(".")[0]
        return self.stages.part_of.get(name, POOL)

    def _start_from(self, start: Start, name: str) -> None:
        """Lay a fedad model's tensors over the network."""
        if start.trained:
            trained = tensors.under("network.", start.trained)
            if start.checkpoint is None:
                weights.require_whole(self.network, lora.separate(trained)[0], start, name)
            weights.overlay(self, start.trained, start, name)


def build(name: str, settings: ModelSettings, start: Start) -> Trunk:
    if name == "custom":
        return CustomTrunk(settings, start)
    timm_models.describe(name)  # refuses an unknown name
    kind = SequentialTrunk if timm_models.is_sequential(name) else TimmTrunk
    return kind(name, settings, start)


class SequentialTrunk(Trunk):
    """A ResNet or DenseNet. For grey images its first filters are summed over the colours."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, name: str, settings: ModelSettings, start: Start) -> None:
        super().__init__()
        self.network = _create(name, settings.image_shape[0], settings.image_size, start)
        described = timm_models.describe(name)
        colours = (described.mean, described.std)
        statistics = colours if settings.colour else ([_GREY_MEAN], [_GREY_DEVIATION])
        axes = [1] * (len(settings.image_shape) - 1)
        for key, values in zip(("mean", "deviation"), statistics, strict=True):
            self.register_buffer(key, torch.tensor(values).view(-1, *axes), persistent=False)
        from_volumes = any(tensor.ndim == 5 for tensor in start.trained.values())
        if not from_volumes:
            self._start_from(start, name)
        if settings.view == "volume":
            inflate(self.network, name)
        if from_volumes:
            self._start_from(start, name)
        timm_models.speed_up_dense_blocks(self.network)
        self.stages = LayerStages(self.network)
        self.callable_layers = [path for path, _ in self.network.named_modules()]

    def prepare(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.deviation


class _Findings(NamedTuple):
    side: int
    stages: Stages
    called_modules: tuple[str, ...]
    used_parameters: frozenset[str]


_examined: dict[tuple[str, int], _Findings] = {}  # by model and image size, for a whole sweep


class TimmTrunk(Trunk):
    """Any other timm model, with its own normalisation and pooling. Grey fills all colours."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, name: str, settings: ModelSettings, start: Start) -> None:
        super().__init__()
        if settings.view == "volume":
            raise ConfigError(
                f"view=volume: {name} has no 3D form. Use a ResNet or a DenseNet, or a 3D network "
                "of your own with backbone=custom."
            )
        described = timm_models.describe(name)
        # Persistent, since they belong to the weights and a warm start may name no tag.
        self.register_buffer("mean", torch.tensor(described.mean).view(-1, 1, 1))
        self.register_buffer("deviation", torch.tensor(described.std).view(-1, 1, 1))
        key = name, settings.image_size
        if key not in _examined:
            with torch.random.fork_rng(devices=[]):
                _examined[key] = self._examine(*key)
        self.side, self.stages, self.callable_layers, used = _examined[key]
        self.network = _create(name, len(self.mean), self.side, start)
        self._start_from(start, name)
        for path, parameter in self.network.named_parameters():
            parameter.requires_grad_(parameter.requires_grad and path in used)
        fused = [m for m in self.network.modules() if getattr(m, "fused_attn", False)]
        self.attention: list[Any] = fused if self.side <= _PLAIN_ATTENTION_SIDE else []

    def _examine(self, name: str, image_size: int) -> _Findings:
        timm_models.check_size(name)
        for side in timm_models.sizes(name, image_size):
            shape = (len(self.mean), side, side)
            try:
                self.network = timm_models.create(name, shape[0], side)
                trace = Trace(self.network, shape)
                break
            except Exception as error:  # models reject a size by assertion, or deep in a layer
                failure = error
        else:
            raise ConfigError(f"backbone: {name} cannot run on images: {_summary(failure)}")
        _require_tensor(trace, name)
        stages = staging.divide(self.network, trace, shape, self.average)
        return _Findings(side, stages, tuple(trace.calls), frozenset(trace.uses))

    def prepare(self, images: Tensor) -> Tensor:
        if images.shape[-1] != self.side:
            images = functional.interpolate(images, self.side, mode="bilinear", antialias=True)
        return (images - self.mean) / self.deviation

    def forward(self, signal: Tensor, parts: Sequence[str]) -> Tensor:
        # In 16 bits, the CPU's fused attention trains 2.5 times slower than plain matrix products.
        plain = torch.is_grad_enabled() and torch.is_autocast_enabled("cpu")
        for module in self.attention:
            module.fused_attn = not plain
        # A network link may have changed the memory layout, which `view` relies on.
        return super().forward(signal.contiguous() if self._is_nhwc(signal) else signal, parts)

    def grid(self, signal: Tensor) -> Tensor | None:
        return signal.movedim(-1, 1) if self._is_nhwc(signal) else super().grid(signal)

    def _is_nhwc(self, signal: Tensor) -> bool:
        if signal.ndim != 4:
            return False
        _, first, second, third = signal.shape
        if first == second == third:
            return getattr(self.network, "output_fmt", None) == "NHWC"
        return first == second


class CustomTrunk(Trunk):
    """The user's own module. It gets the images as they are, from 0 to 1."""

    channels_last = False  # `x.view(len(x), -1)` would fail

    def __init__(self, settings: ModelSettings, start: Start) -> None:
        super().__init__()
        target, shape = settings.backbone.target, settings.image_shape
        assert target is not None
        network = plugins.instantiate("backbone", target, settings.backbone.args)
        if not isinstance(network, nn.Module):
            raise ConfigError(
                f"backbone._target_={target} must return a torch.nn.Module, "
                f"not a {type(network).__name__}"
            )
        self.network = copy.deepcopy(network).cpu()  # the factory may hand out one module twice
        try:
            trace = Trace(self.network, shape)
        except Exception as error:  # the user's code
            raise ConfigError(
                f"backbone._target_={target} fails on a batch of shape {(2, *shape)}: "
                f"{_summary(error)}. The shape follows image_size, view and preprocess.colour."
            ) from error
        _require_tensor(trace, target)
        self.stages = staging.divide(self.network, trace, shape, self.average)
        self.callable_layers = list(trace.calls)
        self.rebound_buffers = trace.rebound_buffers
        if start.checkpoint is not None:
            weights.require_whole(self.network, start.checkpoint, start, target)
            own = self.network.state_dict()
            given = {name: t for name, t in start.checkpoint.items() if name in own}
            weights.overlay(self.network, given, start, target)
        self._start_from(start, target)

    def prepare(self, images: Tensor) -> Tensor:
        return images.clone(memory_format=torch.contiguous_format)

    def forward(self, signal: Tensor, parts: Sequence[str]) -> Tensor:
        """A buffer that the network assigns anew is copied back, since training holds the old."""
        held = {name: self.network.get_buffer(name) for name in self.rebound_buffers}
        for name, buffer in held.items():
            self._set_buffer(name, buffer.clone())
        try:
            return super().forward(signal.contiguous(), parts)
        finally:
            for name, buffer in held.items():
                self._set_buffer(name, buffer.copy_(self.network.get_buffer(name).detach()))

    def _set_buffer(self, name: str, buffer: Tensor) -> None:
        path, _, attribute = name.rpartition(".")
        setattr(self.network.get_submodule(path), attribute, buffer)


def _create(name: str, channels: int, side: int, start: Start) -> nn.Module:
    try:
        network = timm_models.create(name, channels, side, start.checkpoint)
    except (RuntimeError, KeyError, ValueError, AssertionError) as error:
        own = timm_models.describe(name).input_size[-1]
        size = f" at {side} pixels (its own image_size is {own})" if side != own else ""
        raise start.unfit(name + size, _summary(error)) from None
    if start.checkpoint is not None and start.hub is None:
        weights.require_whole(network, start.checkpoint, start, name)
    return network


def _require_tensor(trace: Trace, name: str) -> None:
    output = trace.output
    if not isinstance(output, Tensor) or output.ndim < 2 or len(output) != 2:
        found = tuple(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise ConfigError(
            f"backbone: {name} returns {found} for 2 images. It must return one tensor: maps "
            "(batch, channels, *sides), tokens (batch, tokens, channels) or vectors (batch, width)."
        )


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300].rstrip('.')}"
