import json
import shutil

import pandas as pd
import pytest
import torch
from PIL import Image

import fedad
from fedad import cli
from fedad.audit import decoder, reopen
from fedad.audit.activations import ActivationExtractor
from fedad.audit.privacy import similarity
from fedad.config import STAGES, load
from fedad.data import dataset as datasets
from fedad.errors import ConfigError, DataError
from fedad.models.network import Network
from fedad.models.settings import ModelSettings
from fedad.training.hardware import Hardware
from fedad.training.trained_model import TrainedModel

FP32 = Hardware(torch.device("cpu"), "fp32")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("scans")


@pytest.fixture(scope="module")
def run(tiny, write_scans, folder):
    data = write_scans(folder, 44, pictured=lambda person: person > 3)
    return fedad.train(*tiny, *data, "backbone=multi_input", "quantize=true", "batch_size=16")


def tap(settings):
    config = load(settings)
    model = TrainedModel(config, Network(ModelSettings.of(config), 3).eval(), None, None, FP32)
    return ActivationExtractor(model, datasets.load(config))


def test_an_early_cut_gives_held_out_images_away(run):
    findings = fedad.audit_privacy(run, steps=25)
    table = findings.table.set_index("cut")
    assert table.index.tolist() == ["mean image", *STAGES]
    stem, baseline = table.loc["stem"], table.loc["mean image"]
    assert stem["ssim_low"] > baseline["ssim_high"] and stem["gain_low"] > 0.1
    assert stem["matched"] == stem["images"] and baseline["matched"] == 1
    assert stem["dcor_low"] > 0.2
    assert table.at["stage4", "ssim"] < stem["ssim"]
    for words in ("8 bits", "lower bounds", "table branch", "patients' images", "cut at stage2"):
        assert words in findings.summary
    assert findings.figure.parent == run.path / "privacy"
    assert Image.open(findings.figure).width > 1000


def test_the_decoder_never_meets_the_people_it_is_scored_on(tiny):
    tapped = tap([*tiny, "preprocess.slices=2"])
    rows, pictures = tapped.dataset.cohort.rows, tapped.dataset.pixels.array
    roles = {
        one.tobytes(): role for row, role in zip(pictures, rows["role"], strict=True) for one in row
    }
    for images, role in (
        (tapped.known, "train"),
        (tapped.validation, "val"),
        (tapped.held_out, "test"),
    ):
        assert {roles[one.tobytes()] for one in images.arrays.pictures} == {role}
        assert len(images.person) == 2 * sum(rows["role"] == role)
        assert images.people == rows.loc[rows["role"] == role, "subject"].nunique()


def test_activations_are_quantised_if_the_run_was(tiny):
    def levels(quantize):
        tapped = tap([*tiny, f"quantize={quantize}"])
        return len(tapped.pairs(tapped.held_out, "stem").maps[0].unique())

    assert levels("true") <= 256 < levels("false")


def test_both_trunks_both_polarities_and_pooled_means_reach_the_decoder(tiny):
    hybrid = ["backbone.networks=[resnet10t,densenet121]", "backbone.pool=[stage1,stage4]"]
    tapped = tap([*tiny, *hybrid, "backbone.both_polarities=true", "image_size=36"])
    pairs = tapped.pairs(tapped.held_out, "stage2")
    assert pairs.maps.shape[1:] == (2 * (128 + 512 + 64 + 256), 5, 5)
    assert decoder.restore(pairs, pairs, pairs.maps, 1, 0, FP32).shape == pairs.images.shape


@pytest.mark.parametrize("small", [(4, 5, 4), (2, 2, 2), (1, 1, 1)])
def test_volumes_of_odd_sides_are_restored_and_scored(small):
    pairs = decoder.Pairs(torch.rand(3, 2, *small), torch.rand(3, 1, 15, 19, 13))
    restored = decoder.restore(pairs, pairs, pairs.maps, 1, 0, FP32)
    assert restored.shape == pairs.images.shape
    assert similarity(pairs.images, pairs.images) == pytest.approx([1, 1, 1], abs=1e-4)
    assert (similarity(restored, pairs.images) < 0.9).all()


def test_data_may_move_and_may_not_change(run, folder, tmp_path):
    moved = shutil.copytree(folder, tmp_path / "moved")
    where = [f"data.table={moved / 'scans.csv'}"]
    assert reopen.dataset(run, reopen.settings(run, where, {})).id == run.result["data"]["id"]
    table = pd.read_csv(moved / "scans.csv", dtype=str)
    table.assign(a="0.5").to_csv(moved / "edited.csv", index=False)
    with pytest.raises(DataError, match="has changed"):
        fedad.audit_privacy(run, f"data.table={moved / 'edited.csv'}")
    Image.open(moved / "9-0.png").rotate(90).save(moved / "9-0.png")
    with pytest.raises(DataError, match="has changed"):
        fedad.audit_privacy(run, *where)
    with pytest.raises(DataError, match="If the data has moved"):
        fedad.audit_privacy(run, data={"table": tmp_path / "gone.csv"})


def test_this_machines_settings_are_read_as_training_reads_them(run):
    config = reopen.settings(
        run, ["cache_dir=null", "data.table='my scans.csv'"], {"device": "cpu"}
    )
    assert (config.cache_dir, config.data.table, config.device) == (None, "my scans.csv", "cpu")
    with pytest.raises(ConfigError, match="device=gpu is not valid"):
        reopen.settings(run, ["device=gpu"], {})


@pytest.mark.parametrize(
    ("facts", "message"),
    [({"status": "failed"}, "not finished"), ({"audit": "leakage"}, "control run")],
)
def test_only_results_are_audited(run, tmp_path, facts, message):
    (tmp_path / "result.json").write_text(json.dumps(run.result | facts))
    with pytest.raises(DataError, match=message):
        fedad.audit_privacy(tmp_path)


def test_other_refusals(run, tmp_path, capsys):
    with pytest.raises(ConfigError, match="seed: the run has its own settings"):
        fedad.audit_privacy(run, seed=1)
    with pytest.raises(ConfigError, match="steps"):
        fedad.audit_privacy(run, steps=0)
    with pytest.raises(DataError, match="is not a run"):
        fedad.audit_privacy(tmp_path)
    table_only = fedad.train(backbone="mlp", rounds=1, output_dir=tmp_path)
    assert cli.main(["audit", "privacy", str(table_only.path)]) == 2
    assert "reads only a table" in capsys.readouterr().err
