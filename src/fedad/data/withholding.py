"""`withhold`: a simulation in which some clients lack an input."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fedad.config import Config
from fedad.data import cells
from fedad.data.cohort import Cohort
from fedad.data.manifest import Manifest
from fedad.data.pixels import Pixels, join
from fedad.errors import ConfigError
from fedad.notes import some


def withhold(
    manifest: Manifest, pixels: Pixels | None, cohort: Cohort, config: Config
) -> tuple[Manifest, Pixels | None]:
    """The data without what `config.withhold` takes from its clients' people, in every role."""
    names, rows = config.image_names, manifest.rows
    no_table = np.zeros(len(rows), bool)
    no_image = np.zeros((len(names), len(rows)), bool)
    for name, clients in _entries(config, cohort.clients):
        theirs = cohort.rows["client"].isin(clients).to_numpy()
        if name == "table":
            no_table |= theirs
        else:
            no_image[slice(None) if name == "image" else names.index(name)] |= theirs
    has_image = (rows["image"] != "").to_numpy() & ~no_image.all(axis=0)
    if pixels and pixels.parts:
        parts = [
            replace(part, fingerprints=tuple(np.where(gone, "", part.fingerprints).tolist()))
            for part, gone in zip(pixels.parts, no_image, strict=True)
        ]
        pixels = join(parts, config.cache_dir)
        has_image = np.array(pixels.fingerprints) != ""
    has_table = config.backbone.reads_table & ~no_table
    if len(
        bare := cohort.rows["client"][~has_table & ~(has_image & bool(config.backbone.networks))]
    ):
        raise ConfigError(
            f"withhold leaves people at {some(bare)} with nothing that backbone="
            f"{config.backbone.name} reads"
        )
    features = manifest.features.copy()
    features.loc[no_table] = np.nan
    rows = rows.assign(image=rows["image"].where(has_image, ""))
    return replace(manifest, rows=rows, features=features), pixels


def _entries(config: Config, clients: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Each entry's input and clients."""
    images = ["image", *(config.image_names if config.image_names[1:] else ())]
    inputs = images if config.backbone.networks else []
    inputs += ["table"] if config.backbone.reads_table else []
    folded = {cells.fold(client): client for client in clients}
    for entry in config.withhold:
        name, _, listed = map(str.strip, entry.partition("="))
        if name not in inputs or not listed:
            raise ConfigError(
                f"withhold: '{entry}' must name an input of backbone={config.backbone.name} "
                f"({', '.join(inputs)}) and its clients, as in 'withhold=[{inputs[0]}=A|B]'"
            )
        typed = [client.strip() for client in listed.split("|")]
        if unknown := [c for c in typed if cells.fold(c) not in folded]:
            raise ConfigError(f"withhold: {unknown[0]} is not one of the clients: {some(clients)}")
        yield name, [c if c in clients else folded[cells.fold(c)] for c in typed]
