"""Differential privacy for each person: its settings, and what it cannot cover."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta

from fedad.config.section import Positive, Section
from fedad.errors import ConfigError

if TYPE_CHECKING:
    from fedad.config.schema import Config


class Privacy(Section, frozen=True):
    """Without `epsilon`, a run is not private."""

    epsilon: Annotated[float, Meta(ge=0.001, le=1e9)] | None = None
    delta: Annotated[float, Meta(ge=1e-10, le=0.1)] = 1e-5
    clip: Positive = 1.0
    sample_rate: Annotated[float, Meta(ge=0.001, le=1)] = 1.0
    trunk_scale: Annotated[float, Meta(gt=0, le=1)] = 0.03


def private_preset(settings: Mapping[str, Any]) -> str | None:
    """The file in conf/_private that suits these composed settings, if they are private."""
    privacy, backbone = settings.get("privacy"), settings["backbone"]
    if not isinstance(privacy, Mapping) or privacy.get("epsilon") is None:
        return None
    if not backbone["networks"]:
        return "table"
    pretrained = backbone["weights"] != "none" and not backbone.get("lora")
    frozen = backbone["freeze"] == "stage4" or (backbone["freeze"] == "auto" and pretrained)
    return "frozen" if frozen else "fine_tuning"


def check_privacy(config: "Config") -> None:
    """Refuse whatever would let something leave a site without its noise."""
    backbone = config.backbone
    if config.privacy.epsilon is None:
        if config.privacy != Privacy():
            raise ConfigError("The privacy settings do nothing without privacy.epsilon: set it")
        return
    table = backbone.table if backbone.reads_table and backbone.table.hidden else None
    dropout = "a dropout mask depends on who else is in the batch"
    uncovered = {
        f"split={config.split}: a cut sends each scan's activations. Use split=none": (
            config.split != "none"
        ),
        "backbone.table.batch_norm=true: BatchNorm's statistics mix people. Set it to false": (
            table is not None and table.batch_norm
        ),
        "agg.within_site=true: a site's means mix people. Use agg.within_site=false": bool(
            config.agg.get("within_site")
        ),
        "agg=fedbn: it trains BatchNorm's statistics, which mix people. Use agg=fedavg": (
            config.agg.get("name") == "fedbn"
        ),
        "oversample=true: it weighs each person by the others' labels. Set it to false": (
            config.oversample
        ),
        f"backbone.dropout={backbone.dropout}: {dropout}. Set it to 0": (
            bool(backbone.networks) and backbone.dropout > 0
        ),
        f"backbone.table.dropout={backbone.table.dropout}: {dropout}. Set it to 0": (
            table is not None and table.dropout > 0
        ),
        f"precision={config.precision}: its rounding depends on who else is in the batch. Use "
        "precision=fp32": config.precision != "fp32",
        "threshold, target_sensitivity or recalibrate: they read exact validation counts. Leave "
        "them out": bool(config.threshold or config.target_sensitivity or config.recalibrate),
        "withhold: which clients have an input would be counted exactly. Leave it out": (
            bool(config.withhold)
        ),
        "setting=isolated: every client's model would be tested on everybody. Use "
        "setting=federated or centralized": config.setting == "isolated",
        f"setting={config.setting}: it sends values for each person. Use setting=federated": (
            config.setting not in ("federated", "centralized", "isolated")
        ),
        "partition=dirichlet with task=regression: a person's quartile depends on the others. "
        "Use partition=iid": config.partition.name == "dirichlet" and config.task == "regression",
    }
    for reason, found in uncovered.items():
        if found:
            raise ConfigError(f"privacy.epsilon cannot cover {reason}.")
