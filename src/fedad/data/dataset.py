"""All that training needs of the data: read, checked, decoded and split."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import msgspec
import numpy as np
import pandas as pd

from fedad.config import Config
from fedad.data import decode, demo, label_leaks, sources
from fedad.data.cohort import Cohort
from fedad.data.manifest import Manifest
from fedad.data.people import People
from fedad.data.pixels import Pixels, join, join_fingerprints
from fedad.data.splitting import SplitSettings, people_of, split, subset
from fedad.data.withholding import withhold
from fedad.errors import DataError
from fedad.notes import Note
from fedad.seeds import digest

_SPLITS_KEPT = 64  # bounds the memory of a sweep over thousands of seeds


@dataclass(frozen=True)
class Samples:
    """The data before it is split, with what is worked out once for all of its splits."""

    manifest: Manifest
    pixels: Pixels | None
    fingerprints: tuple[str, ...]

    @cached_property
    def people(self) -> People:
        return people_of(self.manifest, self.fingerprints)

    @cached_property
    def records(self) -> list[tuple[object, ...]]:
        rows = self.manifest.rows
        columns = [
            *(rows[name].tolist() for name in ("subject", "label", "site")),
            self.fingerprints,
        ]
        if "time" in rows:
            columns.append(rows["time"].tolist())
        return list(zip(*columns, strict=True))

    @cached_property
    def key(self) -> str:
        features = self.manifest.features
        numbers = features.select_dtypes("number")
        values = numbers.to_numpy(dtype=float, na_value=np.nan)
        return digest(
            self.records,
            self.manifest.classes,
            self.pixels.key if self.pixels else None,
            list(features.columns),
            _hash(np.where(np.isnan(values), np.nan, values)),  # one bit pattern for every NaN
            features.drop(columns=numbers.columns).to_json(orient="split", index=False),
        )

    @cached_property
    def leaks(self) -> list[Note]:
        manifest = self.manifest
        return label_leaks.find(manifest.features, manifest.strata, self.people)


@dataclass(frozen=True)
class Dataset:
    """`pixels` is None for a model that reads no image. Everything is in the manifest's order."""

    manifest: Manifest
    pixels: Pixels | None
    cohort: Cohort
    fingerprints: tuple[str, ...]

    @classmethod
    def of(cls, samples: Samples, cohort: Cohort) -> "Dataset":
        dataset = cls(samples.manifest, samples.pixels, cohort, samples.fingerprints)
        vars(dataset)["_samples"] = samples
        return dataset

    @cached_property
    def labels(self) -> np.ndarray:
        """Each row's position in `manifest.classes`."""
        codes = pd.Index(self.manifest.classes).get_indexer(self.manifest.rows["label"])
        return codes.astype(np.int64)

    @property
    def person(self) -> np.ndarray:
        """A number for each row's person. IDs that share an identical image are one person."""
        return self._samples.people.of_row

    @cached_property
    def table(self) -> pd.DataFrame:
        """The contents of `cohort.csv`: the cohort's rows, their fingerprints and covariates."""
        rows = self.cohort.rows.assign(fingerprint=self.fingerprints)
        renamed = {name: f"{name} (covariate)" for name in rows}
        return rows.join(self.manifest.covariates.rename(columns=renamed))

    @cached_property
    def notes(self) -> tuple[str, ...]:
        """What the user should know about the data before trusting a result."""
        kinds = self.manifest.left_out_by_kind().items()
        return (*(Note(f"Left out {len(names):,}: {kind}") for kind, names in kinds), *self.remarks)

    @property
    def remarks(self) -> tuple[str, ...]:
        """The notes about what is in."""
        flags = self.pixels.notes if self.pixels else ()
        return (*self.manifest.notes, *flags, *self.cohort.notes, *self._samples.leaks)

    @cached_property
    def id(self) -> str:
        """The same for the same people, labels, sites and images, wherever they are stored."""
        return digest(sorted(self._samples.records))

    @cached_property
    def test_id(self) -> str:
        return digest(sorted(self._samples.records[row] for row in self.cohort.indices("test")))

    @cached_property
    def features_id(self) -> str | None:
        """Changes with any table value that the model reads, and not with the order of rows."""
        features = self.manifest.features
        if features.columns.empty:
            return None
        values = features.sort_index(axis=1).to_json(orient="records", lines=True).splitlines()
        return digest(sorted(zip(self._samples.records, values, strict=True)))

    @cached_property
    def key(self) -> str:
        """Changes with anything that training reads."""
        return digest(
            self._samples.key, self.cohort.clients, _hash(self.cohort.codes.astype("<i8"))
        )

    @cached_property
    def _samples(self) -> Samples:
        return Samples(self.manifest, self.pixels, self.fingerprints)


@dataclass
class Loader:
    """Loads many configurations, reading each source once and making each distinct split once."""

    _samples: dict[bytes, Samples] = field(default_factory=dict)
    _datasets: dict[tuple[bytes, SplitSettings], Dataset] = field(default_factory=dict)

    def load(self, config: Config) -> Dataset:
        backbone, settings = config.backbone, config.part(SplitSettings)
        inputs = (backbone.reads_table, bool(backbone.networks), config.withhold)
        source = msgspec.json.encode((config.data, config.task, inputs, config.views))
        if source not in self._samples:
            self._samples[source] = _decode(_read(config), config)
        if (source, settings) not in self._datasets:
            if len(self._datasets) == _SPLITS_KEPT:
                del self._datasets[next(iter(self._datasets))]
            samples = self._samples[source]
            cohort = split(samples.manifest, samples.fingerprints, settings, samples.people)
            self._datasets[source, settings] = _assemble(samples, cohort, config)
        return self._datasets[source, settings]


def load(config: Config) -> Dataset:
    """Read, decode and split the data of one configuration."""
    return Loader().load(config)


def build(
    manifest: Manifest,
    config: Config,
    split: Callable[[Manifest, Sequence[str], SplitSettings], Cohort] = split,
) -> Dataset:
    """Decode and split what a source has read."""
    samples = _decode(manifest, config)
    cohort = split(manifest, samples.fingerprints, config.part(SplitSettings))
    return _assemble(samples, cohort, config)


def restore(config: Config, stored: pd.DataFrame) -> Dataset:
    """The data with the roles and clients of a run's `cohort.csv`, whichever release drew them.

    Rows that the run did not have are left out. Compare `id` and `features_id` with the run's.
    """

    def as_stored(manifest: Manifest, fingerprints: Sequence[str], _: SplitSettings) -> Cohort:
        keys = ["subject", "site"]
        places = stored.drop_duplicates(keys).set_index(keys)[["role", "client"]]
        rows = manifest.rows.drop(columns="role").join(places, on=keys, how="inner")
        return Cohort(rows.sort_index(), tuple(sorted(set(stored["client"]))))

    return build(_read(config), config, as_stored)


def _read(config: Config) -> Manifest:
    return sources.read(config.data, task=config.task, features=config.backbone.reads_table)


def _decode(manifest: Manifest, config: Config) -> Samples:
    rows = manifest.rows
    if not config.backbone.reads_table and len(bare := rows.index[rows["image"] == ""]):
        if len(bare) == len(rows):
            raise DataError(
                f"{config.data.table or manifest.root} names no images, and "
                f"backbone={config.backbone.name} needs them. For a table alone, add backbone=mlp."
            )
        needs = f"backbone={config.backbone.name} needs one (multi_input and mlp do not)"
        raise DataError.listing(
            f"{config.data.table or manifest.root} does not suit these settings",
            [f"{manifest.name(row)}: has no image, and {needs}" for row in bare],
        )
    return Samples(manifest, *_images(manifest, config))


def _assemble(samples: Samples, cohort: Cohort, config: Config) -> Dataset:
    """Where the split left rows out, so does everything else."""
    if len(cohort.rows) < len(samples.fingerprints):
        samples = _decode(subset(samples.manifest, cohort.rows.index.to_numpy()), config)
        cohort = replace(cohort, rows=cohort.rows.reset_index(drop=True))
    if config.withhold:  # the fingerprints stay, so that runs remain comparable person by person
        remains = withhold(samples.manifest, samples.pixels, cohort, config)
        samples = Samples(*remains, samples.fingerprints)
    return Dataset.of(samples, cohort)


def _hash(array: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(array).tobytes()).hexdigest()


def _images(manifest: Manifest, config: Config) -> tuple[Pixels | None, tuple[str, ...]]:
    wanted, views = bool(config.backbone.networks), config.views
    if config.data.name == "demo":
        drawn = [demo.pixels(manifest, view) for view in views if wanted]
        return join(drawn, config.cache_dir) if drawn else None, demo.fingerprints(manifest)
    columns = manifest.path_columns
    try:
        if not wanted:
            return None, join_fingerprints([decode.fingerprints(own, views[0]) for own in columns])
        pixels = decode.load_images(columns, views)
    except DataError as error:
        raise DataError(_with_row_numbers(str(error), manifest)) from None
    return pixels, pixels.fingerprints


def _with_row_numbers(message: str, manifest: Manifest) -> str:
    """The decoder knows files only. It starts a line with each bad one's path."""
    rows = {
        str(path): number
        for paths in manifest.path_columns
        for path, number in zip(paths, manifest.row_numbers, strict=False)
    }
    lines = []
    for line in message.split("\n"):
        row = rows.get(line.strip().partition(": ")[0])
        lines.append(f"  row {row}: {line.strip()}" if row else line)
    return "\n".join(lines)
