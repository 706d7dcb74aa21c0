import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from fedad.config import load
from fedad.data import demo
from fedad.data.decode import load_pixels
from fedad.data.demo import subjects, views
from fedad.errors import ConfigError, DataError

FIRST = "synthetic-00001_visit-1"


def draw(*overrides):
    config = load(["data.people=2", *overrides])
    return demo.pixels(demo.manifest(config.data), config)


@pytest.fixture(scope="module")
def manifest():
    return demo.manifest(load([]).data)


def test_the_default_cohort_has_the_paper_s_scans(manifest):
    rows = manifest.rows
    assert manifest.synthetic
    assert rows["label"].value_counts().to_dict() == {"MCI": 267, "CN": 182, "AD": 99}
    assert set(rows.groupby("subject").size()) == {1, 2, 3, 4}
    assert (pd.crosstab(rows["site"], rows["label"]) > 10).to_numpy().sum() == 9
    assert all(name.startswith("synthetic") for name in rows[["image", "subject", "site"]].stack())
    assert len(set(demo.fingerprints(manifest))) == 548


def test_the_table_carries_some_signal(manifest):
    table = manifest.features.assign(sex=manifest.features["sex"] == "F")
    means = table.groupby(manifest.rows["label"]).mean()
    assert 1 < means.at["AD", "age"] - means.at["CN", "age"] < 8
    assert means.at["CN", "apoe4"] < means.at["MCI", "apoe4"] < means.at["AD", "apoe4"]
    assert means.at["CN", "sex"] > means.at["MCI", "sex"]


@pytest.mark.parametrize("people", [30, 600])
def test_any_size_keeps_the_same_people_and_proportions_whatever_the_seed(manifest, people):
    rows = demo.manifest(load([f"data.people={people}", "seed=5"]).data).rows
    assert rows["subject"].nunique() == people
    assert rows[:548].equals(manifest.rows[: len(rows)])
    counts = rows.drop_duplicates("subject")["label"].value_counts()[["CN", "MCI", "AD"]]
    assert abs(counts - np.array([90, 120, 50]) * people / 260).max() <= 1


def test_classes_and_features_are_chosen_in_order():
    chosen = ["data.classes=[ad,CN]", "data.features=[APOE4,age]", "data.categorical=[apoe4]"]
    manifest = demo.manifest(load(chosen).data)
    assert manifest.classes == ("AD", "CN")
    assert (len(manifest.rows), len(manifest.left_out)) == (281, 267)
    assert list(manifest.features) == ["APOE4", "age"]
    assert set(manifest.features["APOE4"]) == {"0", "1", "2"}


@pytest.mark.parametrize("view", ["axial", "coronal", "sagittal"])
def test_atrophy_shows_in_every_view_and_the_groups_overlap(manifest, view):
    config = load([f"view={view}", "image_size=64"])
    first = manifest.rows.drop_duplicates("subject").groupby("label").head(20)
    centres = np.stack(
        [views.row(subjects.scan(image), config)[0, 22:42, 22:42] for image in first["image"]]
    )
    dark = centres < 0.5 * np.quantile(centres, 0.9, axis=(1, 2), keepdims=True)
    fluid = pd.Series(dark.mean(axis=(1, 2))).groupby(first["label"].to_numpy())
    assert fluid.mean()["CN"] < fluid.mean()["MCI"] < fluid.mean()["AD"]
    assert fluid.max()["CN"] > fluid.min()["MCI"]
    assert fluid.max()["MCI"] > fluid.min()["AD"]


def test_a_person_looks_like_themselves_at_the_next_visit():
    config = load(["data.people=30", "image_size=48"])
    manifest = demo.manifest(config.data)
    likeness = np.corrcoef(demo.pixels(manifest, config).array.reshape(len(manifest.rows), -1))
    np.fill_diagonal(likeness, 0)
    people = manifest.rows["subject"]
    recognised = people.to_numpy()[likeness.argmax(axis=1)] == people
    assert recognised[people.duplicated(keep=False)].mean() > 0.8
    assert likeness.max() < 0.999


@pytest.mark.parametrize(
    "settings",
    [
        ["view=axial", "preprocess.slices=3", "preprocess.position=-10"],
        ["view=coronal", "preprocess.field_of_view=120", "preprocess.intensity=minmax"],
        ["view=sagittal", "image_size=40"],
        ["view=volume"],
    ],
    ids=" ".join,
)
def test_drawn_pixels_equal_those_read_from_the_saved_volume(settings, tmp_path):
    settings = [*settings, "preprocess.centre=grid"]
    demo.volume(FIRST).to_filename(tmp_path / "head.nii")
    read = load_pixels([tmp_path / "head.nii"], load(settings)).array[0]
    drawn = draw(*settings).array[0]
    assert (drawn.shape, drawn.dtype) == (read.shape, read.dtype)
    # A volume is moved by five planes, which the saved file does not reach.
    within = np.s_[..., :-5] if "view=volume" in settings else np.s_[...]
    assert abs(drawn - read)[within].max() < 0.02


def test_the_cache_key_follows_the_pixels_and_not_the_seed():
    changes = ["view=coronal", "image_size=64", "preprocess.position=4", "data.people=3"]
    assert len({draw().key, *(draw(change).key for change in changes)}) == 5
    assert draw("seed=1").key == draw().key


def test_a_warm_start_imports_no_imaging_library():
    draw()
    code = (
        "import sys; from fedad.config import load; from fedad.data import cohort, demo, features;"
        "config = load(['data.people=2']); demo.pixels(demo.manifest(config.data), config);"
        "print(*{'nilearn', 'scipy', 'nibabel', 'sklearn'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


@pytest.mark.parametrize(
    "setting",
    [
        "data.table=mine.csv",
        "data.root=mine",
        "data.columns.label=diagnosis",
        "data.people=null",
        "data.people=50001",
        "data.classes=[CN,EMCI]",
        "data.classes=[CN]",
        "data.classes=[CN,AD,cn]",
        "data.features=[mmse]",
        "preprocess.register=true",
        "preprocess.slicer=med2image",
        "preprocess.orientation=LAS",
        "preprocess.position=300",
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(setting):
    with pytest.raises(ConfigError, match=setting.partition("=")[0]):
        draw(setting)


@pytest.mark.parametrize("image", ["scan.nii", "synthetic-00000_visit-1", FIRST[:-1] + "9"])
def test_an_unknown_image_is_refused(image):
    with pytest.raises(DataError, match="has no image"):
        demo.volume(image)
