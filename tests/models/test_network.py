import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file
from torch.nn import functional
from torch.testing import assert_close

from fedad.config import STAGES, load
from fedad.errors import ConfigError, DataError
from fedad.models import tensors, weights
from fedad.models.network import Network
from fedad.models.settings import ModelSettings
from fedad.models.volumetric import _MaxPool3d


@pytest.mark.parametrize("name", ["resnet18", "resnet26d", "densenet121"])
def test_the_stages_are_the_whole_timm_network(build, name):
    trunk, images = (
        build(name).eval().trunks[name].to(memory_format=torch.contiguous_format),
        torch.randn(2, 1, 32, 32),
    )
    maps = trunk(images, STAGES)
    original = timm.create_model(name, in_chans=1, num_classes=0).eval()
    original.load_state_dict(trunk.network.state_dict())
    assert torch.equal(maps, original.forward_features(images))
    assert maps.shape[1] == trunk.stages.widths["stage4"]


def test_stage2_ends_where_the_paper_cuts(build):
    resnet, densenet = (build(name).trunks[name] for name in ("resnet18", "densenet121"))
    assert [resnet.part_of(name) for name in ("layer2", "layer3")] == ["stage2", "stage3"]
    parts = [densenet.part_of(f"features.{name}") for name in ("denseblock2", "transition2")]
    assert parts == ["stage2", "stage3"]


def test_imagenet_weights_are_torchvisions_and_the_stem_is_frozen():
    network = Network(ModelSettings.of(load(["backbone=resnet18"])), outputs=3)
    trunk = network.trunks["resnet18"].network
    colour = timm.create_model("resnet18.tv_in1k", pretrained=True)
    assert torch.equal(trunk.layer4[1].conv2.weight, colour.layer4[1].conv2.weight)
    assert_close(trunk.conv1.weight, colour.conv1.weight.sum(1, keepdim=True))
    assert not trunk.conv1.weight.requires_grad
    assert not trunk.bn1.training
    assert trunk.layer1[0].bn1.training


def test_weights_that_cannot_be_had_name_the_alternatives(monkeypatch):
    def offline(*_):
        raise ConnectionError

    monkeypatch.setattr(weights, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(weights, "hf_hub_download", offline)
    with pytest.raises(ConfigError, match=r"densenet169\.tv_in1k.*weights=FILE.*weights=none"):
        Network(ModelSettings.of(load(["backbone=densenet169"])), outputs=3)


def test_a_weights_file_is_loaded_whole_or_refused(build, tmp_path):
    source, path = torchvision.models.resnet34(), tmp_path / "weights.safetensors"
    save_file(source.state_dict(), path)
    trunk = build("resnet34", f"backbone.weights={path}").trunks["resnet34"]
    assert torch.equal(trunk.network.layer3[5].conv1.weight, source.layer3[5].conv1.weight)
    for other in ("resnet18", "resnet50"):
        with pytest.raises(ConfigError, match=f"does not fit {other}"):
            build(other, f"backbone.weights={path}")
    torch.save(source.fc.state_dict(), path)
    with pytest.raises(DataError, match="safetensors"):
        build("resnet34", f"backbone.weights={path}").trunks["resnet34"]


def test_a_fedad_model_serves_as_starting_weights(tmp_path):
    first = Network(
        ModelSettings.of(load(["backbone=resnet18", "backbone.weights=none"])), outputs=3
    )
    path = tmp_path / "model.safetensors"
    tensors.write(path, first.state_dict(), {})
    second = Network(
        ModelSettings.of(load(["backbone=resnet18", f"backbone.weights={path}", "seed=1"])),
        outputs=2,
    )
    assert_close(second.images.state_dict(), first.images.state_dict())


def test_a_later_format_is_refused(tmp_path):
    tensors.write(tmp_path / "new", {"w": torch.ones(1)}, {"format": tensors.FORMAT + 1})
    with pytest.raises(DataError, match="format 2"):
        tensors.read(tmp_path / "new")


def test_an_inflated_filter_answers_equal_slices_as_it_answered_one(build):
    flat, solid = (
        build("resnet18", f"view={view}").eval().trunks["resnet18"] for view in ("axial", "volume")
    )
    image = torch.randn(1, 1, 32, 32)
    volume = image.unsqueeze(-1).expand(1, 1, 32, 32, 24)
    assert_close(solid(volume, ["stem"])[..., 3], flat(image, ["stem"]), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["resnet18", "densenet121"])
def test_3d_trunks_run(build, name):
    trunk = build(name, "view=volume").eval().trunks[name]
    maps = trunk(torch.randn(1, 1, 32, 36, 32), STAGES)
    assert (maps.ndim, maps.shape[1]) == (5, trunk.stages.widths["stage4"])


def test_separable_pooling_is_3d_pooling():
    maps = torch.randn(2, 3, 7, 8, 9)
    assert torch.equal(_MaxPool3d(3, 2, 1)(maps), functional.max_pool3d(maps, 3, 2, 1))


def test_a_missing_image_has_no_say():
    config = load(["backbone=multi_input", "backbone.weights=none"])
    network, table = (
        Network(ModelSettings.of(config), outputs=2, table_width=3).eval(),
        torch.randn(2, 3),
    )
    batch = {"image": torch.rand(2, 1, 32, 32), "table": table, "has_image": torch.tensor([0, 1])}
    with_gap, without = network(batch), network({"table": table})
    assert_close(with_gap[0], without[0])
    assert not torch.allclose(with_gap[1], without[1])


def test_both_polarities_give_a_negative_the_same_answer():
    config = load(["backbone=resnet18", "backbone.weights=none", "backbone.both_polarities=true"])
    network, images = Network(ModelSettings.of(config), outputs=2).eval(), torch.rand(2, 1, 32, 32)
    assert_close(network({"image": images}), network({"image": 1 - images}))
