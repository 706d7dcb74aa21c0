"""The network: its image trunks, its table branch and how the two are joined."""

import re
from itertools import pairwise
from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, field
from omegaconf import OmegaConf

from fedad.config.section import Count, Positive, Section, Share
from fedad.errors import ConfigError

Stage = Literal["stem", "stage1", "stage2", "stage3", "stage4"]
STAGES: tuple[Stage, ...] = get_args(Stage)

_MOST_TABLE_WEIGHTS = 10**8
_LARGEST_DEFAULT_SIDE = 384
_RESNET_OR_DENSENET = re.compile(r"(eca|se|wide_)?(resnex?t[a-z]*|densenet[a-z]*)\d{2}")


class TableBranch(Section, frozen=True):
    pieces: Annotated[int, Meta(ge=1, le=100)]
    hidden: Annotated[tuple[Count, ...], Meta(max_length=100)]
    batch_norm: bool
    dropout: Share
    clip: Positive | None

    def check_size(self, inputs: int, outputs: int) -> None:
        widths = (inputs * self.pieces, *self.hidden, outputs)
        size = sum(before * after for before, after in pairwise(widths))
        if size > _MOST_TABLE_WEIGHTS:
            raise ConfigError(
                f"backbone.table.hidden={list(self.hidden)} makes at least {size:,} weights, and "
                f"the limit is {_MOST_TABLE_WEIGHTS:,}"
            )


class Backbone(Section, frozen=True):
    name: str
    networks: tuple[str, ...]
    weights: str
    freeze: Literal["auto", "none"] | Stage
    pool: Annotated[tuple[Stage, ...], Meta(min_length=1)]
    both_polarities: bool
    standardize: bool
    dropout: Share
    reads_table: bool
    table: TableBranch
    fusion: Literal["concat", "sum"]
    embedding: Annotated[int, Meta(ge=1, le=10_000)]
    lora: Annotated[int, Meta(ge=1, le=1024)] | None = None
    grid: Annotated[int, Meta(ge=1, le=16)] = 1
    mirror: bool = False

    # The user's own network: the import path of its factory, and that factory's arguments.
    target: str | None = field(default=None, name="_target_")
    args: dict[str, Any] = field(default_factory=dict)

    @property
    def trunks(self) -> dict[str, str]:
        """Each of `networks`, by its name without the weights tag. Its tensors bear that name."""
        return {name.partition(".")[0]: name for name in self.networks}

    @property
    def frozen(self) -> tuple[Stage, ...]:
        """The stages that never change. Random weights are frozen only on request."""
        last = self.freeze
        if last == "auto":
            last = "none" if self.weights == "none" else "stem"
        frozen = () if last == "none" else STAGES[: STAGES.index(last) + 1]
        return STAGES if self.last_pooled in frozen else frozen

    @property
    def last_pooled(self) -> Stage:
        """The stages after this one do not reach the head."""
        return max(self.pool, key=STAGES.index)

    def check(self) -> None:
        """Refuse settings that are valid alone and make no sense together."""
        self.table.check_size(1, self.embedding)
        conflicts = {
            "backbone.networks names one network twice": len(self.trunks) < len(self.networks),
            "A network of your own needs both backbone=custom and backbone._target_": (
                ("custom" in self.networks) != (self.target is not None)
            ),
            "backbone.weights=imagenet is for timm's models: give your network a file, or none": (
                "custom" in self.networks and self.weights == "imagenet"
            ),
            f"backbone.weights starts an image network, and backbone={self.name} has none": (
                self.weights not in ("imagenet", "none") and not self.networks
            ),
            f"backbone.lora adapts an image network, and backbone={self.name} has none": (
                self.lora is not None and not self.networks
            ),
            "backbone.lora has nothing to adapt under backbone.freeze=stage4: freeze less": (
                self.lora is not None and self.frozen == STAGES
            ),
        }
        for message, found in conflicts.items():
            if found:
                raise ConfigError(message)


def timm_preset(name: str) -> str:
    """The file in conf/backbone for a timm model. ResNets and DenseNets get the paper's recipe."""
    return "_base" if _RESNET_OR_DENSENET.match(name) else "_timm"


def _timm_image_size(name: str) -> int:
    """The size that a model was trained at, except that a very large one gets 224."""
    import timm

    architecture = name.partition(".")[0]
    tagged = name if name in timm.list_pretrained(f"{architecture}.*") else architecture
    side = getattr(timm.get_pretrained_cfg(tagged), "input_size", (224,))[-1]
    return side if side <= _LARGEST_DEFAULT_SIDE else 224


def _shows_left_and_right(view: object) -> bool:
    """Whether a mirror swaps left and right in each view, not front and back."""
    return "sagittal" not in str(view)


OmegaConf.register_new_resolver("timm_image_size", _timm_image_size, replace=True)
OmegaConf.register_new_resolver("shows_left_and_right", _shows_left_and_right, replace=True)
