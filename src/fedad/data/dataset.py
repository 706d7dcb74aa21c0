"""All that training needs of the data: read, checked, decoded and split."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedad.config import Config
from fedad.config.preprocess import ImageSettings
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
        kinds = self.manifest.left_out_by_kind().items()
        return (*(f"Left out {len(names):,}: {kind}" for kind, names in kinds), *self.remarks)

    @property
    def remarks(self) -> tuple[str, ...]:
        """The notes about what is in."""
        flags = self.pixels.notes if self.pixels else ()
        return (*self.manifest.notes, *flags, *self.cohort.notes)

    @cached_property
    def id(self) -> str:
        """The same for the same people, labels, sites and images, wherever they are stored."""
        return digest(sorted(self._records))

    @cached_property
    def test_id(self) -> str:
        return digest(sorted(self._records[row] for row in self.cohort.indices("test")))

    @cached_property
    def features_id(self) -> str | None:
        """Changes with any table value that the model reads, and not with the order of rows."""
        features = self.manifest.features
        if features.columns.empty:
            return None
        values = features.sort_index(axis=1).to_json(orient="records", lines=True).splitlines()
        return digest(sorted(zip(self._records, values, strict=True)))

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
    return build(sources.read(config.data, features=config.backbone.reads_table), config)


def build(
    manifest: Manifest,
    config: Config,
    split: Callable[[Manifest, Sequence[str], Config], Cohort] = split,
) -> Dataset:
    """Decode and split what a source has read."""
    if problems := sorted(_unsuited(manifest, config)):
        raise DataError.listing(
            f"{config.data.table or manifest.root} does not suit these settings",
            [f"{manifest.name(row)}: {problem}" for row, problem in problems],
        )
    pixels, fingerprints = _images(manifest, config)
    return Dataset(manifest, pixels, split(manifest, fingerprints, config), fingerprints)


def _unsuited(manifest: Manifest, config: Config) -> Iterator[tuple[int, str]]:
    rows = manifest.rows
    if not config.backbone.reads_table:
        needs = f"backbone={config.backbone.name} needs one (multi_input and mlp do not)"
        yield from ((row, f"has no image, and {needs}") for row in rows.index[rows["image"] == ""])
    if config.partition.name == "site":
        torn = rows[rows.groupby("subject")["site"].transform("nunique") > 1]
        for subject, own in torn.groupby("subject"):
            sites = " and ".join(sorted(set(own["site"])))
            problem = f"{subject} is at the sites {sites}; partition=site needs each person at one"
            yield from ((row, problem) for row in own.index)


def _images(manifest: Manifest, config: Config) -> tuple[Pixels | None, tuple[str, ...]]:
    wanted, settings = bool(config.backbone.networks), config.part(ImageSettings)
    if config.data.name == "demo":
        return demo.pixels(manifest, settings) if wanted else None, demo.fingerprints(manifest)
    paths = manifest.paths
    try:
        if not wanted:
            return None, decode.fingerprints(paths, settings)
        pixels = decode.load_pixels(paths, settings)
    except DataError as error:
        raise DataError(_with_row_numbers(str(error), manifest)) from None
    return pixels, pixels.fingerprints


def _with_row_numbers(message: str, manifest: Manifest) -> str:
    """The decoder knows files only. It starts a line with each bad one's path."""
    rows = dict(zip(map(str, manifest.paths), manifest.row_numbers, strict=False))
    lines = []
    for line in message.split("\n"):
        row = rows.get(line.strip().partition(": ")[0])
        lines.append(f"  row {row}: {line.strip()}" if row else line)
    return "\n".join(lines)
