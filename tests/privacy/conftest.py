"""A small synthetic cohort with pictures, and a way to train on changed copies of it."""

import itertools
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fedad import pipeline
from fedad.config import load

TABLE = ["data=table", "data.features=[age,dose,smoker,sex]", "backbone=mlp", "partition=site"]
IMAGES = ["backbone=multi_input", "backbone.networks=[resnet10t]", "backbone.weights=none"]


@dataclass
class Study:
    root: Path
    rows: pd.DataFrame
    numbers = itertools.count()

    def config(self, *settings, rows=None, images=False):
        folder = self.root / str(next(self.numbers))
        table = folder.with_suffix(".csv")
        (self.rows if rows is None else rows).to_csv(table, index=False)
        model = [*TABLE[:2], TABLE[3], *IMAGES, "image_size=32"] if images else TABLE
        own = [f"data.table={table}", f"output_dir={folder}", "device=cpu"]
        words = [*model, *own, "rounds=2", "privacy.epsilon=3", *settings]
        return load(list({word.partition("=")[0]: word for word in words}.values()))

    def train(self, *settings, **options):
        return pipeline.run(self.config(*settings, **options))


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    root, random, people = tmp_path_factory.mktemp("study"), np.random.default_rng(0), 48
    for number in range(people + 60):
        pixels = random.integers(0, 255, (32, 32), np.uint8)
        Image.fromarray(pixels).save(root / f"{number}.png")
    person = np.r_[np.arange(people), 0, 0, 1]
    rows = pd.DataFrame(
        {
            "subject": [f"p{number}" for number in person],
            "image": [f"{number}.png" for number in range(len(person))],
            "site": np.where(person % 3, "north", "south"),
            "label": np.where(person % 2, "ill", "well"),
            "age": random.normal(60 + 10 * (person % 2), 5).round(1),
            "dose": np.where(person % 5, random.exponential(0.01, len(person)), np.nan),
            "smoker": person // 2 % 2,
            "sex": np.where(person % 4 < 2, "F", "M"),
            "score": random.normal(25, 3, len(person)).round(),
            "event": person % 2,
            "days": 10 + person * 7,
        }
    )
    return Study(root, rows)
