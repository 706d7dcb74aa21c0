"""Sites that read only their own folders arrive at the simulator's model."""

import json
import re
import shutil

import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

import fedad
from fedad.config import load
from fedad.deploy import site_data
from fedad.deploy.job import kit_name
from fedad.deploy.machine import Consent
from fedad.errors import DataError

FROZEN = "backbone.freeze=stage4 backbone.standardize=true augment.enabled=false"
EVERYTHING = Consent(unmasked=True, cut="stem", labels=True, min_people=1)
THREE = ("east", "north", "south")


@pytest.mark.parametrize(
    "settings",
    [
        "split=none agg=fedbn",
        "split=stage2 u_shaped=true agg=scaffold",
        "split=stage1 u_shaped=false splitfed=v2 quantize=true backbone.freeze=stem",
        "split=stage3 u_shaped=false agg=fedbn precision=fp16 rounds=1",
        f"split=stage2 u_shaped=true {FROZEN} precision=bf16 rounds=1",
        "backbone.networks=[test_vit] backbone.lora=2 split=stage2 u_shaped=false rounds=1",
        "split=stage1 u_shaped=true backbone.freeze=stage3 augment.enabled=false rounds=1",
        "backbone.networks=[] split=none agg=fedadam fraction=0.5 rounds=4 fold=2",
        "backbone.networks=[] split=none data.classes=[ad,cn] local_epochs=2",
    ],
)
def test_the_model_is_the_simulators(consortium, hospitals, tmp_path, assert_same_run, settings):
    consortium.unmasked, consortium.consent = True, EVERYTHING
    simulated = hospitals.simulate(tmp_path / "simulated", *settings.split())
    assert_same_run(consortium.run(*settings.split()), simulated, tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        "split=none agg=scaffold rounds=3",
        "split=stage2 u_shaped=true agg=fedbn",
        f"split=none {FROZEN} agg=ridge",
        f"split=none {FROZEN} agg=ridge agg.within_site=true agg.dimensions=100",
        "backbone.networks=[] split=none data.classes=[CN,AD] threshold=youden recalibrate=true",
        f"split=none {FROZEN} agg=ridge agg.dimensions=100 backbone.grid=2 backbone.pool=[stem]",
        "backbone.networks=[] split=none agg=fedadam rounds=20 fold=1 folds=3",
        "backbone.networks=[] split=none agg=fedbn backbone.table.batch_norm=true test_site=south",
    ],
)
def test_masks_change_no_weight_by_more_than_1e_5(
    consortium, hospitals, tmp_path, assert_same_run, settings
):
    consortium.sites, consortium.consent = THREE, EVERYTHING
    simulated = hospitals.simulate(tmp_path / "simulated", *settings.split(), table="three.csv")
    run = consortium.run(*settings.split())
    assert run.result["masked"]
    assert_same_run(run, simulated, tmp_path, rtol=0, atol=1e-5)


def test_masked_sums_give_the_scores_of_the_pooled_predictions(consortium, hospitals, tmp_path):
    consortium.sites, settings = THREE, ["backbone.networks=[]", "split=none"]
    due = hospitals.simulate(tmp_path / "simulated", *settings, table="three.csv").result
    found = consortium.run(*settings).result
    assert "sites" not in found
    assert found["people"] == due["people"]
    assert found["baseline"] == pytest.approx(due["baseline"])
    assert found["test"] == pytest.approx({name: due["test"][name] for name in found["test"]})
    assert found["within"]["test"] == pytest.approx(due["within"]["test"])
    for name in ("accuracy", "balanced_accuracy"):
        assert found["site_baseline"][name] == pytest.approx(due["site_baseline"][name])
    for name in ("accuracy", "auc"):
        assert found["intervals"][name] == pytest.approx(due["intervals"][name], abs=0.05)


def test_a_site_predicts_with_its_personal_model(consortium, hospitals, tmp_path):
    run = consortium.run("agg=fedbn", "split=stage2", "rounds=1")
    kept = tmp_path / "north" / f"{run.path.name}-at-north"
    shutil.copytree(kept / "clients", run.path / "clients")
    due = pd.read_csv(kept / "predictions.csv")
    found = fedad.predict(run.path, hospitals.table("north"), client="north")
    found = found.set_index(found["image"].map(lambda path: str(path).rpartition("/")[2]))
    assert found.loc[due["image"], "p_AD"].tolist() == pytest.approx(due["p_AD"].tolist(), abs=1e-4)


def test_each_site_keeps_given_roles(consortium, hospitals, tmp_path):
    def roles(run):
        return pd.read_csv(tmp_path / "north" / f"{run.path.name}-at-north" / "cohort.csv")["role"]

    first = consortium.run("backbone.networks=[]")
    assert not roles(consortium.run("backbone.networks=[]", "seed=1")).equals(roles(first))
    consortium.own = {"north": [f"roles_from={tmp_path / 'north' / first.path.name}-at-north"]}
    assert roles(consortium.run("backbone.networks=[]", "seed=1")).equals(roles(first))

    rows = hospitals.rows("north")
    rows["part"] = [("train", "val", "test", "train")[int(s[-3:]) % 4] for s in rows["subject"]]
    rows.to_csv(tmp_path / "a.csv", index=False)
    table = [f"data.table={tmp_path / 'a.csv'}", f"data.root={hospitals.root / 'north'}"]
    consortium.own = {"north": [*table, "data.columns.role=part"]}
    run = consortium.run("backbone.networks=[]")
    assert roles(run).tolist() == rows["part"].tolist()
    assert "At a site: it has its own data.columns.role." in run.notes


def test_a_pattern_names_the_same_columns_at_every_site(consortium):
    consortium.own = {site: ["data.features=[*ge,sex]"] for site in consortium.sites}
    for features in ("[sex,*ge]", "[sex,age]"):
        run = consortium.run("backbone.networks=[]", f"data.features={features}")
        assert run.config["data"]["features"] == ["sex", "age"]


def test_sites_get_frozen_weights_from_the_server(consortium, hospitals, tmp_path, assert_same_run):
    """The second set of weights must not meet the first one's cached features."""
    consortium.unmasked = True
    for seed in range(2):
        torch.manual_seed(seed)
        file = tmp_path / f"secret-place-{seed}.safetensors"
        save_file(timm.create_model("resnet10t").state_dict(), file)
        settings = ["split=none", f"backbone.weights={file}", *FROZEN.split()]
        simulated = hospitals.simulate(tmp_path / "simulated", *settings)
        assert_same_run(consortium.run(*settings), simulated)
    assert not any(b"secret-place" in frame for _, frame in consortium.received)


def test_roles_and_predictions_stay_at_the_sites(consortium, hospitals, tmp_path):
    consortium.unmasked, settings = True, ["backbone.networks=[]", "split=none"]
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
        own = json.loads((kept / "scores.json").read_text())["test"]
        assert run.result["sites"][site]["test"] == own
        assert own.items() >= simulated.result["sites"][site]["test"].items()
        assert not (kept / "checkpoints").exists()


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


def test_a_site_refuses_a_table_of_several_other_sites(hospitals, tmp_path):
    def rows(table, *overrides):
        config = load(
            ["data=table", f"data.table={table}", f"data.root={hospitals.root}", *overrides]
        )
        return len(site_data.read(config.data, "elsewhere").rows)

    pooled = pd.read_csv(table := hospitals.root / "pooled.csv")
    with pytest.raises(DataError, match=r"but not elsewhere.*data\.columns\.site=null"):
        rows(table)
    assert rows(table, "data.columns.site=null") == len(pooled)
    pooled.assign(site="north").to_csv(tmp_path / "one.csv", index=False)
    assert rows(tmp_path / "one.csv") == len(pooled)


def test_a_finished_run_is_not_trained_again(consortium):
    first = consortium.run("backbone.networks=[]")
    consortium.received.clear()
    assert consortium.run("backbone.networks=[]").path == first.path
    assert not consortium.requests("Train")


def test_a_search_is_tested_later_without_training(
    consortium, hospitals, tmp_path, assert_same_run, capsys
):
    consortium.unmasked, consortium.consent = True, EVERYTHING
    settings = ["backbone.networks=[]", "split=none", "agg=fedbn", "backbone.table.batch_norm=true"]
    run = consortium.run(*settings, "search=true")
    assert not run.tested and not list(tmp_path.rglob("predictions.csv"))
    assert list(fedad.report(run).tables) == ["search-ranking"]
    tested = consortium.run(*settings)
    assert f"Resuming after round {run.result['rounds']}." in capsys.readouterr().out
    simulated = hospitals.simulate(tmp_path / "simulated", *settings)
    assert_same_run(tested, simulated, tmp_path)
    pooled = {f"data.{key}": simulated.config["data"][key] for key in ("table", "root")}
    pooled["cache_dir"] = tmp_path / "elsewhere"  # a computer that never ran the simulation
    scored = fedad.evaluate(tested, data="table", output_dir=tmp_path / "scored", **pooled)
    assert scored.result["scans"] == len(simulated.cohort)
    assert "list of people stayed at its sites" in capsys.readouterr().out


@pytest.mark.parametrize(
    "settings",
    [
        "split=none agg=scaffold",
        "split=stage2 u_shaped=false agg=fednova backbone.fusion=sum",
        f"split=none {FROZEN} agg=ridge",
    ],
)
def test_masked_sites_with_different_inputs(
    consortium, hospitals, tmp_path, assert_same_run, settings
):
    consortium.sites, consortium.consent = THREE, EVERYTHING
    consortium.own = {"east": ["data.columns.image=null"], "north": ["data.features=[]"]}
    words = [*settings.split(), "withhold=[image=east,table=north]"]
    simulated = hospitals.simulate(tmp_path / "simulated", *words, table="three.csv")
    run = consortium.run(*settings.split())
    assert run.result["masked"]
    assert any("A site has no table" in note for note in run.notes if note.important)
    assert_same_run(run, simulated, tmp_path, rtol=0, atol=1e-5)


def test_a_site_may_have_only_some_of_a_rows_images(
    consortium, hospitals, tmp_path, assert_same_run
):
    pooled = pd.read_csv(hospitals.root / "pooled.csv")
    pooled["pet"] = [f"pet-{row}.png" for row in pooled.index]
    for image, pet in zip(pooled["image"], pooled["pet"], strict=True):
        Image.open(hospitals.root / image).rotate(90).save(tmp_path / pet)
    pooled["image"] = [hospitals.root / image for image in pooled["image"]]
    pooled.to_csv(tmp_path / "two.csv", index=False)
    both, table = "data.columns.image=[image,pet]", f"data.table={tmp_path / 'two.csv'}"
    settings = (both, "split=stage2", "u_shaped=false")
    simulated = hospitals.simulate(tmp_path / "simulated", *settings, table, "withhold=[pet=south]")
    consortium.own = {"north": [both, table]}
    with pytest.raises(DataError, match="Only one site has one of the model's inputs"):
        consortium.run(*settings)
    consortium.unmasked = True
    assert_same_run(consortium.run(*settings), simulated, tmp_path)
