import numpy as np
import pytest
import torch

import fedad
from fedad.config import load
from fedad.errors import ConfigError, DataError
from fedad.models.network import Network, mirrored
from fedad.models.settings import ModelSettings
from fedad.prediction.gradcam import evidence
from fedad.training.driver import Driver

TINY = ("backbone.weights=none", "image_size=32", "data.people=30", "device=cpu", "precision=fp32")


def lead(network, target):
    return torch.eye(network.outputs)[target] - 1 / network.outputs


def network(*overrides):
    config = load(["backbone=resnet18", "split=none", *TINY, *overrides])
    return Network(ModelSettings.of(config), 3).eval()


@pytest.mark.parametrize(("view", "sides"), [("axial", (32, 32)), ("volume", (20, 24, 20))])
def test_a_grid_keeps_positions_and_a_mirror_image_changes_nothing(view, sides):
    model = network("experiment=probe", f"view={view}")
    image = torch.rand(2, 1, *sides)
    features = model.image_signals({"image": image})["features"]
    assert features.shape == (2, 256 * 3 ** len(sides))
    torch.testing.assert_close(
        model.image_signals({"image": mirrored(image)})["features"], features
    )
    upside_down = model.image_signals({"image": image.flip(3 if view == "volume" else 2)})
    assert not torch.allclose(upside_down["features"], features, atol=1e-3)


def test_a_cell_is_the_mean_of_its_part_of_the_maps():
    model, image = network("backbone.pool=[stem]", "backbone.grid=2"), torch.rand(1, 1, 32, 32)
    maps = model.advance(model.enter({"image": image}), ["stem"])["resnet18"]
    cells = model.image_signals({"image": image})["features"].view(64, 2, 2)
    torch.testing.assert_close(cells[:, 0, 1], maps[0, :, :4, 4:].mean(dim=(1, 2)))


def test_stages_that_do_not_reach_the_head_are_not_trained():
    model = network("backbone.pool=[stage2]")
    assert {model.part_of(name) for name in model.trained_state()} == {
        *("stem", "stage1", "stage2", "head")
    }
    with pytest.raises(ConfigError, match="cut at stage2 or before"):
        load(["backbone.pool=[stage2]", "split=stage3"])


def test_gradcam_finds_the_cell_that_the_head_reads():
    model = network("backbone.pool=[stem]", "backbone.grid=4")
    with torch.no_grad():
        model.head.image[1].weight.zero_().view(3, 64, 4, 4)[1, :, 0, 3] = 1
    heat = evidence(model, {"image": torch.rand(1, 1, 32, 32)}, lead(model, 1))[0, 0]
    assert heat[:8, 24:].min() > 0
    assert heat[16:].max() == heat[:, :16].max() == 0


def test_gradcam_turns_the_mirrored_view_back():
    model, image = (
        network("backbone.mirror=true", "backbone.pool=[stage1]"),
        torch.rand(2, 1, 32, 32),
    )
    for target in range(3):
        heat, other = (
            evidence(model, {"image": x}, lead(model, target)) for x in (image, mirrored(image))
        )
        torch.testing.assert_close(other, heat.flip(-1), atol=1e-4, rtol=1e-4)


def test_absurdly_wide_features_are_refused_before_any_is_computed(tmp_path):
    wide = ("backbone=resnet50", "backbone.pool=[stage4]", "backbone.grid=16")
    with pytest.raises(ConfigError, match="524,288 image values"):
        fedad.train("agg=ridge", *TINY, *wide, f"output_dir={tmp_path}")


def test_a_source_chooses_the_probes_features_and_the_command_line_wins():
    covid = ("experiment=probe", "data=covid_cxr", "data.root=anywhere")
    own, typed = (load([*covid, *more]).backbone for more in ([], ["backbone=resnet50"]))
    assert (len(own.networks), own.reads_table, own.last_pooled) == (2, True, "stage4")
    assert (typed.networks, typed.reads_table) == (("resnet50",), False)


def test_a_table_without_images_is_told_what_to_type(tmp_path):
    (tmp_path / "t.csv").write_text("subject,label,age\na,x,1\nb,y,2\n")
    table = ("data=table", f"data.table={tmp_path / 't.csv'}", "data.columns.image=null")
    with pytest.raises(DataError, match="add backbone=mlp"):
        fedad.train("experiment=probe", "backbone.weights=none", *table, f"output_dir={tmp_path}")


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    output = f"output_dir={tmp_path_factory.mktemp('runs')}"
    run = fedad.train("experiment=probe", "backbone=multi_input", *TINY, output)
    start = (f"backbone.weights={run.path / 'model.safetensors'}", f"roles_from={run.path}")
    return run, (*TINY[1:], output, *start, "backbone=multi_input", "rounds=1")


@pytest.mark.parametrize("split", ["none", "stage1"])
def test_fine_tuning_starts_with_the_ridge_fits_predictions(probe, monkeypatch, split):
    (run, settings), found, start = probe, {}, Driver.start

    def observed(driver):
        state = start(driver)
        driver.evaluate("test", state.weights, 0)
        found["table"], found["trained"] = (
            driver.backend.site.prediction_table("test"),
            state.weights,
        )
        return state

    monkeypatch.setattr(Driver, "start", observed)
    fedad.train("experiment=probe", "agg=fedavg", f"split={split}", *settings)
    before, after = (table.filter(like="p_") for table in (run.predictions, found["table"]))
    np.testing.assert_allclose(after, before, atol=1e-4)
    assert any(".layer1." in name for name in found["trained"])


def test_a_head_that_does_not_fit_is_refused_with_what_to_type(probe):
    with pytest.raises(ConfigError, match=r"'backbone.grid=3' .*'backbone.table.hidden=\[\]'"):
        fedad.train(*probe[1])
    for other, named in (("data.classes=[CN,AD]", "classes"), ("data.features=[age]", "features")):
        with pytest.raises(ConfigError, match=f"ridge fit for the {named}"):
            fedad.train("experiment=probe", "agg=fedavg", *probe[1], other)


@pytest.mark.parametrize(
    ("view", "mirror"),
    [("axial", True), ("volume", True), ("sagittal", False), ("[coronal,sagittal]", False)],
)
def test_the_probe_mirrors_only_left_and_right(view, mirror):
    assert load(["experiment=probe", f"view={view}"]).backbone.mirror is mirror
