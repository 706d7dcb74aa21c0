"""Two hospitals with their own folders, and the same people pooled for the simulator."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from fedad import pipeline
from fedad.config import load
from fedad.deploy.coordinator import Coordinator
from fedad.deploy.job import Job, configure
from fedad.deploy.local import Local, Policy
from fedad.deploy.site import Site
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
CONSENT = Policy("stem", labels=True)


@dataclass(frozen=True)
class Hospitals:
    root: Path
    data = DATA
    small = SMALL

    def table(self, site):
        return self.root / site / "scans.csv"

    def rows(self, site):
        return pd.read_csv(self.table(site))

    def simulate(self, folder, *settings):
        pooled = [f"data.table={self.root / 'pooled.csv'}", f"output_dir={folder}"]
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
        if site != "east":
            pooled.append(table.assign(site=site, image=site + "/" + table["image"]))
    pd.concat(pooled).to_csv(root / "pooled.csv", index=False)
    return Hospitals(root)


@dataclass
class Consortium:
    """The real server and site objects, joined by function calls in place of FLARE."""

    hospitals: Hospitals
    folder: Path
    sites: tuple = ("north", "south")
    policy: Policy = CONSENT
    own: dict = field(default_factory=dict)  # each site's extra settings
    sent: list = field(default_factory=list)  # (site, frame), for all that leaves a site
    received: list = field(default_factory=list)

    def tamper(self, site, frame):
        """Tests replace this, to change or lose what a site sends."""
        return frame

    def run(self, *settings, quorum=None):
        job = Job.of(configure([*SMALL, *settings]), self.sites, quorum, 60)
        channels = {}
        server = Local.typed([f"output_dir={self.folder / 'server'}", "device=cpu"], None)
        coordinator = Coordinator(job, server, channels)
        for name in self.sites:
            typed = [*DATA, f"data.table={self.hospitals.table(name)}", "device=cpu"]
            typed += [f"output_dir={self.folder / name}", *self.own.get(name, ())]
            exchange = partial(self._exchange, coordinator, name)
            site = Site(name, Local.typed(typed, self.policy), exchange)
            channels[name] = partial(self._ask, site)
        return coordinator.run()

    def _ask(self, site, frame):
        self.received.append((site.name, frame))
        return self._leave(site.name, site.answer(frame))

    def _exchange(self, coordinator, name, frame):
        return coordinator.exchange(name, self._leave(name, frame))

    def _leave(self, name, frame):
        self.sent.append((name, frame))
        return self.tamper(name, frame)


@pytest.fixture
def consortium(hospitals, tmp_path):
    return Consortium(hospitals, tmp_path)


@pytest.fixture(scope="session")
def assert_same_run():
    def compare(deployed, simulated):
        models = [
            {path.name: tensors.read(path) for path in run.path.rglob("*.safetensors")}
            for run in (deployed, simulated)
        ]
        assert models[0].keys() == models[1].keys()
        assert "model.safetensors" in models[0]
        for name, (weights, details) in models[0].items():
            torch.testing.assert_close(weights, models[1][name][0], rtol=1e-4, atol=1e-6)
            assert details == models[1][name][1]
        for column in ("train_loss", "val_loss", "val_accuracy", "bytes_sent"):
            expected = pytest.approx(simulated.history[column].tolist(), rel=1e-4)
            assert deployed.history[column].tolist() == expected
        for key in ("confusion", "best_round", "classes", "majority"):
            assert deployed.result[key] == simulated.result[key]

    return compare
