"""How a model is trained: the settings of each part, with the aggregator and the loss built."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import msgspec
from torch import Tensor

from fedad import plugins
from fedad.config import STAGES, Config
from fedad.config.privacy import Privacy
from fedad.config.schema import Augment
from fedad.errors import ConfigError
from fedad.models.settings import ModelSettings
from fedad.objectives.base import DecisionSettings
from fedad.training import aggregators
from fedad.training.aggregator import Aggregator
from fedad.training.settings import BatchSettings, CutSettings, OptimizerSettings, RoundSettings

# From the head's outputs and the targets to a value per sample, or to their mean.
Loss = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Recipe:
    """The same at the server and at every site."""

    model: ModelSettings
    cut: CutSettings
    rounds: RoundSettings
    optimizer: OptimizerSettings
    batches: BatchSettings
    augment: Augment
    aggregator: Aggregator
    loss: Loss | None = None  # None is the objective's own
    has_user_code: bool = False
    decision: DecisionSettings = field(default_factory=DecisionSettings)
    privacy: Privacy = field(default_factory=Privacy)

    def __post_init__(self) -> None:
        if self.is_closed_form and (needed := _missing_for_ridge(self)):
            raise ConfigError(
                "agg=ridge fits a linear model to fixed features of all the clients at once, "
                f"so it needs {' '.join(needed)}"
            )

    @property
    def is_closed_form(self) -> bool:
        """Whether the head is solved for in one round, rather than trained in steps."""
        return isinstance(self.aggregator, aggregators.Ridge)

    @property
    def is_vertical(self) -> bool:
        return isinstance(self.aggregator, aggregators.NoAveraging)

    @classmethod
    def of(cls, config: Config) -> Self:
        """This imports whatever code `config` names: allow it first if it is not the user's own."""
        optimizer = config.part(OptimizerSettings)
        if not config.backbone.networks and optimizer.table_lr:  # the head is part of the branch
            optimizer = msgspec.structs.replace(optimizer, lr=optimizer.table_lr)
        vertical = config.setting == "vertical"
        aggregator = aggregators.NoAveraging() if vertical else build_aggregator(config.agg)
        aggregator.check(optimizer)
        within_site = isinstance(aggregator, aggregators.Ridge) and aggregator.within_site
        if within_site and config.partition.name != "site":
            raise ConfigError("agg.within_site=true needs a client for each site: partition=site")
        return cls(
            model=ModelSettings.of(config),
            cut=config.part(CutSettings),
            rounds=config.part(RoundSettings),
            optimizer=optimizer,
            batches=config.part(BatchSettings),
            augment=config.augment,
            aggregator=aggregator,
            decision=config.part(DecisionSettings),
            privacy=config.privacy,
            loss=_build_loss(config.loss) if config.loss else None,
            has_user_code=bool(config.loss or config.backbone.target or config.agg.get("_target_")),
        )


def build_aggregator(agg: Mapping[str, Any]) -> Aggregator:
    """The class that `_target_` names, or else the shipped one called `name`, with its settings."""
    settings = {key: value for key, value in agg.items() if key not in ("name", "_target_")}
    if target := agg.get("_target_"):
        built = plugins.instantiate("agg", target, settings)
        if not isinstance(built, Aggregator):
            raise ConfigError(f"agg: {target} gives a {type(built).__name__}, no fedad.Aggregator")
        return built
    name = agg.get("name")
    if name not in aggregators.BY_NAME:
        raise ConfigError(
            f"agg.name={name} is none of {', '.join(aggregators.BY_NAME)}. For your own method, "
            "set agg._target_"
        )
    kind = aggregators.BY_NAME[name]
    if unknown := settings.keys() - kind.__dataclass_fields__.keys():
        raise ConfigError(f"agg.{min(unknown)} is not a setting of agg={name}")
    try:
        return msgspec.convert(settings, kind)
    except msgspec.ValidationError as error:
        raise ConfigError(f"agg={name}: {error}".replace("$.", "agg.")) from None


def _missing_for_ridge(recipe: Recipe) -> list[str]:
    backbone = recipe.model.backbone
    images, table = bool(backbone.networks), backbone.reads_table
    unmet = {
        "backbone.freeze=stage4": images and backbone.frozen != STAGES,
        "augment.enabled=false": images and recipe.augment.enabled,
        "split=none": recipe.cut.split != "none",
        "backbone.table.hidden=[]": table and backbone.table.hidden,
        "backbone.fusion=sum": table and backbone.fusion != "sum",
        "fraction=1": recipe.rounds.fraction < 1,
        "weighting=size": recipe.rounds.weighting != "size",
        "loss=null": recipe.loss is not None,
    }
    return [setting for setting, found in unmet.items() if found]


def _build_loss(loss: Mapping[str, Any]) -> Loss:
    settings = {key: value for key, value in loss.items() if key != "_target_"}
    built = plugins.instantiate_callable("loss", loss["_target_"], settings)
    if not callable(built):
        raise ConfigError(f"loss: {loss['_target_']} must be callable with outputs and targets")
    return built
