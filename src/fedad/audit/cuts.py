"""`fedad cuts`: the cost of each split point, as a table and a figure."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from fedad.audit import costs
from fedad.audit.findings import Findings, aligned, publish
from fedad.audit.speeds import Speeds
from fedad.config import Config
from fedad.data import dataset as datasets
from fedad.data import decode
from fedad.data.pixels import row_shape
from fedad.errors import ConfigError
from fedad.results.report.figure import COLOURS, GUIDE
from fedad.results.wording import count
from fedad.seeds import digest
from fedad.training.hardware import Hardware
from fedad.training.recipe import Recipe

_TRAFFIC = dict(zip(costs.BYTES, ("cut, up", "cut, down", "model"), strict=True))


def compare(config: Config, speeds: Speeds, output: Path | None = None) -> Findings:
    if not config.backbone.networks:
        raise ConfigError(f"backbone={config.backbone.name} has no image stages to cut")
    if config.withhold:
        raise ConfigError("fedad cuts is for clients that have every input: leave out withhold")
    if config.setting != "federated":
        raise ConfigError(f"setting={config.setting} has no server: use setting=federated")
    if Recipe.of(config).is_closed_form:
        raise ConfigError("agg=ridge takes no training steps, so it has no cut to choose")
    precision = Hardware.choose(config).precision
    dataset = _without_pixels(config)
    estimates = costs.estimate(config, dataset, precision)
    table = pd.DataFrame(cost.row(speeds) for cost in estimates)
    table = table.assign(precision=precision, **asdict(speeds))

    sides = " x ".join(map(str, row_shape(config.views[0])[1:]))
    heading = (
        f"{config.backbone.name} on {sides} images in {precision}, batches of up to "
        f"{table.at[0, 'batch']}, {count(len(dataset.cohort.clients), 'client')} with "
        f"{count(len(dataset.cohort.indices('train')), 'training scan')}"
    )
    key = digest(msgspec.to_builtins(config), dataset.key, precision, asdict(speeds))[:10]
    folder = output or Path(config.output_dir) / f"cuts-{config.data.name}-{key}"
    draw = partial(_draw, table, estimates, speeds)
    paragraphs = [heading, _describe(table), _assumptions(config, speeds)]
    return publish(folder, "cuts", table, draw, paragraphs, dataset.manifest.synthetic)


def _without_pixels(config: Config) -> datasets.Dataset:
    """Costs need only the pictures' shape. One is prepared, to see that the settings suit it."""
    backbone = msgspec.structs.replace(config.backbone, networks=())
    dataset = datasets.load(msgspec.structs.replace(config, backbone=backbone))
    if config.data.name != "demo":
        columns = [[next(filter(None, paths), None)] for paths in dataset.manifest.path_columns]
        decode.load_images(columns, config.views)
    return dataset


def _describe(table: pd.DataFrame) -> str:
    def scaled(name: str, unit: float, form: str) -> list[str]:
        return [format(value / unit, form) for value in table[name]]

    return aligned(
        {
            "Cut": table["cut"],
            "FLOP share": scaled("client_share", 1, ".1%"),
            "GFLOP": scaled("client_flops_per_sample", 1e9, ",.3f"),
            "Parameters": scaled("client_parameters", 1, ",.0f"),
            "Memory MB": scaled("client_memory", 1e6, ",.0f"),
            "Round MB": scaled("bytes_sent", 1e6, ",.1f"),
            "Round s": scaled("seconds", 1, ",.1f"),
        }
    )


def _assumptions(config: Config, speeds: Speeds) -> str:
    lines = [
        "The client's side: GFLOP to train on one image, and the peak size of its tensors.",
        "Round MB: all clients' training traffic, both ways. Validation is not counted.",
        f"Round s: an estimate for {speeds.bandwidth:,g} Mbit/s and {speeds.latency:,g} ms, "
        f"clients at {speeds.client_speed:,g} and the server at {speeds.server_speed:,g} GFLOP/s.",
    ]
    if config.fraction < 1:
        lines.append(f"Rounds differ in their clients: these are means of {config.rounds} rounds.")
    if config.backbone.lora:
        lines.append("Only the adapters and the classifier train and travel.")
    if frozen := config.backbone.frozen:
        lines.append(
            f"Layers up to {frozen[-1]} are frozen: they run forward only and never travel."
        )
    return "\n".join(lines)


def _draw(
    table: pd.DataFrame, estimates: Sequence[costs.Cost], speeds: Speeds, figure: Figure
) -> None:
    figure.set_size_inches(8, 2.9)
    load, traffic, time = figure.subplots(1, 3)
    at = np.arange(len(table))
    memory = table["client_memory"] / table.at[0, "client_memory"]
    flops = table["client_flops_per_sample"] / table.at[0, "client_flops_per_sample"]
    load.bar(at - 0.2, 100 * flops, 0.4, color="#444444", label="FLOPs")
    load.bar(at + 0.2, 100 * memory, 0.4, color="#AAAAAA", label="peak memory")
    load.axhline(10, **GUIDE | {"zorder": 2}, label="a tenth")
    load.set(title="The client's load", ylabel="% of unsplit training")

    below = np.zeros(len(table))
    for (name, label), colour in zip(
        _TRAFFIC.items(), ("#444444", "#888888", "#CCCCCC"), strict=True
    ):
        traffic.bar(at, table[name] / 1e6, 0.7, below, color=colour, label=label)
        below += table[name].to_numpy() / 1e6
    traffic.set(title="Traffic in a round", ylabel="MB, all clients")
    for axes in (load, traffic):
        axes.set_xticks(at, table["cut"], size=6)

    bandwidths = speeds.bandwidth * np.logspace(-2, 2, 33)
    for cost, colour in zip(estimates, ["#222222", *COLOURS], strict=False):
        seconds = [cost.seconds(replace(speeds, bandwidth=value)) for value in bandwidths]
        dashes = "--" if cost.cut.split == "none" else "-"
        time.loglog(bandwidths, seconds, dashes, color=colour, label=cost.cut.split)
    time.axvline(speeds.bandwidth, ymax=0.72, **GUIDE)
    time.set(title="Estimated time of a round", xlabel="Mbit/s", ylabel="seconds")
    for axis in (time.xaxis, time.yaxis):
        axis.set_major_formatter("{x:,g}")
        axis.set_minor_formatter("")
    for axes in (load, traffic):
        axes.legend(
            loc="upper center",
            bbox_to_anchor=(0.5, -0.1),
            ncols=3,
            columnspacing=1,
            handlelength=1.2,
        )
    time.legend(ncols=2, columnspacing=1, handlelength=1.6)
