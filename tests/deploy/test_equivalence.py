"""Sites that read only their own folders arrive at the simulator's model."""

import re

import pandas as pd
import pytest
import timm
import torch
from safetensors.torch import save_file

from fedad.deploy.holdings import kit_name

FROZEN = "backbone.freeze=stage4 backbone.standardize=true augment.enabled=false"


@pytest.mark.parametrize(
    "settings",
    [
        "split=none agg=fedbn",
        "split=stage2 u_shaped=true agg=scaffold",
        "split=stage1 u_shaped=false splitfed=v2 quantize=true backbone.freeze=stem",
        "split=stage3 u_shaped=false agg=fedbn precision=fp16 rounds=1",
        f"split=stage2 u_shaped=true {FROZEN} precision=bf16 rounds=1",
        "backbone.networks=[] split=none agg=fedadam fraction=0.5 rounds=4 fold=2",
        "backbone.networks=[] split=none data.classes=[ad,cn] local_epochs=2",
    ],
)
def test_the_model_is_the_simulators(consortium, hospitals, tmp_path, assert_same_run, settings):
    consortium.policy = type(consortium.policy)("stem", labels=True, fewest=1)
    simulated = hospitals.simulate(tmp_path / "simulated", *settings.split())
    assert_same_run(consortium.run(*settings.split()), simulated)


def test_sites_get_frozen_weights_from_the_server(consortium, hospitals, tmp_path, assert_same_run):
    """The second set of weights must not meet the first one's cached features."""
    for seed in range(2):
        torch.manual_seed(seed)
        file = tmp_path / f"secret-place-{seed}.safetensors"
        save_file(timm.create_model("resnet10t").state_dict(), file)
        settings = ["split=none", f"backbone.weights={file}", *FROZEN.split()]
        simulated = hospitals.simulate(tmp_path / "simulated", *settings)
        assert_same_run(consortium.run(*settings), simulated)
    assert not any(b"secret-place" in frame for _, frame in consortium.received)


def test_roles_and_predictions_stay_at_the_sites(consortium, hospitals, tmp_path):
    settings = ["backbone.networks=[]", "split=none"]
    simulated, run = (
        hospitals.simulate(tmp_path / "simulated", *settings),
        consortium.run(*settings),
    )
    assert run.result["deployed"]
    assert run.cohort is None
    assert run.predictions is None
    for site in consortium.sites:
        kept = tmp_path / site / f"{run.path.name}-at-{site}"
        for name, pooled in (("cohort", simulated.cohort), ("predictions", simulated.predictions)):
            found = pd.read_csv(kept / f"{name}.csv").drop(columns="image")
            expected = pooled.loc[pooled["site"] == site, found.columns].reset_index(drop=True)
            pd.testing.assert_frame_equal(found, expected, atol=1e-6)
        assert run.result["sites"][site]["test"] == simulated.result["sites"][site]["test"]


@pytest.mark.parametrize(
    ("site", "kit"),
    [("Zürich", "Zurich"), ("Århus (DK)", "Arhus-DK"), ("St. Mary's", "St-Mary-s"), ("01", "01")],
)
def test_a_kit_bears_its_sites_name_in_plain_letters(site, kit):
    assert kit_name(site) == kit_name(kit) == kit


def test_sites_in_any_script_get_kits_of_their_own():
    kits = {kit_name(site) for site in ("北京", "上海", "Tromsø", "Tromsæ", "Москва", "x" * 99)}
    assert len(kits) == 6
    assert all(re.fullmatch(r"[A-Za-z0-9][\w-]{0,49}", kit, re.ASCII) for kit in kits)


def test_a_site_given_the_pooled_table_takes_its_own_rows(consortium, hospitals):
    consortium.own = {"south": [f"data.table={hospitals.root / 'pooled.csv'}"]}
    data = consortium.run("backbone.networks=[]").result["data"]
    assert data["scans"] == len(hospitals.rows("north")) + len(hospitals.rows("south"))


def test_a_finished_run_is_not_trained_again(consortium):
    first = consortium.run("backbone.networks=[]")
    consortium.received.clear()
    assert consortium.run("backbone.networks=[]").path == first.path
    assert not any(b'"Train"' in frame for _, frame in consortium.received)
