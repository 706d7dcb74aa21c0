"""Runs of any network store only what trains, and open again."""

import shutil
import sys

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import fedad
from fedad import cli
from fedad.config import load
from fedad.errors import ConfigError, DataError
from fedad.models import model_io, tensors, weights
from fedad.models.settings import ModelSettings
from fedad.training.trained_model import TrainedModel

LORA = ("backbone=test_vit", "backbone.lora=2")


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("scans"), np.random.default_rng(0)
    rows = [(f"{n}.png", f"person{n}", "AB"[n % 2]) for n in range(30)]
    for name, _, _ in rows:
        Image.fromarray(random.integers(0, 256, (64, 64, 3), dtype=np.uint8)).save(folder / name)
    pd.DataFrame(rows, columns=["image", "subject", "label"]).to_csv(folder / "t.csv", index=False)
    return folder / "t.csv"


@pytest.fixture
def train(scans, tmp_path):
    def run(*overrides, **settings):
        usual = {"image_size": 64, "rounds": 1, "clients": 2, "lr": 0.01, "precision": "fp32"}
        usual |= {"data": "table", "data.table": scans, "output_dir": tmp_path / "runs"}
        return fedad.train(*overrides, **usual | settings)

    return run


@pytest.fixture
def checkpoint(tmp_path):
    """A file as timm publishes it: with a classifier, and for another image size."""
    save_file(timm.create_model("test_vit").state_dict(), tmp_path / "vit.safetensors")
    return tmp_path / "vit.safetensors"


@pytest.fixture
def hub(checkpoint, monkeypatch):
    def download(*_):
        raise ConnectionError

    cached = lambda *_: str(checkpoint) if checkpoint.exists() else None  # noqa: E731
    monkeypatch.setattr(weights, "try_to_load_from_cache", cached)
    monkeypatch.setattr(weights, "hf_hub_download", download)
    return checkpoint


def assert_predicts_as_tested(folder, run, scans, **options):
    found = fedad.predict(folder, scans, **options).set_index("subject")
    tested = run.predictions.set_index("subject")
    np.testing.assert_allclose(found.loc[tested.index, "p_A"], tested["p_A"], atol=1e-5)
    return found


def test_published_weights_are_referred_to_and_checked(train, hub, scans, tmp_path):
    run = train(*LORA, "split=stage2")
    stored = load_file(run.path / "model.safetensors")
    assert all(".lora_" in name for name in stored if ".network." in name)
    assert all(tensor.any() for name, tensor in stored.items() if "lora_B" in name)
    assert [path.name for path in run.path.parent.iterdir() if path.is_dir()] == [run.path.name]
    assert_predicts_as_tested(run, run, scans)
    assert cli.main(["export", str(run.path), str(tmp_path / "copy")]) == 0

    save_file(timm.create_model("test_vit").state_dict(), hub)
    with pytest.raises(DataError, match=r"timm/test_vit.* has changed"):
        fedad.predict(run, scans)
    hub.unlink()
    with pytest.raises(DataError, match=r"could not be downloaded.*fedad export"):
        fedad.predict(run, scans)
    found = assert_predicts_as_tested(tmp_path / "copy", run, scans)
    assert set(found["trained_on"]) == {"unknown"}
    assert not any(b"person1" in path.read_bytes() for path in (tmp_path / "copy").iterdir())


def test_a_users_file_is_copied_once_and_may_then_go(train, checkpoint, scans, tmp_path):
    runs = [train(*LORA, f"backbone.weights={checkpoint}", lr=lr) for lr in (0.01, 0.02)]
    (shared,) = (tmp_path / "runs" / ".pretrained").iterdir()
    assert all(5 * run.model_files[0].stat().st_size < shared.stat().st_size for run in runs)
    alone = shutil.copytree(runs[0], tmp_path / "elsewhere" / "run")
    assert_predicts_as_tested(alone, runs[0], scans)  # from the file, which is unchanged

    save_file(timm.create_model("test_vit").state_dict(), checkpoint)
    with pytest.raises(DataError, match=r"\.pretrained"):
        fedad.predict(alone, scans)
    checkpoint.unlink()
    assert_predicts_as_tested(runs[1], runs[1], scans)
    copy = fedad.export(runs[1], tmp_path / "whole", with_people=True)
    assert copy.complete and copy.predictions.equals(runs[1].predictions)


@pytest.mark.parametrize("more", [["backbone.lora=3"], [], ["backbone.freeze=stage4"]])
def test_a_warm_start_begins_with_the_earlier_runs_features(train, hub, build, scans, more):
    first = train(*LORA)
    start, batch = f"backbone.weights={first.model_files[0]}", {"image": torch.rand(2, 1, 64, 64)}
    expected = TrainedModel.open(first).network.image_signals(batch)
    assert_close(build("test_vit", start, *more).eval().image_signals(batch), expected)
    pretrained = build("test_vit", "backbone.weights=imagenet").eval().image_signals(batch)
    assert not torch.allclose(pretrained["features"], expected["features"], atol=1e-3)

    second = train("backbone=test_vit", start, *more)
    shutil.rmtree(first.path)
    hub.unlink()
    assert_predicts_as_tested(second, second, scans)


def test_each_isolated_model_is_exported_whole(train, hub, scans, tmp_path):
    run = train(*LORA, setting="isolated")
    client = run.predictions["client"][0]
    expected = fedad.predict(run, scans, client=client)["p_A"]
    copy = fedad.export(run, tmp_path / "copy")
    hub.unlink()
    assert fedad.predict(copy, scans, client=client)["p_A"].equals(expected)


def test_the_users_network_is_imported_only_when_allowed(train, scans, tmp_path, monkeypatch):
    colour = ("preprocess.colour=true", "backbone.channels=3")
    run = train("backbone._target_=own_networks.Plain", *colour, "split=stage1")
    monkeypatch.delitem(sys.modules, "own_networks")
    for words in (
        ["predict", run, scans],
        ["audit", "privacy", run],
        ["export", run, tmp_path / "x"],
    ):
        assert cli.main([str(getattr(word, "path", word)) for word in words]) == 2
    assert "own_networks" not in sys.modules
    assert_predicts_as_tested(run, run, scans, allow=["own_networks"], gradcam=tmp_path / "maps")
    assert len(fedad.audit_privacy(run, steps=1, allow=["own_networks"]).table) == 6


@pytest.mark.parametrize("name", ["stateful", "tied", "wide"])
def test_an_object_trains_as_a_copy_and_reopens_with_a_new_one(train, scans, name):
    import own_networks

    network = getattr(own_networks, name)()
    network[0].requires_grad_(name != "wide")
    before = {key: tensor.clone() for key, tensor in network.state_dict().items()}
    run = train(backbone=network)
    assert_close(network.state_dict(), before)
    assert_predicts_as_tested(run, run, scans, allow=[getattr(own_networks, name)()])
    if name == "stateful":
        assert load_file(run.model_files[0])["images.custom.network.1.mean"] != 0


def test_a_transformer_has_overlays_costs_and_an_audit(train, scans, tmp_path):
    vit = ("backbone=vit_tiny_patch16_224", "backbone.weights=none", "backbone.lora=2")
    run = train(*vit, "split=stage2")
    assert len(fedad.predict(run, scans.parent / "0.png", gradcam=tmp_path / "maps")) == 1
    assert len(fedad.audit_privacy(run, steps=1).table) == 6
    settings = {"data": "table", "data.table": scans, "image_size": 64, "clients": 2}
    costs = fedad.cuts("backbone=test_vit", "backbone.lora=2", output=tmp_path / "cuts", **settings)
    shares = costs.table.set_index("cut")["client_share"]
    assert shares[1:].is_monotonic_increasing and shares["stem"] < 0.3 < shares["stage2"] < 0.7


def test_a_network_without_maps_is_refused_by_name_where_they_are_needed(train, scans, tmp_path):
    run, allow = train("backbone._target_=own_networks.vectors"), ["own_networks"]
    with pytest.raises(ConfigError, match="--gradcam: backbone=custom has no feature maps"):
        fedad.predict(run, scans, gradcam=tmp_path / "maps", allow=allow)
    with pytest.raises(ConfigError, match="backbone=custom has no cut"):
        fedad.audit_privacy(run, allow=allow)


def test_a_model_file_of_release_0_1_computes_what_it_did(tmp_path):
    resnet, linear = (
        timm.create_model("resnet10t", in_chans=1, num_classes=0),
        torch.nn.Linear(512, 2),
    )
    stored = tensors.prefixed("images.resnet10t.network.", resnet.state_dict())
    stored |= tensors.prefixed("head.image.1.", linear.state_dict())
    stored |= {"head.center": torch.zeros(512), "head.scale": torch.ones(512)}
    details = {"format": 1, "classes": ["A", "B"], "table": None, "client": None}
    tensors.write(tmp_path / "model.safetensors", stored, details)
    network = model_io.load(tmp_path, ModelSettings.of(load(["backbone=resnet10t"]))).network
    images = torch.rand(2, 1, 64, 64)
    assert_close(network({"image": images}), linear(resnet.eval()((images - 0.449) / 0.226)))
