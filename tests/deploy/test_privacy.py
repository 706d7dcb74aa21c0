"""What a site's messages contain, and what a site refuses."""

import json

import numpy as np
import pandas as pd
import pytest
from safetensors.torch import load

from fedad.deploy.local import Policy
from fedad.errors import DataError, RunError
from fedad.models import tensors

TABLE_ONLY = "backbone.networks=[]"


def opened(frames, kind=None):
    parts = [frame.partition(b"\n") for _, frame in frames]
    messages = [(json.loads(header), load(body)) for header, _, body in parts]
    return [message for message in messages if kind in (None, message[0]["type"])]


def edited(hospitals, tmp_path, site, change):
    """A site's setting for a changed copy of its table."""
    change(hospitals.rows(site)).to_csv(tmp_path / "edited.csv", index=False)
    return {site: [f"data.table={tmp_path / 'edited.csv'}", f"data.root={hospitals.root / site}"]}


def test_by_default_a_site_sends_only_updates_and_sums(consortium, hospitals):
    consortium.policy = Policy()
    run = consortium.run("rounds=1")
    fields = {header["type"]: set(header) - {"type"} for header, _ in opened(consortium.sent)}
    assert fields == {
        "Offer": {"labels", "precision", "device"},
        "Census": {"people", "scans", "training", "withheld", "summary", "masked"}
        | {"id", "test_id", "features_id", "key"},
        "Done": set(),
        "Trained": {"steps", "loss", "loss_scale", "bytes_up", "bytes_down"},
        "Counts": {"confusion", "loss", "auc"},
    }
    model = tensors.read(run.path / "model.safetensors")[0]
    for header, sent in opened(consortium.sent):
        assert bool(sent) == (header["type"] == "Trained")
        assert all(tensor.shape == model[name].shape for name, tensor in sent.items())

    stored = [path.read_bytes() for path in run.path.rglob("*") if path.is_file()]
    everything = b"".join([*stored, *(frame for _, frame in consortium.sent)])
    headers = b"".join(frame.partition(b"\n")[0] for _, frame in consortium.sent)
    for secret in ("PATIENT", "picture-", str(hospitals.root)):
        assert secret.encode() not in everything
    for age in hospitals.rows("north")["age"]:
        assert str(age).encode() not in headers


def test_a_cut_is_u_shaped_and_each_side_keeps_to_its_own(consortium):
    consortium.policy = Policy("stage1")
    consortium.run("split=stage2", "rounds=1", "backbone.freeze=stage3")
    names = {name for _, sent in opened(consortium.sent, "Exchange") for name in sent}
    assert names == {"packet/resnet10t", "packet/features", "loss_scale"}
    given = {name for _, received in opened(consortium.received) for name in received}
    assert any("layer2" in name for name in given)
    assert not any("layer3" in name or "layer4" in name for name in given)


def test_u_shaped_gradients_reveal_labels_as_the_manual_warns(consortium):
    """The server averages the head, so it knows the direction that separates two classes."""
    settings = ["split=stage3", "rounds=1", "data.classes=[CN,AD]", "backbone.reads_table=false"]
    consortium.sites = ("south", "east")
    consortium.run(*settings, "u_shaped=false")
    south = [(site, frame) for site, frame in consortium.sent if site == "south"]
    labels = [sent["labels"] for _, sent in opened(south, "Exchange") if "labels" in sent]

    consortium.sent.clear()
    consortium.run(*settings)
    south = [(site, frame) for site, frame in consortium.sent if site == "south"]
    head = opened(consortium.received, "Train")[-1][1]["weights/head.image.1.weight"]
    gradients = [sent for header, sent in opened(south, "Exchange") if header["step"] == "backward"]
    guesses = [sent["packet/features"] @ (head[1] - head[0]) < 0 for sent in gradients]
    assert np.concatenate(guesses).tolist() == np.concatenate(labels).tolist()


@pytest.mark.parametrize(
    ("policy", "own", "job", "reason"),
    [
        (Policy(), [], ["split=stage4"], "split=stage4 needs the site's --allow-cut stage4"),
        (Policy("stage3"), [], ["split=stage2"], "--allow-cut stage2"),
        (Policy("stem"), [], ["split=stem", "u_shaped=false"], "--allow-labels"),
        (Policy(), ["data.features=[sex]"], [], "does not offer age"),
        (Policy(), [], ["data.categorical=[age]"], "lists age in data.categorical"),
        (Policy(), ["data.classes=[CN,AD]"], ["data.classes=[CN,MCI]"], "does not offer MCI"),
        (Policy(), [], ["data=demo"], "the site has data=table, and the job data=demo"),
        (Policy(fewest=30), [], [TABLE_ONLY], "fewer than 30 of its people would train"),
    ],
)
def test_a_site_refuses_before_it_says_anything(consortium, policy, own, job, reason):
    consortium.policy, consortium.own = policy, dict.fromkeys(consortium.sites, own)
    with pytest.raises(RunError, match=f"north: it refuses the job: .*{reason}.*\n  south: "):
        consortium.run(*job)
    assert {header["type"] for header, _ in opened(consortium.sent)} <= {"Offer", "Failure"}


def test_a_job_cannot_choose_the_column_that_is_the_label(consortium):
    swapped = ["data.columns.label=subject", "data.columns.subject=label"]
    assert consortium.run(TABLE_ONLY, *swapped).result["classes"] == ["CN", "MCI", "AD"]


def test_a_data_error_is_explained_at_the_site_only(consortium, hospitals, tmp_path, capsys):
    def misname(rows):
        return rows.assign(image=rows["image"].mask(rows.index == 3, "Jane-Doe.png"))

    consortium.own = edited(hospitals, tmp_path, "south", misname)
    with pytest.raises(RunError, match="south: its data or settings are at fault") as raised:
        consortium.run()
    assert "Jane-Doe.png" in capsys.readouterr().out
    assert "Jane" not in str(raised.value)
    assert not any(b"Jane" in frame for _, frame in consortium.sent)


def test_a_crash_sends_only_its_kind(consortium, monkeypatch, capsys):
    def crash(*arguments):
        raise KeyError("PATIENT-north-001")

    monkeypatch.setattr("fedad.training.client.Client.train", crash)
    with pytest.raises(RunError, match="north was lost in round 1: it failed with KeyError"):
        consortium.run(TABLE_ONLY)
    assert "PATIENT-north-001" in capsys.readouterr().out
    assert not any(b"PATIENT" in frame for _, frame in consortium.sent)


def test_values_of_few_people_are_left_out_of_the_summary(consortium, hospitals, tmp_path):
    consortium.run(TABLE_ONLY)
    cohort = pd.read_csv(next((tmp_path / "north").rglob("cohort.csv")))
    scans = cohort.loc[cohort["role"] == "train", "subject"].value_counts()
    assert scans.head(2).sum() == 4  # enough scans, but of too few people

    def single_out(rows):
        few = rows["subject"].isin(scans.index[:2])
        return rows.assign(sex=rows["sex"].mask(few, "XXY"), age=rows["age"].where(few))

    consortium.own = edited(hospitals, tmp_path, "north", single_out)
    consortium.sent.clear()
    run = consortium.run(TABLE_ONLY)
    north = [(site, frame) for site, frame in consortium.sent if site == "north"]
    columns = opened(north, "Census")[0][0]["summary"]["columns"]
    assert columns["age"]["moments"] is None
    assert set(columns["sex"]["categories"]) == {"F", "M"}
    assert "Site north reports rare values as missing in: age, sex." in run.result["notes"]


@pytest.mark.parametrize("job", [TABLE_ONLY, "split=stage4"])
def test_a_small_site_reports_no_counts(consortium, hospitals, tmp_path, job):
    consortium.own = edited(hospitals, tmp_path, "south", lambda rows: rows.head(8))
    run = consortium.run(job, "rounds=1")
    south = [(site, frame) for site, frame in consortium.sent if site == "south"]
    assert not opened(south, "Counts")
    assert not any(header["step"] == "infer" for header, _ in opened(south, "Exchange"))
    assert list(run.result["sites"]) == ["north"]
    assert "Site south has too few test people to report on them." in run.result["notes"]


def test_sites_that_cannot_work_together(consortium, hospitals):
    with pytest.raises(DataError, match="Nobody in training has the label SMC"):
        consortium.run(TABLE_ONLY, "data.classes=[CN,AD,SMC]")
    consortium.policy = Policy(fewest=6)
    with pytest.raises(DataError, match="Every site's validation set is smaller"):
        consortium.run(TABLE_ONLY)
    consortium.policy, consortium.sites = Policy(), ("north", "south")
    consortium.own = {"south": [f"data.table={hospitals.table('north')}"]}
    with pytest.raises(DataError, match="north, south read the same rows"):
        consortium.run(TABLE_ONLY)


def test_a_site_without_the_jobs_classes_takes_no_other_sites_rows(consortium, hospitals, tmp_path):
    rows = pd.read_csv(hospitals.root / "pooled.csv")
    rows.assign(label=rows["label"].mask(rows["site"] == "south", "SMC")).to_csv(tmp_path / "a.csv")
    consortium.sites = ("east", "south")
    consortium.own = {"south": [f"data.table={tmp_path / 'a.csv'}", f"data.root={hospitals.root}"]}
    with pytest.raises(RunError, match="south: it refuses the job: it has none of the labels"):
        consortium.run(TABLE_ONLY, "data.classes=[CN,AD]")


def test_image_features_of_few_people_are_withheld_and_noted(consortium, hospitals, tmp_path):
    def two_pictures(rows):
        return rows.assign(image=rows["image"].where(rows.index.isin([3, 4])))

    consortium.own = edited(hospitals, tmp_path, "south", two_pictures)
    run = consortium.run("backbone.freeze=stage4", "backbone.standardize=true", "rounds=1")
    south = [(site, frame) for site, frame in consortium.sent if site == "south"]
    assert [sent["count"] for _, sent in opened(south, "Done") if sent] == [0]
    assert "Site south reports rare values as missing in: image features." in run.result["notes"]
