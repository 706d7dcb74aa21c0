"""The whole model: image trunks, a table branch and a head, any stretch of which can run alone."""

from collections.abc import Iterator, Sequence
from typing import Self, cast

import torch
from torch import Tensor, nn

from fedad.config import STAGES
from fedad.models.heads import Head, table_branch
from fedad.models.settings import ModelSettings
from fedad.models.tensors import Tensors, place
from fedad.seeds import derive_seed

# ImageNet's statistics, averaged over its three colours.
_GREY_MEAN, _GREY_DEVIATION = 0.449, 0.226
_STAGE_BEFORE: dict[str, str] = dict(zip(STAGES[1:], STAGES, strict=False))


class Network(nn.Module):
    """Classifies a batch with some of these entries, all float32:

    `image`      (batch, 1, *sides), from 0 to 1
    `features`   in place of `image`: its pooled features, computed beforehand
    `table`      encoded table values
    `has_image`  0 where `image` only fills a gap

    The stages run in `dtype`. The small layers always run in float32.
    """

    def __init__(
        self, settings: ModelSettings, outputs: int, table_width: int = 0, pretrained: bool = True
    ) -> None:
        super().__init__()
        self.settings, self.outputs, self.table_width = settings, outputs, table_width
        self.backbone = backbone = settings.backbone
        self.dtype = torch.float32
        if backbone.networks:  # a model without images need not wait for timm
            from fedad.models.trunks import Trunk
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(settings.seed, "weights"))
            self.trunks = {
                name: Trunk(
                    name, backbone.weights if pretrained else "none", settings.view == "volume"
                )
                for name in backbone.networks
            }
            self.images = nn.ModuleDict(self.trunks)
            width = sum(t.widths[stage] for t in self.trunks.values() for stage in backbone.pool)
            self.head = Head(backbone, width * (2 if backbone.both_polarities else 1), outputs)
            self.table = (
                table_branch(backbone.table, table_width, self.head.branch_width)
                if backbone.reads_table
                else None
            )
        for layer in self.layers(backbone.frozen):
            layer.requires_grad_(False)
        self.train()

    def run_on(self, device: torch.device, dtype: torch.dtype) -> Self:
        self.dtype = dtype
        return cast(Self, self._apply(lambda tensor: place(tensor, device)))

    def layers(self, stages: Sequence[str]) -> Iterator[nn.Module]:
        for trunk in self.trunks.values():
            for stage in stages:
                yield from trunk.stages[stage]

    def train(self, mode: bool = True) -> Self:
        """A frozen stage also keeps its BatchNorm statistics."""
        super().train(mode)
        for layer in self.layers(self.backbone.frozen):
            layer.eval()
        return self

    def forward(self, batch: Tensors) -> Tensor:
        return self.head(self.image_signals(batch) | self.table_signals(batch))

    def image_signals(self, batch: Tensors) -> Tensors:
        if "features" in batch:
            return {"features": batch["features"]}
        return self.pool(self.advance(self.enter(batch), STAGES))

    def table_signals(self, batch: Tensors) -> Tensors:
        """What the head needs besides the image. No raw table value is among it."""
        signals = {"has_image": batch["has_image"]} if "has_image" in batch else {}
        if self.table is not None:
            signals["embedding"] = self.table(batch["table"])
        return signals

    def enter(self, batch: Tensors) -> Tensors:
        """The input of each trunk, by the trunk's name."""
        if "image" not in batch:
            return {}
        image = batch["image"]
        if self.backbone.both_polarities:
            image = torch.cat([image, 1 - image])
        return dict.fromkeys(self.trunks, (image - _GREY_MEAN) / _GREY_DEVIATION)

    def advance(self, signals: Tensors, stages: Sequence[str]) -> Tensors:
        """Take each trunk's maps through consecutive `stages`, keeping the means to be pooled."""
        signals = dict(signals)
        for name in self.trunks:
            for stage in stages if name in signals else ():
                maps = signals[name]
                previous = _STAGE_BEFORE.get(stage)
                if previous in self.backbone.pool:
                    signals[f"{name}.{previous}"] = _spatial_mean(maps)
                reduced = self.dtype != torch.float32
                # CUDA graphs cannot use autocast's cache, and each weight is cast once anyway.
                with torch.autocast(maps.device.type, self.dtype, reduced, cache_enabled=False):
                    signals[name] = self.trunks[name](maps, stage)
        return signals

    def pool(self, signals: Tensors) -> Tensors:
        """Replace what `advance` left after the last stage with one `features` vector per image."""
        signals = dict(signals)
        last = {name: signals.pop(name) for name in self.trunks if name in signals}
        means = [
            _spatial_mean(maps) if stage == "stage4" else signals.pop(f"{name}.{stage}")
            for name, maps in last.items()
            for stage in self.backbone.pool
        ]
        if means:
            features = torch.cat(means, dim=1)
            if self.backbone.both_polarities:
                # Neither the mean nor the distance depends on which of the two was stored.
                given, negative = features.chunk(2)
                features = torch.cat([(given + negative) / 2, (given - negative).abs()], dim=1)
            signals["features"] = features
        return signals


def _spatial_mean(maps: Tensor) -> Tensor:
    # Channels go last first, so that the gradient comes back in the layout of `maps`.
    return maps.movedim(1, -1).flatten(1, -2).mean(dim=1, dtype=torch.float32)
