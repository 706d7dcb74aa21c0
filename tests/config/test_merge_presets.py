import pytest

from fedad.config import load


@pytest.mark.parametrize("backbone", ["multi_input", "resnet18", "mlp"])
def test_the_radiographs_bring_a_frozen_trunk_whose_features_can_be_cached(backbone):
    config = load(["data=covid_cxr", f"backbone={backbone}"])
    assert (config.backbone.freeze, config.split) == ("stage4", "none")
    assert not config.augment.enabled


@pytest.mark.parametrize("change", ["backbone.freeze=stem", "backbone.weights=none"])
def test_the_frozen_trunks_settings_lapse_with_it(change):
    config, usual = load(["data=covid_cxr", change, "split=stage2"]), load([change])
    for key in ("optimizer", "lr", "batch_size", "clip", "weight_decay", "augment"):
        assert getattr(config, key) == getattr(usual, key)
    assert config.backbone.frozen == usual.backbone.frozen


@pytest.mark.parametrize(("preset", "rounds"), [("merge_covid", 100), ("merge_adni", 200)])
def test_a_preset_keeps_nothing_of_the_tuned_settings(preset, rounds):
    config = load([f"experiment={preset}"])
    backbone = config.backbone
    assert backbone == load(["experiment=merge_adni", "data=demo"]).backbone
    assert (backbone.name, backbone.weights, backbone.frozen) == ("multi_input", "none", ())
    assert (config.optimizer, config.lr, config.table_lr) == ("adam", 1e-4, None)
    assert (config.schedule, config.batch_size, config.rounds) == ("onecycle", 8, rounds)


def test_real_adni_is_registered_and_dealt_by_phase():
    config = load(["experiment=merge_adni"])
    assert (config.data.site_by, config.data.visits) == ("phase", "baseline")
    assert config.preprocess.register
    assert not load(["experiment=merge_adni", "data=demo"]).preprocess.register
