"""A source lists the scans as a DataFrame. fedad checks it, and decodes and splits the images."""

import json
from pathlib import Path

import pandas as pd


def sidecars(root: Path, min_quality: int = 0) -> pd.DataFrame:
    """Reads ROOT/HOSPITAL/NAME.png, where NAME.json has its patient, diagnosis and quality."""
    rows = []
    for image in sorted(root.glob("*/*.png")):
        about = json.loads(image.with_suffix(".json").read_text())
        if about["quality"] >= min_quality:
            row = {"subject": about["patient"], "label": about["diagnosis"]}
            rows.append(row | {"image": str(image.relative_to(root)), "site": image.parent.name})
    return pd.DataFrame(rows)
