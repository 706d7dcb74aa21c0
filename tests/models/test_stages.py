"""Any network divides into stages that together are the network itself."""

import runpy
from pathlib import Path

import pytest
import timm
import torch
from torch.testing import assert_close

import fedad
from fedad.config import STAGES, load
from fedad.errors import ConfigError
from fedad.models.split import SplitModel

FAMILIES = [
    "resnet10t",
    "test_vit",
    "vit_small_patch14_dinov2",
    "vit_tiny_patch16_224",
    "test_convnext",
    "test_efficientnet",
    "swin_tiny_patch4_window7_224",
    "own_networks.Plain",
    "own_networks.Tokens",
]


def step(network, cut, images):
    """Outputs, gradients and buffers of a step in which only detached tensors cross the cut."""
    model, before = (
        SplitModel(network, cut),
        {k: t.clone() for k, t in network.state_dict().items()},
    )
    network.zero_grad()
    torch.manual_seed(0)
    sent, held = model.client_forward({"image": images})
    received = {k: t.detach().requires_grad_(t.requires_grad) for k, t in sent.items()}
    outputs = network.head(held | model.server_forward(received))
    outputs.square().sum().backward()
    at_server = {name for name, p in network.named_parameters() if p.grad is not None}
    if model.is_split:
        assert at_server == model.server.parameters.keys()
    wanted = [name for name, signal in sent.items() if signal.requires_grad]
    if wanted:
        torch.autograd.backward([sent[k] for k in wanted], [received[k].grad for k in wanted])
    found = {name: parameter.grad for name, parameter in model.parameters.items()}
    buffers = {name: t.clone() for name, t in model.state.items() if name not in found}
    network.load_state_dict(before)
    return outputs, found, buffers


def assert_every_cut_is_unsplit(network):
    images = torch.rand(3, *network.settings.image_shape)
    whole = step(network, "none", images)
    for cut in network.cuts:
        assert_close(step(network, cut, images), whole)


@pytest.mark.parametrize("name", FAMILIES)
def test_split_equals_unsplit_at_every_cut(build, name):
    network = build(name, "image_size=32" if "vit" in name else "image_size=64")
    assert network.cuts == STAGES
    assert_every_cut_is_unsplit(network)


@pytest.mark.parametrize("name", ["test_vit", "test_convnext", "resnet10t", "own_networks.Plain"])
def test_so_it_does_with_adapters_frozen_stages_and_pooled_stages(build, name):
    pooled = "backbone.pool=[stage1,stage3,stage4]"
    network = build(name, "backbone.lora=2", "backbone.freeze=stage1", pooled)
    trained = [name for name in network.trained_state() if name.startswith("images.")]
    assert trained and all(".lora_" in name for name in trained)
    assert {network.part_of(name) for name in trained} >= {"stage2", "stage3", "stage4"}
    assert_every_cut_is_unsplit(network)


def test_a_monai_3d_network_is_cut_at_its_layers(build):
    network = build("own_networks.monai_resnet", "view=volume")
    ends = [end.path for end in network.trunks["custom"].stages.boundaries.values()]
    assert ends == ["maxpool", "layer1", "layer2", "layer3", "layer4"]
    images = torch.rand(2, 1, 91, 109, 91)
    assert_close(step(network, "stage2", images), step(network, "none", images))


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("vit_tiny_patch16_224", "norm_pre blocks.2 blocks.5 blocks.8 norm"),
        ("test_convnext", "stem stages.0 stages.1 stages.2 norm_pre"),
        ("efficientnet_b0", "blocks.0 blocks.1 blocks.2 blocks.4 bn2"),
    ],
)
def test_stages_follow_timms_description(build, name, ends):
    stages = build(name).trunks[name].stages
    assert [end.path for end in stages.boundaries.values()] == ends.split()
    assert build(name, "image_size=32").cuts == STAGES  # the last maps have one position


@pytest.mark.parametrize("colour", [False, True])
def test_features_are_timms_own_under_its_normalisation(build, colour):
    network = build("test_vit", f"preprocess.colour={colour}").eval()
    original = timm.create_model("test_vit", num_classes=0, img_size=64).eval()
    original.load_state_dict(network.trunks["test_vit"].network.state_dict())
    images = torch.rand(2, 3 if colour else 1, 64, 64)
    expected = original((images.expand(-1, 3, -1, -1) - 0.5) / 0.5)
    assert_close(network.image_signals({"image": images})["features"], expected)


def test_a_model_has_its_own_size_and_is_not_cut_unless_asked():
    def chosen(*overrides):
        config = load(["data=table", *overrides])
        return config.image_size, config.split

    assert chosen("backbone=vit_small_patch14_dinov2.lvd142m") == (224, "none")
    assert chosen("backbone=swinv2_tiny_window8_256") == (256, "none")
    assert chosen("backbone=swinv2_tiny_window8_256", "image_size=64", "split=stem") == (64, "stem")
    assert chosen("backbone=resnet34") == (224, "stage2")


def test_images_are_resized_to_whole_patches(build):
    network = build("vit_tiny_patch16_224", "image_size=44")
    assert (
        network.enter({"image": torch.rand(1, 1, 44, 44)})["vit_tiny_patch16_224"].shape[-1] == 48
    )


@pytest.mark.parametrize(
    ("name", "overrides"),
    [("Skip", []), ("Skip", ["backbone.detach=true"]), ("StatefulRoot", []), ("vectors", [])],
)
def test_a_network_that_cannot_be_cut_says_so_and_trains_whole(build, name, overrides):
    network = build(f"own_networks.{name}", *overrides)
    with pytest.raises(ConfigError, match=r"split: .* has no stage2.* stage4 or none"):
        SplitModel(network, "stage2")
    with pytest.raises(ConfigError, match=r"backbone\.freeze: .* has no stem"):
        build(f"own_networks.{name}", *overrides, "backbone.freeze=stem")
    assert_every_cut_is_unsplit(network)


def test_no_cut_divides_the_uses_of_a_shared_weight(build):
    network = build("own_networks.tied")
    assert network.cuts == ("stem", "stage1", "stage4")
    assert [network.trunks["custom"].part_of(layer) for layer in "123"] == ["stage1"] * 3
    assert_every_cut_is_unsplit(network)


def test_buffers_are_live_and_untouched_by_building(build):
    network = build("own_networks.stateful")
    state, prefix = SplitModel(network, "stem").client.state, "images.custom.network.1."
    assert state[prefix + "mean"] == state[prefix + "steps"] == 0
    images = torch.rand(2, 1, 64, 64)
    network({"image": images})
    assert state[prefix + "steps"] == 1
    assert_close(state[prefix + "mean"], network.trunks["custom"].network[0](images).mean() / 2)


def test_adapters_count_in_evaluation_too(build):
    network, batch = build("own_networks.Tokens", "backbone.lora=2"), torch.rand(2, 1, 64, 64)
    for tensor in network.trained_state().values():
        tensor.normal_()
    with torch.no_grad():
        assert_close(network.eval()({"image": batch}), network.train()({"image": batch}))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["backbone._target_=own_networks.Pair"], "returns a tuple"),
        (["backbone._target_=builtins.dict"], "must return a torch.nn.Module"),
        (["backbone._target_=own_networks.Plain", "backbone.channels=3"], r"\(2, 1, 96, 96\)"),
        (["backbone=test_vit", "view=volume", "backbone.weights=none"], "no 3D form"),
        (["backbone=test_vit.nothing"], "timm has no weights test_vit.nothing"),
        (["backbone=convnext_tyni"], "Did you mean convnext_tiny"),
        (["backbone=vit_7b_patch16_dinov3", "backbone.weights=none"], "limit is 2,000,000,000"),
        (["backbone=mlp", "backbone.table.hidden=[200000,200000]"], "limit is 100,000,000"),
        (["backbone=mlp", "backbone.lora=4"], "has none"),
        (["backbone.lora=4", "backbone.freeze=stage4"], "nothing to adapt"),
    ],
)
def test_a_network_that_cannot_train_is_refused_with_the_reason(overrides, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        fedad.train(*overrides, output_dir=tmp_path)


@pytest.mark.parametrize(
    "name", ["xcit_nano_12_p16_224", "mobilenetv3_small_050", "regnetx_002", "pit_ti_224"]
)
def test_other_timm_models_train_a_step(name):
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "timm_sample.py"))
    assert script["attempt"](name)[0] == "trains"
