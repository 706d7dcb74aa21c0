"""Several images a row. The data is synthetic: the label is which of two pictures is brighter."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import fedad
from fedad.config import load
from fedad.data import dataset as datasets
from fedad.errors import ConfigError, DataError
from fedad.models.network import Network
from fedad.models.settings import ModelSettings
from fedad.prediction.gradcam import evidence
from fedad.simulation import Simulation
from fedad.training.driver import Driver
from fedad.training.recipe import Recipe

BOTH = "data.columns.image=[mri,pet]"
SMALL = ("backbone.weights=none", "image_size=32", "device=cpu", "precision=fp32", "clients=3")
FROZEN = ("backbone.freeze=stage4", "backbone.standardize=true", "augment.enabled=false")
RIDGE = ("backbone=resnet18", "agg=ridge", "backbone.pool=[stem]", *FROZEN, "split=none")


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """A square's brightness is a person's own level, plus the label in one picture only."""
    folder, random = tmp_path_factory.mktemp("two"), np.random.default_rng(0)
    rows = []
    for person in range(120):
        label, level = person % 2, random.uniform(50, 190)
        row = {"subject": f"p{person}", "label": "ab"[label], "age": random.normal()}
        for name, value in {"mri": level + 20 * label, "pet": level + 20 * (1 - label)}.items():
            pixels = random.normal(value, 2, (32, 32))
            pixels[:2], pixels[-2:] = 0, 255  # so that scaling keeps the level
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{name}{person}.png")
            row[name] = f"{name}{person}.png"
        rows.append(row)
    frame = pd.DataFrame(rows)
    frame.to_csv(folder / "whole.csv", index=False)
    frame.loc[::7, "pet"] = ""
    frame.loc[3::14, "mri"] = ""
    frame.to_csv(folder / "gaps.csv", index=False)
    frame[:30].to_csv(folder / "few.csv", index=False)
    return lambda name: folder / f"{name}.csv"


def settings(path, *more):
    words = ("data=table", f"data.table={path}", BOTH, *SMALL, *more)
    return list({word.partition("=")[0]: word for word in words}.values())


def driver(path, *more):
    config = load(settings(path, *more))
    simulation = Simulation(config, datasets.load(config))
    recipe, hardware = Recipe.of(config), simulation.hardware()
    _, backend = next(simulation.backends(recipe, hardware))
    return Driver(recipe, simulation.objective, backend, hardware)


def edited(path, tmp_path, edit):
    frame = pd.read_csv(path, keep_default_na=False)
    edit(frame)
    frame.to_csv(tmp_path / "edited.csv", index=False)
    return tmp_path / "edited.csv", f"data.root={path.parent}"


@pytest.fixture(scope="module")
def run(table, tmp_path_factory):
    return fedad.train(*settings(table("gaps"), *RIDGE), output_dir=tmp_path_factory.mktemp("r"))


def test_a_label_that_needs_both_images_is_learned_only_from_both(table, tmp_path):
    def auc(columns):
        words = settings(table("whole"), *RIDGE, f"data.columns.image={columns}")
        return fedad.train(*words, output_dir=tmp_path).result["test"]["auc"]

    assert auc("[mri,pet]") > 0.97
    assert max(auc("mri"), auc("pet")) < 0.85


def test_a_list_of_one_is_the_plain_setting():
    plain = load(["data=table", "view=coronal", "data.columns.image=mri"])
    assert load(["data=table", "view=[coronal]", "data.columns.image=[mri]"]) == plain
    both = load(
        [], {"data": "table", "view": ["axial", "coronal"], "data.columns.image": ["a", "b"]}
    )
    assert both.image_names == ("a_axial", "a_coronal", "b_axial", "b_coronal")


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("view=[axial,axial]", "twice"),
        ("view=[axial,volume]", "view must be"),
        ("view=[axial,coronal]", "flat pictures"),
        ("data.columns.image=[mri,MRI]", "twice"),
        ("data.columns.image=[mri,ct]", "'ct'"),
    ],
)
def test_bad_lists_are_refused(table, word, message):
    with pytest.raises((ConfigError, DataError), match=message):
        datasets.load(load(settings(table("few"), word)))


@pytest.mark.parametrize(
    "options",
    [
        [],
        [
            "preprocess.colour=true",
            "backbone.grid=2",
            "backbone.mirror=true",
            "backbone.pool=[stage1]",
        ],
    ],
)
def test_each_image_has_its_own_stretch_and_a_missing_one_adds_nothing(options):
    words = ["backbone=resnet18", "backbone.both_polarities=true", "split=none", *SMALL, *options]
    one, two = (
        Network(ModelSettings.of(load([*words, view])), 2).eval()
        for view in ("view=axial", "view=[axial,coronal]")
    )
    first, second, other = torch.rand(3, 4, *one.settings.image_shape)
    batch = {"image": torch.cat([first, second], dim=1)}
    alone = [one.image_signals({"image": image})["features"] for image in (first, second)]
    torch.testing.assert_close(two.image_signals(batch)["features"], torch.cat(alone, dim=1))

    gap = {"has_image": torch.tensor([[1.0, 0.0]] * 4)}
    changed = {"image": torch.cat([first, other], dim=1)}
    assert torch.equal(two(batch | gap), two(changed | gap))
    assert not torch.equal(two(batch), two(changed))
    heat = sum(evidence(two, batch | gap, sign * torch.tensor([1.0, -1.0])) for sign in (1, -1))
    assert heat.shape == (4, 2, 32, 32)
    assert heat[:, 0].any() and not heat[:, 1].any()


def test_statistics_come_from_real_images_only(table):
    loop = driver(table("gaps"), *RIDGE)
    site = loop.backend.site
    pixels, rows = site.dataset.pixels, site.training_rows
    assert pixels.array.max(axis=(3, 4)).min() > 0  # BatchNorm is shown no blank
    features = site.inputs.features[rows, 0].reshape(len(rows), 2, -1)
    means = [features[pixels.present[rows, i], i].mean(axis=0) for i in range(2)]
    np.testing.assert_allclose(loop.model.network.head.center, np.concatenate(means), atol=1e-5)


@pytest.mark.parametrize("cut", [["split=stage2"], ["split=stage1", "u_shaped=true"]])
@pytest.mark.parametrize("frozen", [[], ["backbone.freeze=stage1", "augment.enabled=false"]])
def test_split_equals_unsplit(table, tmp_path, cut, frozen):
    def weights(*more):
        words = ("backbone=resnet18", "clip=null", f"output_dir={tmp_path}", "clients=2", *frozen)
        loop = driver(table("few"), *words, *more)
        return loop.advance(loop.start()).weights

    torch.testing.assert_close(weights(*cut), weights("split=none"))


def test_an_identical_image_in_any_column_joins_two_people(table, tmp_path):
    def edit(frame):
        frame.loc[1, "pet"] = frame.loc[2, "mri"]

    path, root = edited(table("few"), tmp_path, edit)
    for backbone in ("resnet18", "mlp"):
        config = load(settings(path, root, f"backbone={backbone}", "data.features=[age]"))
        assert any("p1 = p2" in note for note in datasets.load(config).notes)


def test_one_file_in_two_columns_is_refused(table, tmp_path):
    def edit(frame):
        frame.loc[1, "pet"] = frame.loc[1, "mri"]

    with pytest.raises(DataError, match="row 3: names one file in two"):
        datasets.load(load(settings(*edited(table("few"), tmp_path, edit))))


def test_predictions_repeat_the_runs_and_know_people_by_either_image(run, table, tmp_path):
    found = fedad.predict(run, table("gaps")).set_index("subject")
    stored = run.predictions.set_index("subject")
    np.testing.assert_allclose(found.loc[stored.index, "p_b"], stored["p_b"], atol=1e-4)
    assert found.loc[["p0", "p3", "p1"], "missing"].tolist() == ["pet", "mri", ""]

    trained = run.cohort.query("role == 'train' and subject in ['p1', 'p2', 'p4', 'p5']")
    pet = table("gaps").with_name(f"pet{trained['subject'].iloc[0][1:]}.png")
    pd.DataFrame({"subject": ["new"], "mri": "", "pet": pet}).to_csv(
        tmp_path / "n.csv", index=False
    )
    again = fedad.predict(run, tmp_path / "n.csv", gradcam=tmp_path / "maps")
    assert again["trained_on"].tolist() == ["yes"]
    assert Image.open(again["gradcam"][0]).width == 320  # only the image that it has
    with pytest.raises(ConfigError, match=r"several images a row.*mri, pet"):
        fedad.predict(run, pet)


def test_a_cohort_with_only_some_of_the_images_is_evaluated(run, table, tmp_path):
    words = ("data.columns.image=mri", f"data.table={table('whole')}")
    scored = fedad.evaluate(run, *words, output_dir=tmp_path)
    alone = scored.predictions.set_index("subject")["p_b"]
    stored = run.predictions.set_index("subject")["p_b"]
    without_pet = [name for name in alone.index if int(name[1:]) % 7 == 0]
    assert without_pet
    np.testing.assert_allclose(alone[without_pet], stored[without_pet], atol=1e-4)


def test_the_cost_of_a_cut_doubles_with_a_second_view(tmp_path):
    def flops(view):
        words = ("backbone=resnet10t", "data.people=30", *SMALL, view, f"output_dir={tmp_path}")
        return fedad.cuts(*words).table["client_flops_per_sample"]

    np.testing.assert_allclose(flops("view=[axial,coronal]"), 2 * flops("view=axial"), rtol=1e-3)


def test_a_warm_start_knows_people_by_either_image(run, table, tmp_path):
    def edit(frame):
        frame["subject"] = "other-" + frame["subject"]

    path, root = edited(table("whole"), tmp_path, edit)
    words = settings(path, root, *RIDGE, "data.columns.image=pet")
    with pytest.raises(DataError, match="would make the scores too high"):
        start = f"backbone.weights={run.path / 'model.safetensors'}"
        fedad.train(*(start if "weights" in w else w for w in words), output_dir=tmp_path)


def test_exported_slices_are_the_same_data(table, tmp_path):
    first = fedad.prepare(*settings(table("few")), output=tmp_path / "out", export=True)
    assert len(first.sheets) == 2
    for name in ("slices.csv", "manifest.csv"):
        again = datasets.load(load(settings(first.path / name))).pixels
        assert np.array_equal(again.present, first.dataset.pixels.present)
        np.testing.assert_allclose(again.array, first.dataset.pixels.array, atol=0.005)


def test_views_of_a_volume_are_those_that_each_gives_alone():
    def pixels(view):
        words = ["data.people=12", "image_size=32", "preprocess.slices=2", "clients=1", view]
        return datasets.load(load(words)).pixels.array

    alone = [pixels("view=axial"), pixels("view=coronal")]
    assert np.array_equal(pixels("view=[axial,coronal]"), np.stack(alone, axis=2))
