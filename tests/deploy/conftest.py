"""Two hospitals with their own folders, and the same people pooled for the simulator."""

import json
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from msgspec.structs import replace
from PIL import Image
from safetensors.torch import load as load_tensors

from fedad import pipeline
from fedad.config import load
from fedad.deploy.job import DeployedJob, configure
from fedad.deploy.kit import Kit
from fedad.deploy.machine import Consent, MachineSettings
from fedad.models import tensors

# South has nobody with MCI, and east is used only where three sites are needed.
LABELS = {"north": ["CN", "MCI", "AD"], "south": ["CN", "AD"], "east": ["CN", "MCI", "AD"]}
PEOPLE = {"north": 36, "south": 30, "east": 30}
DATA = ["data=table", "data.features=[age,sex]"]
SMALL = [
    *DATA,
    *("backbone=multi_input", "backbone.networks=[resnet10t]", "backbone.weights=none"),
    *("image_size=32", "batch_size=16", "rounds=2", "precision=fp32", "device=cpu"),
]
CONSENT = Consent(unmasked=True, cut="stem", labels=True)


@dataclass(frozen=True)
class Hospitals:
    root: Path
    data = DATA
    small = SMALL

    def table(self, site):
        return self.root / site / "scans.csv"

    def rows(self, site):
        return pd.read_csv(self.table(site))

    def simulate(self, folder, *settings, table="pooled.csv"):
        pooled = [f"data.table={self.root / table}", f"output_dir={folder}"]
        return pipeline.run(load([*SMALL, "partition=site", *pooled, *settings]))


@pytest.fixture(scope="session")
def hospitals(tmp_path_factory):
    root, random, pooled = tmp_path_factory.mktemp("hospitals"), np.random.default_rng(0), []
    for site, people in PEOPLE.items():
        (root / site).mkdir()
        rows = []
        for number in range(people):
            grade = number % len(LABELS[site])
            for visit in range(1 + (number % 7 == 0)):
                image = f"picture-{site}-{number}-{visit}.png"
                pixels = random.integers(0, 120, (32, 32))
                pixels[: 8 * (grade + 1)] += 120
                Image.fromarray(pixels.astype(np.uint8)).save(root / site / image)
                age = round(60 + 8 * grade + random.normal(0, 3), 4)
                subject, sex = f"PATIENT-{site}-{number:03}", "FM"[number // 3 % 2]
                rows.append((image, subject, LABELS[site][grade], age, sex))
        table = pd.DataFrame(rows, columns=["image", "subject", "label", "age", "sex"])
        table.to_csv(root / site / "scans.csv", index=False)
        pooled.append(table.assign(site=site, image=site + "/" + table["image"]))
    pd.concat(pooled[:2]).to_csv(root / "pooled.csv", index=False)
    pd.concat(pooled).to_csv(root / "three.csv", index=False)
    return Hospitals(root)


@pytest.fixture(scope="session")
def site_kits(tmp_path_factory):
    pytest.importorskip("nvflare")
    from fedad.deploy.provision import provision

    folder = tmp_path_factory.mktemp("kits")
    provision(folder, "localhost", 8002, list(PEOPLE))
    return {site: Kit.open(folder / site, "site") for site in PEOPLE}


@dataclass
class Consortium:
    """The real server and site objects, joined by function calls in place of FLARE."""

    hospitals: Hospitals
    kits: dict
    folder: Path
    sites: tuple = ("north", "south")
    members: tuple | None = None  # the sites that the kits list, if not just `sites`
    consent: Consent = CONSENT
    consents: dict = field(default_factory=dict)  # the sites that differ, and "server"
    unmasked: bool = False
    own: dict = field(default_factory=dict)  # each site's extra settings
    sent: list = field(default_factory=list)  # (site, frame), for all that leaves a site
    received: list = field(default_factory=list)

    def tamper(self, site, frame):
        """Tests replace this, to change or lose what a site sends."""
        return frame

    def relay(self, site, frame):
        """Tests replace this, to change what a site is sent."""
        return frame

    def job(self, *settings, quorum=None):
        return DeployedJob.of(configure([*SMALL, *settings]), self.sites, quorum, 60, self.unmasked)

    def run(self, *settings, quorum=None, job=None):
        from fedad.deploy.endpoint import SiteEndpoint
        from fedad.deploy.federation import Deployment

        def machine(name, *typed):
            typed = [f"output_dir={self.folder / name}", "device=cpu", *typed]
            consent = self.consents.get(name, self.consent)
            return MachineSettings.typed(typed, consent, site=name != "server")

        channels = {}
        server = Deployment(job or self.job(*settings, quorum=quorum), machine("server"), channels)
        for name in self.sites:
            kit = self.kits[name]
            kit = Kit(kit.path, replace(kit.card, sites=self.members or self.sites))
            data = [*DATA, f"data.table={self.hospitals.table(name)}", *self.own.get(name, ())]
            site = SiteEndpoint(kit, machine(name, *data), partial(self._exchange, server, name))
            channels[name] = partial(self._ask, site)
        return server.run()

    def requests(self, kind):
        """The requests of a kind that sites have received, each with its tensors."""
        calls = (_opened(frame) for _, frame in self.received)
        return [(call["request"], t) for call, t in calls if call["request"]["type"] == kind]

    def answers(self, kind=None, site=None):
        """The messages that have left the sites, each with its tensors."""
        found = [_opened(frame) for sender, frame in self.sent if site in (None, sender)]
        return [message for message in found if kind in (None, message[0]["type"])]

    def _ask(self, site, frame):
        self.received.append((site.name, frame))
        return self._leave(site.name, site.answer(self.relay(site.name, frame)))

    def _exchange(self, server, name, frame):
        return server.exchange(name, self._leave(name, frame))

    def _leave(self, name, frame):
        self.sent.append((name, frame))
        return self.tamper(name, frame)


def _opened(frame):
    header, _, body = frame.partition(b"\n")
    return json.loads(header), load_tensors(body)


@pytest.fixture
def consortium(hospitals, site_kits, tmp_path):
    return Consortium(hospitals, site_kits, tmp_path)


@pytest.fixture(scope="session")
def assert_same_run():
    def compare(deployed, simulated, sites=None, rtol=1e-4, atol=1e-6):
        """The personal models, if there are any, are somewhere below the folder `sites`."""
        files = [*deployed.model_files, *(sites.glob("*/*-at-*/clients/*") if sites else ())]
        models = [
            {path.name: tensors.read(path) for path in paths}
            for paths in (files, simulated.model_files)
        ]
        assert models[0].keys() == models[1].keys()
        assert deployed.model_files == [deployed.path / "model.safetensors"]
        for name, (weights, details) in models[0].items():
            expected, described = models[1][name]
            if described.pop("frozen", None):  # a simulation only refers to its frozen layers
                weights = {name: weights[name] for name in expected}
            torch.testing.assert_close(weights, expected, rtol=rtol, atol=atol)
            same = _rounded if deployed.result["masked"] else dict
            assert same(details) == same(described)
        for column in ("train_loss", "val_loss", "val_accuracy", "bytes_sent"):
            expected = pytest.approx(simulated.history[column].tolist(), rel=1e-4, nan_ok=True)
            assert deployed.history[column].tolist() == expected
        for key in ("confusion", "best_round", "classes", "majority"):
            assert deployed.result[key] == simulated.result[key]

    return compare


def _rounded(details):
    """An exact sum of three numbers can differ in the last bit from one added in turn."""
    return json.loads(json.dumps(details), parse_float=lambda text: f"{float(text):.11e}")
