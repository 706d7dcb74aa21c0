"""What makes no sense with `setting=vertical`."""

from typing import TYPE_CHECKING

from fedad.errors import ConfigError

if TYPE_CHECKING:
    from fedad.config.schema import Config


def check_vertical(config: "Config") -> None:
    if config.setting != "vertical":
        return
    backbone, agg = config.backbone, config.agg.get("name", "custom")
    uncut = "the two parties meet at the branch outputs, and there is no other cut"
    unfit = {
        f"backbone={backbone.name}: it needs a model of both images and a table. Use "
        "backbone=multi_input": not (backbone.networks and backbone.reads_table),
        "agg=ridge: it multiplies image features with table values, which no party has both of. "
        "Use agg=fedavg": agg == "ridge",
        f"agg={agg}: each party keeps its own branch, so nothing is aggregated. Use agg=fedavg": (
            agg != "fedavg" or bool(config.agg.get("_target_"))
        ),
        f"split={config.split}: {uncut}. Use split=none": config.split != "none",
        f"splitfed=v2: {uncut}": config.splitfed == "v2",
        f"u_shaped=true: {uncut}": config.u_shaped,
        f"quantize=true: {uncut}": config.quantize,
        f"fraction={config.fraction}: every round needs both parties": config.fraction < 1,
        "withhold: each party has one input already": bool(config.withhold),
    }
    for reason, found in unfit.items():
        if found:
            raise ConfigError(f"setting=vertical cannot be used with {reason}.")
