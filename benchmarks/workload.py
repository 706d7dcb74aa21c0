"""The synthetic cohort that all contenders train on, and the arithmetic that a round needs."""

from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import machine
from benchmarks.peers.model import Model
from benchmarks.records import Job, Machine
from fedad.config import Config, load
from fedad.data.cache import cached_rows
from fedad.data.cohort import Cohort
from fedad.data.dataset import Dataset
from fedad.data.features import TableEncoder, summarize
from fedad.data.manifest import Manifest
from fedad.data.pixels import Pixels, row_shape
from fedad.seeds import digest
from fedad.training.hardware import Hardware

CLASSES = ("CN", "AD")


def prepare(jobs: dict[str, Job]) -> tuple[Machine, dict[str, Job]]:
    """Store each job's data for fedad and for its peers, and measure the machine."""
    for job in jobs.values():
        config = load(job.overrides)
        hardware = Hardware.choose(config)
        job.settings = msgspec.to_builtins(config) | {"device": hardware.device.type}
        job.precision = hardware.precision
        arrays = _plain(cohort(job, config), config)
        np.savez(Path(job.folder, "data.npz"), **arrays)  # type: ignore[arg-type]
        job.flops = _flops(job, arrays)
    precisions = {"fp32", *(job.precision for job in jobs.values())}
    return machine.measure(hardware.device, precisions), jobs


def cohort(job: Job, config: Config) -> Dataset:
    """A client's training scans are two thirds CN, so oversampling has work to do.

    It has a validation scan per seven training scans, as under fedad's own split.
    """
    records = []
    clients = tuple(f"client-{number + 1}" for number in range(len(job.samples)))
    for number, (client, samples) in enumerate(zip(clients, job.samples, strict=True)):
        common, rare = samples // 2, samples // 4
        held_out = ["val"] * max(1, round((common + rare) / 7)) + ["test"] * (number < 2)
        records += [(client, "train", "CN")] * common + [(client, "train", "AD")] * rare
        records += [(client, role, CLASSES[(number + i) % 2]) for i, role in enumerate(held_out)]
    rows = pd.DataFrame(records, columns=["client", "role", "label"])
    names = tuple(f"synthetic-{row}" for row in rows.index)
    rows = rows.assign(image=names, subject=names, site="")

    random = np.random.default_rng(0)
    columns = config.data.features if config.backbone.reads_table else ()
    features = pd.DataFrame({name: random.normal(size=len(rows)) for name in columns}, rows.index)
    pixels = None
    if config.backbone.networks:
        shape = row_shape(config)
        key = digest("benchmark", len(rows), shape)
        noise = (random.integers(256, size=shape) / 255 for _ in names)
        array = cached_rows(config.cache_dir, key, (len(rows), *shape), np.float16, noise)
        pixels = Pixels(array, names, key)
    scans = rows[["image", "subject", "site", "label"]]
    manifest = Manifest(scans, features, CLASSES, Path(), synthetic=True)
    return Dataset(manifest, pixels, Cohort(rows, clients), names)


def _plain(dataset: Dataset, config: Config) -> dict[str, np.ndarray]:
    """The same data as bare arrays, already decoded and encoded, so that no peer imports fedad."""
    indices = dataset.cohort.indices
    arrays = {"labels": dataset.labels, "val": indices("val")}
    for number, client in enumerate(dataset.cohort.clients):
        arrays[f"train-{number}"] = indices("train", client)
    if dataset.pixels:
        arrays["images"] = np.stack(
            [
                (row[0].astype(np.float32) * 255).round().astype(np.uint8)
                for row in dataset.pixels.array
            ]
        )
    if config.backbone.reads_table:
        table = dataset.manifest.features
        summary = summarize(table.iloc[indices("train")])
        arrays["table"] = TableEncoder.fit([summary], config.backbone.table.clip).transform(table)
    return arrays


def _flops(job: Job, arrays: dict[str, np.ndarray]) -> float:
    with torch.device("meta"):
        model = Model(job.settings, arrays)
        batch = {}
        if "images" in arrays:
            batch["image"] = torch.empty(2, 1, *arrays["images"].shape[1:])
        if "table" in arrays:
            batch["table"] = torch.empty(2, arrays["table"].shape[1])
    with FlopCounterMode(display=False) as counter:
        logits = model(**batch)
        forward = counter.get_total_flops()
        logits.sum().backward()
    trained = sum(job.samples) * job.settings["local_epochs"]
    return (counter.get_total_flops() * trained + forward * len(arrays["val"])) / 2
