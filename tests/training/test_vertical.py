"""`setting=vertical` in simulation. All data is synthetic."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import fedad
from fedad.config import load
from fedad.errors import ConfigError, DataError
from fedad.models import tensors
from fedad.training.driver import Driver
from fedad.vertical.imaging import ImagingCentre
from fedad.vertical.requests import Backward

MODEL = (
    *("backbone=multi_input", "backbone.networks=[resnet10t]", "backbone.weights=none"),
    *("image_size=32", "batch_size=16", "rounds=2", "precision=fp32", "device=cpu", "split=none"),
    "backbone.pool=[stage1]",
)
FROZEN = ("backbone.freeze=stage4", "backbone.standardize=true", "augment.enabled=false")
CASES = {
    "fine-tuned": ("optimizer=sgd", "clip=0.1", "backbone.table.batch_norm=true"),
    "frozen, summed": (*FROZEN, "backbone.fusion=sum", "backbone.table.dropout=0.3"),
    "two images": (*FROZEN, "data.columns.image=[image,second]", "local_epochs=2"),
    "an image that nobody trains on": (
        *FROZEN,
        "data.columns.image=[image,rare]",
        "data.columns.role=part",
    ),
    "regression": (*FROZEN, "task=regression", "data.columns.label=days"),
    "survival": (*FROZEN, "task=survival", "data.columns.label=event", "data.columns.time=days"),
}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """A third have the rare label, and some lack an image."""
    folder, random, rows = tmp_path_factory.mktemp("vertical"), np.random.default_rng(0), []
    for person in range(60):
        ill = int(person % 3 == 0)
        row = {"subject": f"p{person}", "label": "ab"[ill], "event": ill}
        row |= {"age": random.normal(ill), "days": random.uniform(1, 900)}
        for column, gap in (("image", 11), ("second", 7)):
            pixels = random.integers(0, 120, (32, 32))
            pixels[: 8 + 8 * ill] += 120
            row[column] = f"{column}{person}.png" if person % gap else ""
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{column}{person}.png")
        row["part"] = "test" if person > 45 else "train"
        rows.append(row | {"rare": row["second"] if person > 45 else ""})
    pd.DataFrame(rows).to_csv(folder / "table.csv", index=False)
    return folder / "table.csv"


@pytest.fixture
def train(table, tmp_path):
    def run(*settings, setting="vertical", folder="runs"):
        data = "data=table", f"data.table={table}", "data.features=[age]"
        where = f"setting={setting}", f"output_dir={tmp_path / folder}"
        return fedad.train(*data, *MODEL, *where, *settings)

    return run


def assert_same_model(one, other):
    weights = [tensors.read(run.path / "model.safetensors")[0] for run in (one, other)]
    torch.testing.assert_close(*weights, rtol=1e-4, atol=1e-6)
    pd.testing.assert_frame_equal(one.predictions, other.predictions, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("case", CASES)
def test_a_vertical_run_equals_training_in_one_place(train, case):
    vertical = train(*CASES[case])
    assert_same_model(vertical, train(*CASES[case], setting="centralized"))
    assert (vertical.history["bytes_model"] == 0).all()


def test_a_run_resumes_and_continues_to_the_unbroken_model(train, monkeypatch):
    advance = Driver.advance

    def stop_in_round_2(driver, state):
        after = advance(driver, state)
        if after.round == 2:
            raise KeyboardInterrupt
        return after

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Driver, "advance", stop_in_round_2)
        train(*FROZEN)
    train(*FROZEN)
    assert_same_model(train(*FROZEN, "rounds=4"), train(*FROZEN, "rounds=4", folder="unbroken"))


def test_the_run_predicts_and_reports(train, table, tmp_path):
    run = train(*FROZEN, "oversample=false")
    scans, steps = (run.cohort["role"] == "train").sum(), 3
    assert run.history["bytes_cut_up"][0] == scans * 10 * 4 + steps * 4
    assert run.history["bytes_cut_down"][0] == scans * (10 * 4 + 8) + steps * 8
    predicted = fedad.predict(run.path, table).set_index("subject")
    expected = run.predictions.set_index("subject")["p_b"]
    np.testing.assert_allclose(predicted.loc[expected.index, "p_b"], expected, atol=1e-5)
    fedad.report(run.path, output=tmp_path / "report")
    texts = (path.read_text() for path in (tmp_path / "report").glob("methods*"))
    assert any("vertical split learning" in text for text in texts)


@pytest.mark.parametrize("fusion", ["sum", "concat"])
def test_the_gradients_betray_the_labels(train, fusion, monkeypatch):
    """That is why a deployed clinic must consent."""
    received, answer = [], ImagingCentre.answer

    def listen(centre, request, given):
        received.append((request, given))
        return answer(centre, request, given)

    monkeypatch.setattr(ImagingCentre, "answer", listen)
    run = train(*FROZEN, f"backbone.fusion={fusion}", "batch_size=64", "oversample=false")
    step = next(n for n, (request, _) in enumerate(received) if isinstance(request, Backward))
    gradient, scans = received[step][1]["gradient"], received[step - 1][1]["pictures"]
    sent = gradient.any(dim=1)  # a person without an image has none
    side = (gradient @ torch.linalg.svd(gradient)[2][0] > 0)[sent].numpy()
    right = np.mean(side == (run.cohort["label"].to_numpy()[scans[sent]] == "b"))
    assert max(right, 1 - right) > 0.9


def test_parties_with_nobody_in_common_are_refused(train, table, tmp_path):
    pd.read_csv(table).assign(image="").to_csv(tmp_path / "bare.csv", index=False)
    with pytest.raises(DataError, match="no people in common"):
        train(f"data.table={tmp_path / 'bare.csv'}")


@pytest.mark.parametrize(
    "setting",
    ["agg=ridge", "agg=fedprox", "split=stage2", "quantize=true", "fraction=0.5", "backbone=mlp"],
)
def test_what_makes_no_sense_is_refused_by_name(setting):
    with pytest.raises(ConfigError, match=f"setting=vertical cannot be used with {setting}"):
        load(["setting=vertical", "backbone=multi_input", setting])


def test_privacy_is_refused_and_no_cut_is_the_default():
    vertical = ["setting=vertical", "backbone=multi_input"]
    assert load(vertical).split == "none"
    with pytest.raises(ConfigError, match=r"privacy\.epsilon cannot cover setting=vertical"):
        load([*vertical, "privacy.epsilon=1"])
