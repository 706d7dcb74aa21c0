"""The whole model: image trunks, a table branch and a head, any stretch of which can run alone."""

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Self

import msgspec
import torch
from torch import Tensor, nn

from fedad import plugins
from fedad.config import STAGES
from fedad.errors import ConfigError
from fedad.models import lora, tensors, weights
from fedad.models.heads import Head, table_branch
from fedad.models.settings import ModelSettings
from fedad.models.stages import PARTS, POOL
from fedad.models.tensors import Tensors, place
from fedad.models.weights import Start
from fedad.seeds import derive_seed, digest

if TYPE_CHECKING:
    from fedad.models.trunks import Trunk


class Network(nn.Module):
    """Maps a batch to `outputs` raw values per sample. It reads these entries, all float32:

    `image`      (batch, images * channels, *sides), from 0 to 1
    `features`   in place of `image`: its pooled features, computed beforehand
    `STAGE/...`  in place of `image`: its signals after that stage, computed beforehand
    `table`      `table_width` encoded table values
    `has_image`  0 where `image` only fills a gap; (batch, images) if there are several
    `has_table`  0 where `table` only fills a gap, with zeros

    Several images pass through the same trunks, and the head reads their features side by side.

    With `pretrained` false no starting weights are read, for a network that is about to be
    filled. A mapping gives each trunk's start in place of `backbone.weights`.

    The stages run in `dtype`. The small layers always run in float32.
    """

    def __init__(
        self,
        settings: ModelSettings,
        outputs: int,
        table_width: int = 0,
        pretrained: bool | Mapping[str, Start] = True,
    ) -> None:
        super().__init__()
        self.settings, self.outputs, self.table_width = settings, outputs, table_width
        self.backbone = backbone = settings.backbone
        self.dtype = torch.float32
        starts = weights.starts(backbone) if pretrained is True else pretrained or {}
        # The trunks whose frozen layers can be downloaded again as they are.
        self.published = {key: s.hub for key, s in starts.items() if s.hub and not s.trained}
        # A network's own pooling follows stage4, unless a grid takes its place.
        own_pooling = backbone.last_pooled == STAGES[-1] and backbone.grid == 1
        self.used_parts = PARTS if own_pooling else PARTS[: PARTS.index(backbone.last_pooled) + 1]
        trained = () if backbone.frozen == STAGES else self.used_parts[len(backbone.frozen) :]
        self.frozen_parts = tuple(part for part in PARTS if part not in trained)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(settings.seed, "weights"))
            self.trunks = {
                key: self._trunk(name, starts.get(key, Start()))
                for key, name in backbone.trunks.items()
            }
            self.images = nn.ModuleDict(self.trunks)
            self.head = Head(backbone, self._feature_width(), outputs, settings.images)
            self.table = (
                table_branch(backbone.table, table_width, self.head.branch_width)
                if backbone.reads_table
                else None
            )
        self.train()

    def _trunk(self, name: str, start: Start) -> "Trunk":
        from fedad.models import trunks  # a model without images need not wait for timm

        backbone, trunk = self.backbone, trunks.build(name, self.settings, start)
        for stage in backbone.pool:
            _require_stage(trunk, name, "backbone.pool", stage)
        if backbone.freeze in STAGES:
            _require_stage(trunk, name, "backbone.freeze", backbone.freeze)
        if backbone.lora:
            free = [p for p in trunk.callable_layers if trunk.part_of(p) not in self.frozen_parts]
            lora.add_adapters(trunk.network, free, backbone.lora)
        for key, parameter in trunk.network.named_parameters():
            if trunk.part_of(key) in self.frozen_parts:
                parameter.requires_grad_(False)
        return trunk

    @torch.no_grad()
    def _feature_width(self) -> int:
        backbone = self.backbone
        if backbone.grid == 1 or not self.trunks:
            width = sum(t.stages.widths[s] for t in self.trunks.values() for s in backbone.pool)
            return width * self.settings.images * (2 if backbone.both_polarities else 1)
        blank = {"image": torch.zeros(1, *self.settings.sample_shape)}
        return self.eval().image_signals(blank)["features"].shape[1]

    @property
    def cuts(self) -> tuple[str, ...]:
        """The stages after which every trunk can be cut."""
        stages = STAGES if self.backbone.frozen == STAGES else self.used_parts[: len(STAGES)]
        return tuple(s for s in stages if all(s in t.stages.widths for t in self.trunks.values()))

    def require_cut(self, split: str) -> None:
        for name, trunk in self.trunks.items() if split != "none" else ():
            _require_stage(trunk, name, "split", split)

    def signals_key(self, parts: Sequence[str]) -> str:
        """Identifies what the frozen `parts` make of an image, with the weights as they are now."""
        backbone = msgspec.to_builtins(self.backbone)
        settings = ("networks", "args", "pool", "grid", "mirror", "both_polarities")
        state = self.frozen_state([part for part in parts if part in self.used_parts])
        code = plugins.code_digest(backbone)
        return digest([backbone[key] for key in settings], parts, code, tensors.digest(state))

    def part_of(self, name: str) -> str:
        """Where a module or tensor lies: in a stage, `POOL`, "table" or "head"."""
        if not name.startswith("images."):
            return name.partition(".")[0]
        _, key, inner = f"{name}.".split(".", 2)
        if not inner.startswith("network."):
            return STAGES[0]  # the input's normalisation
        return self.trunks[key].part_of(inner.removeprefix("network.").removesuffix("."))

    def branch_of(self, name: str) -> str:
        """The input without which a tensor is not trained: "image", "table", or "" for none.

        The head's weights for one of several images need that one: "image0", "image1" and so on.
        """
        if name.startswith("head.image.1.weight."):
            return f"image{name.rpartition('.')[2]}"
        if name.startswith(("images.", "head.image.")):
            return "image"
        is_intercept = self._table_has_intercept and name.endswith(".bias")
        return "table" if name.startswith("table.") and not is_intercept else ""

    @property
    def _table_has_intercept(self) -> bool:
        """A linear model's intercept is the table's bias, also for people without a table."""
        return self.backbone.fusion == "sum" and not self.backbone.table.hidden

    def trained_state(self) -> Tensors:
        """All that training changes: parameters, and buffers such as BatchNorm's. Live views."""
        trains = {name: parameter.requires_grad for name, parameter in self.named_parameters()}
        return {
            name: tensor
            for name, tensor in tensors.of(self).items()
            if (trains[name] if name in trains else self._updates_buffer(name))
        }

    def frozen_state(self, parts: Collection[str] = PARTS) -> Tensors:
        """The tensors of the trunks' `parts` that training never changes."""
        trained, state = self.trained_state(), tensors.of(self)
        return {n: t for n, t in state.items() if n not in trained and self.part_of(n) in parts}

    def _updates_buffer(self, name: str) -> bool:
        if not name.startswith("images."):
            return not name.startswith("head.")  # its centre and scale are set before training
        in_network = name.split(".")[2] == "network"
        return in_network and not self.backbone.lora and self.part_of(name) not in self.frozen_parts

    def run_on(self, device: torch.device, dtype: torch.dtype) -> Self:
        self.dtype = dtype
        for trunk in self.trunks.values():
            if trunk.channels_last:
                trunk._apply(lambda tensor: place(tensor, device))
        return self.to(device)

    def train(self, mode: bool = True) -> Self:
        """Frozen stages run as in evaluation. Under LoRA, so does any layer with statistics."""
        super().train(mode)
        for trunk in self.trunks.values() if mode else ():
            for path, module in trunk.network.named_modules():
                statistics = self.backbone.lora and any(True for _ in module.buffers(recurse=False))
                if statistics or trunk.part_of(path) in self.frozen_parts:
                    module.training = False
        return self

    def forward(self, batch: Tensors) -> Tensor:
        return self.head(self.image_signals(batch) | self.table_signals(batch))

    def image_signals(self, batch: Tensors) -> Tensors:
        if "features" in batch:
            return {"features": batch["features"]}
        return self.pool(self.enter(batch), STAGES)

    def table_signals(self, batch: Tensors) -> Tensors:
        """What the head needs besides the image. No raw table value is among it."""
        signals = {"has_image": batch["has_image"]} if "has_image" in batch else {}
        if self.table is None:
            return signals
        table, present = batch["table"], batch.get("has_table")
        if present is None or self._table_has_intercept:
            return signals | {"embedding": self.table(table)}
        if self.backbone.table.batch_norm:
            table = _fill_gaps(table, present)
        return signals | {"embedding": self.table(table) * present[:, None]}

    def enter(self, batch: Tensors) -> Tensors:
        """The input of each trunk, by the trunk's name, or what was computed from it beforehand.

        A sample's images, and then their mirror images and negatives, follow one another along
        the first axis.
        """
        if "image" not in batch:
            return {name: t for name, t in batch.items() if name == "features" or "/" in name}
        image = batch["image"]
        if self.settings.images > 1:
            image = torch.cat(image.chunk(self.settings.images, dim=1))
        if self.backbone.mirror:
            image = torch.cat([image, mirrored(image)])
        if self.backbone.both_polarities:
            image = torch.cat([image, 1 - image])
        return {name: trunk.prepare(image) for name, trunk in self.trunks.items()}

    def advance(self, signals: Tensors, parts: Sequence[str]) -> Tensors:
        """Take each trunk's signal through consecutive stages, from any stage on.

        On leaving a stage of `backbone.pool` before the last, its mean joins the signals as
        "TRUNK.STAGE". Signals named "STAGE/..." have been through that stage already.
        """
        for done, stage in enumerate(parts, start=1):
            if resumed := tensors.under(f"{stage}/", signals):
                others = {name: t for name, t in signals.items() if "/" not in name}
                return self.advance(others | resumed, parts[done:])
        signals, early = dict(signals), set(self.backbone.pool) - {STAGES[-1]}
        stretches: list[list[str]] = []
        for part in parts:
            if not stretches or _before(part) in early:
                stretches.append([])
            stretches[-1].append(part)
        reduced = self.dtype != torch.float32
        for name, trunk in self.trunks.items():
            for stretch in stretches if name in signals else ():
                signal = signals[name]
                if (previous := _before(stretch[0])) in early:
                    signals[f"{name}.{previous}"] = trunk.average(signal, self.backbone.grid)
                # CUDA graphs cannot use autocast's cache, and each weight is cast once anyway.
                with torch.autocast(signal.device.type, self.dtype, reduced, cache_enabled=False):
                    signals[name] = trunk(signal, stretch)
        return signals

    def pool(self, signals: Tensors, remaining: Sequence[str] = ()) -> Tensors:
        """Run the `remaining` stages, and replace the trunks' signals with one `features` vector.

        Stages after the last pooled one are left out.
        """
        signals = self.advance(signals, [p for p in (*remaining, POOL) if p in self.used_parts])
        outputs = {name: signals.pop(name) for name in self.trunks if name in signals}
        means = [
            signals.pop(f"{name}.{stage}")
            if f"{name}.{stage}" in signals
            else self.trunks[name].average(output, self.backbone.grid)
            for name, output in outputs.items()
            for stage in self.backbone.pool
        ]
        if means:
            features = torch.cat(means, dim=1)
            if self.backbone.both_polarities:
                # Neither the mean nor the distance depends on which of the two was stored.
                given, negative = features.chunk(2)
                features = torch.cat([(given + negative) / 2, (given - negative).abs()], dim=1)
            if self.backbone.mirror:
                features = features.unflatten(0, (2, -1)).mean(dim=0)
            if self.settings.images > 1:
                features = torch.cat(features.chunk(self.settings.images), dim=1)
            signals["features"] = features
        return signals


def mirrored(images: Tensor) -> Tensor:
    """(batch, channels, *sides) with left and right swapped: of a picture, or a volume's head."""
    return images.flip(-1 if images.ndim == 4 else 2)


def _fill_gaps(rows: Tensor, present: Tensor) -> Tensor:
    """The present rows stand in for the others in turn, so that blanks do not skew BatchNorm."""
    own = torch.arange(len(rows), device=rows.device)
    turns = own % present.sum().long().clamp_min(1)
    lenders = present.argsort(descending=True, stable=True)[turns]
    return rows[own.where(present > 0, lenders)]


def _before(part: str) -> str | None:
    return PARTS[PARTS.index(part) - 1] if part != PARTS[0] else None


def _require_stage(trunk: "Trunk", name: str, key: str, stage: str) -> None:
    if stage not in trunk.stages.widths:
        stages = ", ".join(s for s in STAGES if s in trunk.stages.widths)
        instead = f"{stages} or none" if key != "backbone.pool" else stages
        raise ConfigError(
            f"{key}: the network {name} has no {stage}, since it has too few layers through which "
            f"everything passes. Choose from {instead}."
        )
