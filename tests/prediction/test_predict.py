import io
import shutil

import nibabel
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import fedad
from fedad import cli
from fedad.config import load
from fedad.data.train_overlap import SeenPeople
from fedad.errors import ConfigError, DataError
from fedad.models.network import Network
from fedad.models.settings import ModelSettings
from fedad.prediction.cases import Cases, read_cases
from fedad.prediction.gradcam import evidence
from fedad.prediction.train_overlap import recognise

VERDICTS = {"train": "yes", "val": "validation", "test": "no"}


def lead(network, target):
    return torch.eye(network.outputs)[target] - 1 / network.outputs


@pytest.fixture(scope="module")
def images(train):
    return train("resnet18")


@pytest.fixture(scope="module")
def both(train):
    return train("multi_input", "backbone.both_polarities=true", "backbone.table.pieces=4")


def assert_repeats(stored, table):
    again = table.set_index("subject").loc[stored["subject"]]
    np.testing.assert_allclose(again["p_AD"], stored["p_AD"], atol=1e-5)
    assert list(again["predicted"]) == list(stored["predicted"])


def write(path, text):
    path.write_text(text)
    return path


@pytest.mark.parametrize("kind", ["images", "both"])
def test_a_runs_own_predictions_are_repeated_and_its_people_flagged(kind, study, request):
    run = request.getfixturevalue(kind)
    table = fedad.predict(run, study / "scans.csv", device="cpu")
    assert_repeats(run.predictions, table)
    assert list(table["trained_on"]) == list(run.cohort["role"].map(VERDICTS))
    assert not table["synthetic_model"].any()


@pytest.mark.parametrize("method", ["setting=isolated", "agg=fedbn"])
def test_a_client_has_its_own_model(method, train, study):
    run = train("mlp", method, "backbone.table.batch_norm=true")
    table = fedad.predict(run, study / "scans.csv", client="south", device="cpu")
    assert_repeats(run.predictions.query("client == 'south'"), table)
    met = set(table["trained_on"][run.cohort["client"] == "north"])
    assert met == ({"no"} if method == "setting=isolated" else set(VERDICTS.values()))
    with pytest.raises(ConfigError, match="name one of north, south"):
        fedad.predict(run, study / "scans.csv", client="east")


def test_people_are_recognised_by_pixels_name_or_id(images, study, tmp_path):
    known = images.cohort.query("role == 'train'").iloc[0]
    Image.open(study / known["image"]).save(tmp_path / "renamed.tif")
    other = Image.open(study / known["image"]).rotate(90)
    other.save(tmp_path / f"visit2_{known['subject'].lower()}.png")
    other.save(tmp_path / "stranger.png")
    table = fedad.predict(images, tmp_path)
    assert list(table["trained_on"]) == ["yes", "unknown", "yes"]
    assert list(table["match"]) == [
        f"same pixels as {known['subject']}",
        "",
        f"named like {known['subject']}",
    ]
    rows = f"{known['subject'].lower()};stranger.png\nnew;stranger.png\nnew;renamed.tif"
    table = fedad.predict(images, write(tmp_path / "t.csv", f"Subject;Image\n{rows}"))
    assert list(table["trained_on"]) == ["yes", "no", "yes"]


@pytest.mark.parametrize(
    ("subject", "image", "verdict"),
    [
        ("", "P_1_23.png", "no"),
        ("", "P_1_visit2.png", "yes"),
        ("", "slice_7.png", "unknown"),
        ("", "007/t1.nii.gz", "validation"),
        ("sub-07", "a.png", "validation"),
        ("P_1.png", "P_1.png", "yes"),
        ("P_1_99.png", "P_1_99.png", "no"),
    ],
)
def test_an_id_is_told_from_one_that_contains_it(subject, image, verdict):
    cohort = pd.DataFrame(
        {"subject": ["P_1", "7", "P_1_23"], "role": [*VERDICTS], "client": "", "fingerprint": ""}
    )
    cases = Cases([subject], [image], [None], pd.DataFrame(), [""])
    assert recognise(cases, [""], SeenPeople(cohort[:2], True), cohort)["trained_on"][0] == verdict


def test_a_run_needs_neither_its_data_nor_its_weights_nor_its_people(images, study, tmp_path):
    moved = shutil.copytree(images.path, tmp_path / "moved")
    (moved / "cohort.csv").unlink()
    settings = (moved / "config.yaml").read_text().replace(str(study), "/gone")
    settings = settings.replace("weights: none", "weights: /gone.safetensors")
    write(moved / "config.yaml", settings.replace("device: cpu", "device: cuda:7"))
    first = images.predictions.iloc[0]
    (row,) = fedad.predict(moved, study / first["image"], device="cpu").to_dict("records")
    assert row["p_AD"] == pytest.approx(first["p_AD"], abs=1e-5)
    assert row["trained_on"] == "unknown"


def test_missing_inputs_are_predicted_and_named(both, study, tmp_path):
    rows = ["scan0.png,70,f", ",70,F", "scan0.png,,X", "scan0.png,NA,"]
    path = write(tmp_path / "t.csv", "\n".join(["image,age,sex", *rows]))
    table = fedad.predict(both, path, root=study, gradcam=tmp_path / "maps")
    assert list(table["missing"]) == ["", "image", "age;sex", "age;sex"]
    assert table["p_AD"].round(6).nunique() == 3
    assert [bool(name) for name in table["gradcam"]] == [True, False, True, True]
    alone = fedad.predict(both, write(path, "image,age,sex\n,70,F"))
    assert alone["p_AD"][0] == pytest.approx(table["p_AD"][1], abs=1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,age\nscan0.png,70", "no column named:\n  'sex'"),
        ("age,sex\n70,F", "no column named:\n  'image'"),
        ("image,age,sex\nscan0.png,old,F", "row 2: age is 'old'"),
        ("image,age,sex\nscan0.png,70,female", "holds FEMALE, but the model knows F, M"),
        ("image,age,sex\nscan0.png,70,F\nlost.png,70,F", "row 3: cannot find"),
        ("image,age,sex\nlost.png,70,F", "--root DIR"),
    ],
)
def test_a_bad_table_is_explained(text, message, both, study, tmp_path):
    with pytest.raises(DataError, match=message):
        fedad.predict(both, write(tmp_path / "t.csv", text), root=study)


def test_mistaken_arguments_are_refused(both, study):
    with pytest.raises(ConfigError, match="columns image, age, sex"):
        fedad.predict(both, study / "scan0.png")
    with pytest.raises(DataError, match=fedad.Run.find(both.path.parent)[0].path.name):
        fedad.predict(both.path.parent, study / "scans.csv")
    for output in (study / "scans.csv", both.path / "predictions.csv"):
        with pytest.raises(ConfigError, match="choose another"):
            fedad.predict(both, study / "scans.csv", output=output)


def test_overlays_stay_out_of_the_scans_folder(images, study):
    with pytest.raises(ConfigError, match="among the scans"):
        fedad.predict(images, study, gradcam=study / "maps")


def test_a_stripped_cohort_is_explained(images, study, tmp_path):
    copy = shutil.copytree(images, tmp_path / "run")
    images.cohort.drop(columns="subject").to_csv(copy / "cohort.csv", index=False)
    with pytest.raises(DataError, match="no column subject"):
        fedad.predict(copy, study / "scan0.png")


def test_the_command_prints_only_csv_with_inert_text_and_marks_a_synthetic_model(tmp_path, capsys):
    run = fedad.train("backbone=mlp", "data.people=30", "rounds=1", output_dir=tmp_path)
    path = write(tmp_path / "t.csv", "subject,age,sex,apoe4\n=1+1,70,F,1")
    capsys.readouterr()
    assert cli.main(["predict", str(run.path), str(path)]) == 0
    printed = capsys.readouterr()
    (row,) = pd.read_csv(io.StringIO(printed.out)).to_dict("records")
    assert row["subject"][1:] == "=1+1"
    assert row["synthetic_model"]
    assert "synthetic data" in printed.err
    assert cli.main(["predict", str(run.path), str(path), "-o", str(tmp_path / "out.csv")]) == 0
    assert (tmp_path / "out.csv").read_text() == printed.out


def test_a_folder_gives_its_volumes_and_series(real_data):
    cases = read_cases([real_data / "t1"], None, load([]), None)
    assert {real_data / "t1/dicom", real_data / "t1/head.nii.gz"} < set(cases.paths[0])
    assert len(cases.paths[0]) == 10


def test_the_overlay_lights_up_where_the_evidence_is(images, study, tmp_path):
    (row,) = fedad.predict(images, study / "scan1.png", gradcam=tmp_path).to_dict("records")
    assert row["predicted"] == "AD"
    overlay = np.asarray(Image.open(row["gradcam"]), float)[-320:]
    colour = overlay[..., 0] - overlay[..., 2]
    assert max(np.unravel_index(colour.argmax(), colour.shape)) < 130


def test_slices_of_a_volume_are_pooled_as_in_training(train, study, tmp_path):
    scans = pd.read_csv(study / "scans.csv")[:12]
    scans["image"] += ".nii"
    for seed, name in enumerate(scans["image"]):
        values = np.random.default_rng(seed).random((16, 16, 16), np.float32)
        nibabel.save(nibabel.Nifti1Image(values, np.diag([4, 4, 4, 1])), tmp_path / name)
    scans.to_csv(tmp_path / "scans.csv", index=False)
    settings = ("preprocess.slices=3", "preprocess.centre=grid")
    run = train("resnet18", f"data.table={tmp_path / 'scans.csv'}", *settings)
    table = fedad.predict(run, tmp_path / "scans.csv", gradcam=tmp_path / "maps", device="cpu")
    assert_repeats(run.predictions, table)
    assert Image.open(table["gradcam"][0]).width == 3 * 320


@pytest.mark.parametrize(("view", "sides"), [("axial", (96, 64)), ("volume", (33, 16, 16))])
def test_the_map_is_textbook_grad_cam(view, sides):
    config = load(["backbone=resnet18", "backbone.weights=none", f"view={view}"])
    network, kept = Network(ModelSettings.of(config), 2).eval(), []
    batch = {"image": torch.rand(1, 1, *sides, generator=torch.Generator().manual_seed(0))}
    network.trunks["resnet18"].network.layer4.register_forward_hook(lambda *a: kept.append(a[2]))
    logits = network(batch)
    (gradient,) = torch.autograd.grad((logits[0, 1] - logits[0, 0]) / 2, kept[0])
    coarse = (gradient.sum(tuple(range(2, gradient.ndim)), True) * kept[0]).sum(1, True)
    mode = "trilinear" if view == "volume" else "bilinear"
    signed = torch.nn.functional.interpolate(coarse, sides, mode=mode)
    torch.testing.assert_close(
        evidence(network, batch, lead(network, 1)) - evidence(network, batch, lead(network, 0)),
        signed,
    )


def test_a_class_token_model_is_explained_by_the_patches_of_stage3():
    config = load(["backbone=test_vit", "backbone.weights=none", "image_size=64"])
    network, kept = Network(ModelSettings.of(config), 2).eval(), []
    batch = {"image": torch.rand(1, 1, 64, 64)}
    network.trunks["test_vit"].network.blocks[3].register_forward_hook(lambda *a: kept.append(a[2]))
    logits = network(batch)
    (gradient,) = torch.autograd.grad((logits[0, 1] - logits[0, 0]) / 2, kept[0])
    coarse = (gradient[:, 1:].sum(1, True) * kept[0][:, 1:]).sum(2).view(1, 1, 4, 4)
    signed = torch.nn.functional.interpolate(coarse, 64, mode="bilinear")
    found = evidence(network, batch, lead(network, 1)) - evidence(network, batch, lead(network, 0))
    torch.testing.assert_close(found / signed.abs().max(), signed / signed.abs().max())


def test_nobody_is_called_new_to_a_model_whose_start_is_unknown():
    cohort = pd.DataFrame({"subject": ["A1", "B2"], "role": ["train", "test"], "fingerprint": ""})
    cases = Cases(["A1", "B2", "C3"], ["a.png"] * 3, [None] * 3, pd.DataFrame(), [""] * 3)

    def verdicts(met):
        return recognise(cases, [""] * 3, met, cohort)["trained_on"].tolist()

    assert verdicts(SeenPeople(cohort[:1], False)) == ["yes", "unknown", "unknown"]
    assert verdicts(SeenPeople(cohort.assign(role="train"), True)) == ["yes", "yes", "no"]
