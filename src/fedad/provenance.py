"""What makes a run the same run, and what its folder records about how it was made."""

import platform
import re
import time
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec

from fedad.config import STAGES, Config
from fedad.models import weights
from fedad.results.run import Run
from fedad.seeds import digest
from fedad.training.hardware import Hardware

_LIBRARIES = ("fedad", "torch", "timm", "numpy")
_MOVED = "Earlier rounds ran on"


def run_folder(config: Config, data_key: str, clients: int, prefix: str = "") -> Path:
    """Files count by their content, so moving the data or the weights changes nothing."""
    settings = msgspec.to_builtins(config)
    settings["data"] = data_key
    settings["backbone"]["weights"] = weights.identify(config.backbone)
    settings["clients"] = clients
    del settings["output_dir"], settings["cache_dir"]
    words = [
        prefix,
        config.data.name,
        config.backbone.name,
        str(config.agg["name"]) if config.setting == "federated" else config.setting,
        f"c{clients}-b{config.batch_size}-s{config.seed}",
        "" if config.fold is None else f"f{config.fold}",
        digest(settings)[:10],
    ]
    return Path(config.output_dir) / re.sub(r"[^\w.-]", "_", "-".join(filter(None, words)))


def setup_facts(config: Config, hardware: Hardware, classes: Sequence[str]) -> dict[str, Any]:
    backbone = config.backbone
    return {
        "classes": list(classes),
        "weights": weights.identify(backbone),
        "pretrained": backbone.weights != "none" if backbone.networks else None,
        "device": hardware.name,
        "precision": hardware.precision,
        "versions": {"python": platform.python_version()} | {n: version(n) for n in _LIBRARIES},
    }


def notes(config: Config, facts: dict[str, Any], earlier: Run) -> list[str]:
    """What a reader would otherwise wrongly assume about this run."""
    backbone, found = config.backbone, []
    norms = (backbone.networks and backbone.frozen != STAGES) or (
        backbone.reads_table and backbone.table.batch_norm
    )
    if config.agg["name"] == "fedbn" and not norms:
        found.append("This model trains no BatchNorm layer, so FedBN equals FedAvg.")
    if earlier.status != "missing" and (earlier.path / "history.csv").exists():
        before, now = (f"{f['device']} in {f['precision']}" for f in (earlier.result, facts))
        found += [note for note in earlier.result["notes"] if note.startswith(_MOVED)]
        found += [f"{_MOVED} {before}."] * (before != now)
    return found


def seconds(started: float, history: Sequence[dict[str, Any]]) -> dict[str, float]:
    """The time since `started` on `time.perf_counter`, and the part of it spent in rounds."""
    return {
        "total": time.perf_counter() - started,
        "training": sum(row["seconds"] for row in history),
    }


def outcome_facts(history: Sequence[dict[str, Any]], best_round: int) -> dict[str, Any]:
    best = history[best_round - 1]
    return {
        "best_round": best_round,
        "rounds": len(history),
        "validation": {k.removeprefix("val_"): v for k, v in best.items() if k.startswith("val_")},
    }
