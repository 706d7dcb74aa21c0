import numpy as np
import pandas as pd
import pytest
from PIL import Image


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Settings for a round that takes a fraction of a second."""
    return [
        "backbone=resnet18",
        "backbone.networks=[resnet10t]",
        "backbone.weights=none",
        "image_size=32",
        "data.people=12",
        "clients=2",
        "batch_size=4",
        "rounds=1",
        "precision=fp32",
        "device=cpu",
        f"output_dir={tmp_path_factory.mktemp('runs')}",
    ]


@pytest.fixture(scope="session")
def write_scans():
    """Write a table of people who each have their own smooth picture, and give its settings."""

    def write(folder, people, scans=1, pictured=lambda person: True):
        random, rows = np.random.default_rng(0), []
        for person in range(people):
            face, marks = random.uniform(20, 235, (4, 4)), random.normal(size=6)
            for scan in range(scans):
                name = f"{person}-{scan}.png" if pictured(person) else ""
                if name:
                    coarse = Image.fromarray(np.uint8(face + random.uniform(-8, 8, face.shape)))
                    coarse.resize((32, 32), Image.Resampling.BICUBIC).save(folder / name)
                site, label = "AB"[person % 2], "xy"[person // 2 % 2]
                rows.append((name, f"p#{person}", site, label, *marks))
        names = ["image", "subject", "site", "label", *"abcdef"]
        pd.DataFrame(rows, columns=names).to_csv(folder / "scans.csv", index=False)
        table = ["data=table", f"data.table={folder / 'scans.csv'}"]
        return [*table, "data.people=null", "data.features=[a,b,c,d,e,f]"]

    return write
