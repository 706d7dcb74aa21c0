"""Fine-tuning that starts from a ridge fit, head included (Kumar et al. 2022)."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from fedad.config.backbone import Backbone
from fedad.config.keys import show
from fedad.data.features import TableEncoder
from fedad.errors import ConfigError
from fedad.models import tensors
from fedad.models.tensors import Tensors
from fedad.objectives import AnyObjective
from fedad.training.recipe import Recipe
from fedad.training.table_sums import Vocabulary


def head_settings(backbone: Backbone) -> dict[str, Any]:
    """The settings that decide what a linear head's weights mean. A ridge fit stores them."""
    settings = {
        "networks": list(backbone.trunks),
        "pool": list(backbone.pool),
        "grid": backbone.grid,
        "mirror": backbone.mirror,
        "both_polarities": backbone.both_polarities,
        "reads_table": backbone.reads_table,
    }
    table = {
        "fusion": backbone.fusion,
        "table.hidden": list(backbone.table.hidden),
        "table.pieces": backbone.table.pieces,
    }
    return settings | table if backbone.reads_table else settings


@dataclass(frozen=True)
class HeadStart:
    """A ridge fit's linear layers, with the scaling of the inputs and targets that they expect."""

    layers: Tensors
    objective: AnyObjective
    encoder: TableEncoder | None

    @classmethod
    def of(cls, recipe: Recipe) -> "HeadStart | None":
        """The fit that `backbone.weights` names, if it names one and the run trains in steps."""
        backbone = recipe.model.backbone
        named = backbone.weights not in ("imagenet", "none") and Path(backbone.weights).is_file()
        if not named or not backbone.networks or recipe.is_closed_form:
            return None
        stored, details = tensors.read(Path(backbone.weights))
        if "head_settings" not in details:
            return None
        if recipe.is_vertical:
            raise ConfigError(
                f"setting=vertical cannot start from the ridge fit {backbone.weights}, whose head "
                "holds the layers of both parties."
            )
        own = head_settings(backbone)
        if odd := {k: v for k, v in details["head_settings"].items() if own.get(k) != v}:
            raise ConfigError(
                f"backbone.weights={backbone.weights} is a ridge fit. To start from its head, add: "
                + " ".join(f"'backbone.{key}={show(value)}'" for key, value in odd.items())
            )
        images = sum(name.startswith("head.image.1.weight") for name in stored)
        if images != recipe.model.images:
            raise ConfigError(
                f"backbone.weights={backbone.weights} is a ridge fit to {images} images a row, and "
                f"this run has {recipe.model.images}: give it the fit's view and data.columns.image"
            )
        return cls(
            {name: t for name, t in stored.items() if name.startswith(("head.", "table."))},
            msgspec.convert(details, AnyObjective),
            msgspec.convert(details["table"], TableEncoder | None),
        )

    def check(self, objective: AnyObjective, vocabulary: Vocabulary) -> None:
        """Refuse data whose task, classes or table columns are not those of the fit."""
        fitted, now = msgspec.to_builtins(self.objective), msgspec.to_builtins(objective)
        fitted["features"] = sorted(self.encoder.columns) if self.encoder else []
        now["features"] = sorted(vocabulary)
        now["horizon"] = now.get("horizon") or fitted.get("horizon")
        for key in ("task", "classes", "horizon", "features"):
            if fitted.get(key) != now.get(key):
                raise ConfigError(
                    f"backbone.weights is a ridge fit for the {key} {fitted.get(key)}, and this "
                    f"run has {now.get(key)}. Such a fit trains only a head, so start from the "
                    "weights that it started from."
                )
