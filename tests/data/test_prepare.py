import json
import os

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import fedad
from fedad.errors import ConfigError


@pytest.fixture
def prepare(tmp_path):
    """Prepares twelve colour pictures into tmp_path/out."""
    random, rows = np.random.default_rng(0), ["image,subject,label"]
    for number in range(12):
        values = random.integers(0, 255, (9, 9, 3), np.uint8)
        Image.fromarray(values).save(tmp_path / f"{number}.png")
        rows.append(f"{number}.png,p{number},{'ab'[number % 2]}")
    (tmp_path / "t.csv").write_text("\n".join(rows))
    settings = ["data=table", f"data.table={tmp_path / 't.csv'}", "image_size=32", "clients=1"]
    return lambda *more, **options: (
        fedad.prepare(*settings, *more, output=tmp_path / "out", **options).path
    )


def test_every_file_that_a_note_is_about_is_listed(prepare):
    notes = pd.read_csv(prepare() / "notes.csv")
    assert notes["note"].str.startswith("Colour").sum() == 12


def test_the_users_files_among_the_exported_ones_stay(prepare):
    folder = prepare(export=True)
    edited, mine = next(folder.glob("slices/a/*")), folder / "sheets/mine.png"
    for file in (edited, mine):
        file.write_text("mine")
    prepare("seed=5", "image_size=48")
    assert list(folder.glob("slices/*/*")) == [edited]
    assert edited.read_text() == mine.read_text() == "mine"


@pytest.mark.parametrize("release", ["this", "0.1.0"])
@pytest.mark.parametrize("edited", [False, True])
def test_an_earlier_output_is_replaced_unless_it_was_edited(prepare, release, edited):
    folder = prepare(export=True)
    if release == "0.1.0":
        for name in (".fedad-prepare.json", "notes.csv"):
            (folder / name).unlink()
        (folder / "prepared.json").write_text(json.dumps({"format": 1, "key": "0"}))
        for file in folder.rglob("*"):
            os.utime(file, (0, 0))
    if edited:
        (folder / "manifest.csv").write_text("mine")
        with pytest.raises(ConfigError, match=r"manifest\.csv"):
            prepare("image_size=48")
        assert (folder / "manifest.csv").read_text() == "mine"
    else:
        prepare("image_size=48")
        names = {file.name for file in folder.glob("[!.]*")}
        assert names == {"manifest.csv", "left_out.csv", "notes.csv", "sheets"}
