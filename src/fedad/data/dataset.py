"""All that training needs of the data: read, checked, decoded and split."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedad.config import Config
from fedad.data import decode, demo, sources
from fedad.data.cohort import Cohort, split
from fedad.data.manifest import Manifest
from fedad.data.pixels import Pixels
from fedad.errors import DataError
from fedad.seeds import digest


@dataclass(frozen=True)
class Dataset:
    """`pixels` is None for a model that reads no image. Everything is in the manifest's order."""

    manifest: Manifest
    pixels: Pixels | None
    cohort: Cohort
    fingerprints: tuple[str, ...]

    @cached_property
    def labels(self) -> np.ndarray:
        """Each row's position in `manifest.classes`."""
        codes = {name: code for code, name in enumerate(self.manifest.classes)}
        return np.array([codes[label] for label in self.manifest.rows["label"]], dtype=np.int64)

    @cached_property
    def notes(self) -> tuple[str, ...]:
        """What the user should know about the data before trusting a result."""
        flags = self.pixels.notes if self.pixels else ()
        return (*_left_out(self.manifest), *self.manifest.notes, *flags, *self.cohort.notes)

    @cached_property
    def id(self) -> str:
        """The same for the same people, labels, sites and images, wherever they are stored."""
        return digest(sorted(self._records))

    @cached_property
    def test_id(self) -> str:
        return digest(sorted(self._records[row] for row in self.cohort.indices("test")))

    @cached_property
    def key(self) -> str:
        """Changes with anything that training reads."""
        return digest(
            self._records,
            self.manifest.classes,
            self.pixels.key if self.pixels else None,
            self.manifest.features.to_json(orient="split", double_precision=15),
            self.cohort.rows[["role", "client"]].to_numpy().tolist(),
        )

    @cached_property
    def _records(self) -> list[tuple[str, ...]]:
        rows = self.manifest.rows
        columns = (rows["subject"], rows["label"], rows["site"], self.fingerprints)
        return list(zip(*columns, strict=True))


def load(config: Config) -> Dataset:
    backbone = config.backbone
    manifest = sources.read(config.data, features=backbone.reads_table)
    if not backbone.reads_table:
        _require_images(manifest, backbone.name)
    pixels, fingerprints = _images(manifest, config)
    return Dataset(manifest, pixels, split(manifest, fingerprints, config), tuple(fingerprints))


def _images(manifest: Manifest, config: Config) -> tuple[Pixels | None, Sequence[str]]:
    wanted = bool(config.backbone.networks)
    if config.data.name == "demo":
        names = [digest("demo", image) for image in manifest.rows["image"]]
        return demo.pixels(manifest, config) if wanted else None, names
    if not wanted:
        return None, decode.fingerprints(manifest.paths, config)
    pixels = decode.load_pixels(manifest.paths, config)
    return pixels, pixels.fingerprints


def _require_images(manifest: Manifest, backbone: str) -> None:
    rows = manifest.rows
    if bare := [
        f"row {manifest.row_numbers[row]}: {rows.at[row, 'subject']} has no image"
        for row in rows.index[rows["image"] == ""]
    ]:
        raise DataError.listing(
            f"backbone={backbone} needs an image in every row (multi_input and mlp do not)", bare
        )


def _left_out(manifest: Manifest) -> Iterator[str]:
    # What follows a reason's colon is particular to one file.
    kinds = Counter(reason.partition(":")[0] for _, reason in manifest.left_out)
    for kind, count in kinds.most_common():
        yield f"Left out {count:,}: {kind}."
