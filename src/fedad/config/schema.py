"""Every setting, with its type and range, and the rules between settings."""

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from fedad.config.backbone import STAGES, Backbone, Stage
from fedad.config.data import Data, Task
from fedad.config.preprocess import ImageSettings, Plane, Preprocess, View
from fedad.config.privacy import Privacy, check_privacy
from fedad.config.section import Count, NonNegative, Positive, Section, Share
from fedad.config.vertical import check_vertical
from fedad.errors import ConfigError

Part = TypeVar("Part")


class Partition(Section, frozen=True):
    name: Literal["iid", "dirichlet", "site"]
    alpha: Positive | None = None
    equal_sizes: bool | None = None


class Augment(Section, frozen=True):
    enabled: bool
    flip: Annotated[float, Meta(ge=0, le=1)]
    rotate: Annotated[float, Meta(ge=0, le=180)]
    shift: Share
    zoom: Share
    noise: Share


class Config(Section, frozen=True):
    data: Data
    preprocess: Preprocess
    view: View | Annotated[tuple[Plane, ...], Meta(min_length=1)]
    image_size: Annotated[int, Meta(ge=32, le=2048)]
    augment: Augment
    oversample: bool

    backbone: Backbone
    split: Literal["none"] | Stage
    splitfed: Literal["v1", "v2"]
    u_shaped: bool
    quantize: bool

    setting: Literal["federated", "centralized", "isolated", "vertical"]
    partition: Partition
    clients: Count
    fraction: Annotated[float, Meta(gt=0, le=1)]
    agg: dict[str, Any]
    weighting: Literal["size", "uniform"]

    rounds: Count
    local_epochs: Count
    batch_size: Annotated[int, Meta(ge=2)]
    optimizer: Literal["adam", "adamw", "sgd"]
    lr: Positive
    table_lr: Positive | None
    schedule: Literal["constant", "cosine", "onecycle"]
    weight_decay: NonNegative
    clip: Positive | None
    patience: Count | None

    seed: Annotated[int, Meta(ge=0)]
    fold: Annotated[int, Meta(ge=0)] | None

    device: Annotated[str, Meta(pattern=r"^(auto|cpu|cuda(:\d+)?)$")]
    precision: Literal["auto", "fp32", "bf16", "fp16"]
    output_dir: str
    cache_dir: str | None

    task: Task = "classification"
    roles_from: str | None = None
    test_site: str | None = None
    withhold: tuple[str, ...] = ()
    folds: Annotated[int, Meta(ge=2, le=1000)] = 5
    momentum: Share = 0.0
    select: Literal[
        "loss", "accuracy", "balanced_accuracy", "auc", "f1", "mae", "rmse", "r2", "c_index"
    ] = "loss"
    horizon: Positive | None = None
    loss: dict[str, Any] | None = None
    threshold: Literal["youden"] | Annotated[float, Meta(gt=0, lt=1)] | None = None
    target_sensitivity: Annotated[float, Meta(gt=0, le=1)] | None = None
    recalibrate: bool = False
    search: bool = False
    privacy: Privacy = Privacy()

    def __post_init__(self) -> None:
        if isinstance(self.view, tuple) and len(self.view) == 1:
            msgspec.structs.force_setattr(self, "view", self.view[0])

    @property
    def views(self) -> tuple[ImageSettings, ...]:
        """How an image file is decoded, for each view of it that the model reads."""
        views = self.view if isinstance(self.view, tuple) else (self.view,)
        return tuple(
            ImageSettings(self.preprocess, v, self.image_size, self.cache_dir) for v in views
        )

    @property
    def image_names(self) -> tuple[str, ...]:
        """A name for each of a row's images: every view of its first file, then of the next."""
        columns, views = self.data.columns.images, [settings.view for settings in self.views]
        if len(views) == 1:
            return columns
        return tuple(f"{c}_{view}" if columns[1:] else view for c in columns for view in views)

    def part(self, kind: type[Part]) -> Part:
        """The settings that one part needs, as a struct whose fields are named like this one's."""
        return msgspec.convert(self, kind, from_attributes=True)

    def check(self) -> None:
        """Refuse settings that are valid alone and make no sense together."""
        self.preprocess.check(self.views[0].view)
        self.backbone.check()
        check_privacy(self)
        check_vertical(self)
        backbone, unsplit = self.backbone, self.split == "none"
        columns = [name.casefold() for name in self.data.columns.images if name]
        conflicts = {
            "view names one plane twice": len(set(self.views)) < len(self.views),
            "data.columns.image names one column twice": len(set(columns)) < len(columns),
            f"fold={self.fold} is not valid: with folds={self.folds}, fold must be from 0 to "
            f"{self.folds - 1} or null.": self.fold is not None and self.fold >= self.folds,
            f"momentum is a setting of optimizer=sgd, not of optimizer={self.optimizer}": (
                self.momentum > 0 and self.optimizer != "sgd"
            ),
            f"horizon is a setting of task=survival, not of task={self.task}": (
                self.horizon is not None and self.task != "survival"
            ),
            f"oversample=true evens out classes, and task={self.task} has none": (
                self.oversample and self.task != "classification"
            ),
            "data=demo is synthetic and reads no files: name your source too, as in "
            "'data=table data.table=FILE' or 'data=adni data.root=DIR'": (
                self.data.name == "demo" and bool(self.data.root or self.data.table)
            ),
            "backbone.networks is empty and backbone.reads_table is false: nothing to learn from": (
                not backbone.networks and not backbone.reads_table
            ),
            f"backbone={backbone.name} reads a table: list its columns, as in "
            "'data.features=[age,sex]'": backbone.reads_table and not self.data.features,
            f"backbone={backbone.name} has no image stages to cut: use split=none": (
                not backbone.networks and not unsplit
            ),
            f"split={self.split} lies after the last stage of backbone.pool: cut at "
            f"{backbone.last_pooled} or before it": (
                self.split in STAGES[STAGES.index(backbone.last_pooled) + 1 :]
                and backbone.frozen != STAGES
            ),
            "backbone.standardize needs features that never change: set backbone.freeze=stage4 "
            "or backbone.standardize=false": (
                bool(backbone.networks)
                and backbone.standardize
                and backbone.frozen != STAGES
                and self.privacy.epsilon is None  # which scales by the starting features
            ),
            "threshold and target_sensitivity both set the threshold: use one": bool(
                self.threshold and self.target_sensitivity
            ),
            "threshold, target_sensitivity and recalibrate are for task=classification, not for "
            f"task={self.task}": self.task != "classification"
            and bool(self.threshold or self.target_sensitivity or self.recalibrate),
            "splitfed=v2 needs a cut: set split to a stage": unsplit and self.splitfed == "v2",
            "u_shaped=true needs a cut: set split to a stage": unsplit and self.u_shaped,
            "quantize=true needs a cut: set split to a stage": unsplit and self.quantize,
        }
        for message, found in conflicts.items():
            if found:
                raise ConfigError(message)
