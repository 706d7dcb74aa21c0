import numpy as np
import pandas as pd
import pytest
from PIL import Image

import fedad

PEOPLE = 40


@pytest.fixture(scope="package")
def study(tmp_path_factory):
    """Two sites. Ill people are older and have a bright square in the top left corner."""
    folder, random = tmp_path_factory.mktemp("study"), np.random.default_rng(0)
    rows = []
    for number in range(PEOPLE):
        ill = number % 2
        pixels = random.integers(0, 120, (64, 64), dtype=np.uint8)
        pixels[2:22, 2:22] += np.uint8(130 * ill)
        pixels[-1] = 255  # or scaling would darken the rest of an ill person's picture
        Image.fromarray(pixels).save(folder / f"scan{number}.png")
        rows.append(
            {
                "image": f"scan{number}.png",
                "subject": f"P{number:03}",
                "label": ["CN", "AD"][ill],
                "site": "north" if number < PEOPLE / 2 else "south",
                "age": 60 + 10 * ill + random.integers(9),
                "sex": random.choice(["F", "M"]),
            }
        )
    pd.DataFrame(rows).to_csv(folder / "scans.csv", index=False)
    return folder


@pytest.fixture(scope="package")
def train(study, tmp_path_factory):
    """Repeated calls return the stored run."""
    output = tmp_path_factory.mktemp("runs")

    def run(backbone, *overrides):
        return fedad.train(
            *("data=table", f"data.table={study / 'scans.csv'}", "data.features=[age,sex]"),
            *(f"backbone={backbone}", "backbone.weights=none", "backbone.freeze=stage4"),
            *("backbone.standardize=true", "backbone.pool=[stage1]", "augment.enabled=false"),
            *("partition=site", "split=none", "image_size=64", "rounds=2", "lr=0.01"),
            *("precision=fp32", "device=cpu", f"output_dir={output}", *overrides),
        )

    return run
