"""A vertical job: the clinic's part, the imaging centre's, and what the server sets up.

The clinic is the job's one site. It calls the imaging centre through `Peers`, so the server sees
no ID, output or gradient.
"""

import shutil
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd

from fedad.config import Config
from fedad.console import say
from fedad.data import dataset as datasets
from fedad.data import sources
from fedad.data.cohort import Cohort
from fedad.data.dataset import Dataset, Samples
from fedad.data.manifest import Manifest
from fedad.data.people import loose_id
from fedad.data.pixels import rename_files
from fedad.data.splitting import SplitSettings, split_site, subset
from fedad.deploy import intersection, site_data
from fedad.deploy import messages as m
from fedad.deploy.backend import RemoteBackend
from fedad.deploy.job import DeployedJob, Refusal
from fedad.deploy.machine import MachineSettings
from fedad.deploy.peers import Peers
from fedad.deploy.site_job import SiteJob
from fedad.errors import DataError
from fedad.models import model_io, tensors
from fedad.models.network import Network
from fedad.models.settings import without_weights
from fedad.models.split import SplitModel
from fedad.models.tensors import Tensors
from fedad.models.vertical import VerticalModel, party_tensors
from fedad.notes import some
from fedad.seeds import digest
from fedad.training import requests
from fedad.training.hardware import Hardware
from fedad.training.recipe import Recipe
from fedad.training.sums import Sums, from_numbers
from fedad.vertical.clinic import Clinic
from fedad.vertical.imaging import ImagingCentre


class VerticalRemoteBackend(RemoteBackend):
    """It hands each party its starting weights, and never sees them again."""

    def build(self, request: requests.Build, model: SplitModel) -> None:
        start = tensors.of(model.network)
        self.sites.tell_imaging(
            m.BuildBranch(request.objective.width), party_tensors(start, clinic=False)
        )
        self.sites.total(request, party_tensors(start, clinic=True))


class ClinicJob(SiteJob):
    """Its data set is a row for each scan of the people whom the imaging centre has too."""

    site: Clinic

    def answer(self, request: requests.Request, tensors: Tensors) -> Sums:
        if isinstance(request, m.Match):
            return from_numbers({"sharing": self._match()})
        return super().answer(request, tensors)

    def answer_peer(self, site: str, request: m.PeerRequest, tensors: Tensors) -> m.Message:
        raise Refusal("a clinic answers no other site")

    def save(self, request: m.Save, beyond_cut: Tensors) -> m.Saved:
        with self._writing(folder := self._folder(self.run)):
            model_io.save_branch(folder, self.site.model.network, request.details, clinic=True)
        return super().save(request, beyond_cut)

    def _personal(self) -> Tensors:
        return {}

    def _match(self) -> bool:
        keys = _row_keys(site_data.read(self.config.data, self.name, self.config.task, "files"))
        found = intersection.find(keys, lambda q: self._ask(m.Match("everybody", True), q))
        say(f"Site {self.name} shares {len(found)} of its {keys.nunique()} IDs or scans.")
        # Sorted, since a table's own order can follow the labels.
        self.shared = sorted(found)
        self._ask(m.UseScans(self.shared), {})
        return bool(found)

    def _dataset(self, request: m.Load) -> Dataset:
        config = self.config
        manifest = site_data.read(config.data, self.name, config.task, "files")
        keys = _row_keys(manifest)
        keys = keys[keys.isin(self.shared)].sort_values(key=lambda own: own.astype(object))
        if len(torn := keys.index[keys.duplicated(keep=False)]):
            raise DataError(
                "It is unclear which scan each of these people's rows belongs to: "
                f"{some(manifest.rows['subject'][torn])}. Keep one row each with data.where, or "
                "name the imaging centre's files in data.columns.image."
            )
        if keys.tolist() != self.shared:
            raise DataError("The clinic's table has changed during the job.")
        self.scans: m.Scans = self.peers.call(
            str(self.job.imaging), m.DescribeScans(), {}, m.Scans
        )[0]
        manifest = subset(manifest, keys.index.to_numpy().repeat(self.scans.counts))
        names = [f"scan {number + 1}" for number in range(len(manifest.rows))]
        manifest = replace(manifest, rows=manifest.rows.assign(image=names), images=pd.DataFrame())
        samples = Samples(manifest, None, self.scans.fingerprints)
        # A stratified split would let the imaging centre guess labels from roles.
        settings = msgspec.structs.replace(config.part(SplitSettings), by_id=True)
        return Dataset.of(samples, split_site(manifest, samples.fingerprints, settings, self.name))

    def _connect(self, request: requests.Build, network: Network) -> None:
        self.site.connect(request, VerticalModel(network), self._ask, self.scans.slices)

    def _ask(self, request: m.PeerRequest, tensors: Tensors) -> Tensors:
        return self.peers.call(
            str(self.job.imaging), request, tensors, device=self.hardware.device
        )[1]


class ImagingJob:
    """What the imaging centre does for a job. The server gets nothing from it but an `Offer`."""

    def __init__(
        self,
        name: str,
        job: DeployedJob,
        config: Config,
        machine: MachineSettings,
        server: m.Channel,
        peers: Peers,
    ) -> None:
        self.name, self.job, self.hardware = name, job, Hardware.choose(config)
        self.config = msgspec.structs.replace(config, backbone=without_weights(config.backbone))
        self.manifest = sources.read(
            config.data, task=machine.task, features=False, partial=True, lacks="labels"
        )
        self.rows_by_key: dict[str, list[int]] = {}
        rows = self.manifest.rows
        _require_distinct(rows["subject"])
        for row, subject, image in rows.loc[rows["image"] != "", ["subject", "image"]].itertuples():
            for key in (loose_id(subject), f"{loose_id(subject)}/{image}"):
                self.rows_by_key.setdefault(key, []).append(row)
        self.shared: list[list[int]] | None = None
        self._matched = False

    def answer(self, request: requests.Request, tensors: Tensors) -> Sums:
        match request:
            case m.Load():
                self._load(request)
            case m.Open():
                self.folder = Path(self.config.output_dir) / f"{request.run}-at-{self.name}"
            case m.BuildBranch():
                self._build(request, tensors)
            case m.Close():
                shutil.rmtree(self.folder / "checkpoints", ignore_errors=True)
            case _:
                raise Refusal(f"an imaging centre does not answer {type(request).__name__}")
        return {}

    def save(self, request: m.Save, beyond_cut: Tensors) -> m.Saved:
        model_io.save_branch(self.folder, self.centre.network, {}, clinic=False)
        say(f"Site {self.name} keeps the image branch in {self.folder}")
        return m.Saved()

    def answer_peer(self, site: str, request: m.PeerRequest, tensors: Tensors) -> m.Message:
        match request:
            case m.Match() if not self._matched:
                self._matched = True
                return m.Plain(), intersection.answer(self.rows_by_key, tensors, named=True)
            case m.UseScans() if self.shared is None:
                self.shared = [self.rows_by_key[key] for key in request.keys]
                return m.Plain(), {}
            case m.Match() | m.UseScans():
                raise Refusal(f"{site} asked twice which people they share")
            case m.DescribeScans():
                return self._describe(), {}
        return m.Plain(), self.centre.answer(request, tensors)

    def _load(self, request: m.Load) -> None:
        assert self.shared
        self.hardware = Hardware(self.hardware.device, request.precision)
        self.hardware.tune()

        def unsplit(manifest: Manifest, *_: object) -> Cohort:
            return Cohort(manifest.rows.assign(role="train", client=self.name), (self.name,))

        scans = subset(self.manifest, np.concatenate(self.shared))
        self.dataset = datasets.build(scans, self.config, unsplit)
        say(f"Site {self.name} takes part with {len(scans.rows)} scans.")
        for note in self.dataset.pixels.notes if self.dataset.pixels else ():
            say(f"Site {self.name}: {note}")

    def _describe(self) -> m.Scans:
        """Hashes that show which scans are identical, and when any changes, but match no file."""
        pixels, files = self.dataset.pixels, self.dataset.fingerprints
        assert pixels and self.shared
        secret = digest(files, pixels.key)
        hidden = tuple(rename_files(own, lambda file: digest(secret, file)) for own in files)
        return m.Scans(tuple(map(len, self.shared)), hidden, pixels.array.shape[1])

    def _build(self, request: m.BuildBranch, start: Tensors) -> None:
        recipe, hardware = Recipe.of(self.config), self.hardware
        network = Network(recipe.model, request.outputs, table_width=1, pretrained=False)
        network.load_state_dict(start, strict=False)
        model = VerticalModel(network.run_on(hardware.device, hardware.dtype))
        self.centre = ImagingCentre(
            self.dataset,
            model,
            recipe,
            hardware,
            self.folder / "checkpoints",
            self.config.cache_dir,
        )


def _row_keys(manifest: Manifest) -> pd.Series:
    """What a clinic's row is matched by: its person and, if the table names it, its scan."""
    rows = manifest.rows
    _require_distinct(rows["subject"])
    people, named = rows["subject"].map(loose_id), rows["image"] != ""
    return (people + "/" + rows["image"])[named] if named.any() else people


def _require_distinct(subjects: pd.Series) -> None:
    ids = subjects.drop_duplicates()
    if len(alike := ids[ids.map(loose_id).duplicated(keep=False)]):
        raise DataError(
            "IDs are matched without case, separators or leading zeros, which leaves these the "
            f"same: {some(alike)}"
        )
