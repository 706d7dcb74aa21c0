"""What a site's messages contain, and what a site refuses."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from msgspec.structs import replace

from fedad.deploy.machine import Consent
from fedad.errors import ConfigError, DataError, RunError

TABLE_ONLY = "backbone.networks=[]"
THREE = ("east", "north", "south")


def edited(hospitals, tmp_path, site, change):
    """A site's setting for a changed copy of its table."""
    change(hospitals.rows(site)).to_csv(tmp_path / "edited.csv", index=False)
    return {site: [f"data.table={tmp_path / 'edited.csv'}", f"data.root={hospitals.root / site}"]}


def rewrite(consortium, kind, change, sites=THREE):
    """Let `change(call)` at the requests of a kind on their way to some sites."""

    def relay(site, frame):
        header, _, body = frame.partition(b"\n")
        call = json.loads(header)
        if site in sites and call["request"]["type"] == kind:
            change(call)
        return json.dumps(call).encode() + b"\n" + body

    consortium.relay = relay


def test_the_server_receives_no_sites_own_update_or_counts(consortium, hospitals, monkeypatch):
    from fedad.deploy.masking import MaskedSum
    from fedad.deploy.site_job import SiteJob

    own, answer = [], SiteJob.answer

    def recorded(self, request, tensors):
        sums = answer(self, request, tensors)
        own.extend([sums] if self.name == "south" else [])
        return sums

    monkeypatch.setattr(SiteJob, "answer", recorded)
    consortium.sites, consortium.consent = THREE, Consent()
    run = consortium.run(TABLE_ONLY, "backbone.table.batch_norm=true", "agg=scaffold")

    fields = {header["type"]: set(header) - {"type"} for header, _ in consortium.answers()}
    assert fields == {
        "Offer": {"precision", "device", "min_people", "key"},
        "Plain": set(),
        "Masked": {"layout"},
        "Saved": {"scores"},
        "Relay": {"to"},
    }
    assert all(header["scores"] is None for header, _ in consortium.answers("Saved"))
    assert all(h["type"] == "Masked" or set(sent) <= {"sealed"} for h, sent in consortium.answers())
    # South lacks a class and has fewer people, yet nothing in its headers or sizes shows it.
    north, south = (consortium.answers("Masked", site) for site in ("north", "south"))
    assert [header for header, _ in north] == [header for header, _ in south]

    assert any("update/head.join.bias" in sums for sums in own)
    for sums, (header, sent) in zip(own, south, strict=True):
        alone = MaskedSum()
        alone.add(header["layout"], sent["words"])
        alone._words[-1] = 0  # as a server would, to read one message by itself
        with np.errstate(over="ignore", invalid="ignore"):
            read = alone.result()
        assert not any(torch.isclose(read[n].double(), t.double()).any() for n, t in sums.items())
    words = np.concatenate([sent["words"] for _, sent in consortium.answers("Masked")])
    assert len(np.unique(words)) == len(words)

    stored = [path.read_bytes() for path in run.path.rglob("*") if path.is_file()]
    everything = b"".join([*stored, *(frame for _, frame in consortium.sent)])
    for secret in ("PATIENT", "picture-", str(hospitals.root)):
        assert secret.encode() not in everything


def test_a_swapped_key_stops_the_job_before_any_data_is_summed(consortium):
    def swap(call):
        keys = call["request"]["keys"]
        keys["south"]["key"] = keys["east"]["key"]

    consortium.sites = THREE
    rewrite(consortium, "ShareKeys", swap, ["north"])
    with pytest.raises(RunError, match="north: the key given for site-south was not signed"):
        consortium.run(TABLE_ONLY)
    assert not consortium.answers("Masked")


@pytest.mark.parametrize(
    ("kind", "change", "reason"),
    [
        ("Train", lambda call: call.update(number=3), "asked for again, and no mask is used twice"),
        ("Train", lambda call: call["request"]["seeds"].pop("east"), "include every training site"),
        ("Train", lambda call: call["request"].update(lr_factor=0.5), "masks do not cancel"),
        ("ShareKeys", lambda call: call["request"]["keys"].pop("east"), "summed with exactly"),
    ],
)
def test_a_server_that_changes_the_protocol_gets_no_sum(consortium, kind, change, reason):
    consortium.sites = THREE
    rewrite(consortium, kind, change, ["north"])
    with pytest.raises(RunError, match=reason):
        consortium.run(TABLE_ONLY)


def test_a_site_fixes_the_set_that_it_is_summed_with(consortium):
    consortium.members, consortium.consent = THREE, Consent()
    with pytest.raises(RunError, match=r"exactly east, north, south.*--sum-with north,south"):
        consortium.run(TABLE_ONLY)
    consortium.consent = Consent(sum_with=frozenset(consortium.sites))
    assert consortium.run(TABLE_ONLY).result["masked"]


def test_an_overflow_stops_the_run_at_the_site(consortium):
    with pytest.raises(RunError, match=r"lost in round 1: its update/.* would overflow"):
        consortium.run(TABLE_ONLY, "optimizer=sgd", "lr=1e7", "table_lr=1e7", "batch_size=64")


@pytest.mark.parametrize(
    ("sites", "job", "options", "need"),
    [
        (THREE, [], {"quorum": 2}, "--quorum"),
        (THREE, ["fraction=0.5"], {}, "fraction=0.5"),
        (THREE, ["test_site=north"], {}, "test_site=north"),
        (("north",), [], {}, "a single training site"),
        (("north", "south"), ["test_site=south"], {}, "a single training site"),
    ],
)
def test_a_sites_own_values_need_its_consent(consortium, sites, job, options, need):
    consortium.sites, consortium.consents = sites, {"north": Consent()}
    with pytest.raises(RunError, match=f"part:\n  north: .*with {need} .*--allow-unmasked$"):
        consortium.run(TABLE_ONLY, *job, **options)
    assert {header["type"] for header, _ in consortium.answers()} <= {"Offer", "Failure"}


def test_a_sum_that_only_one_site_adds_to_is_not_asked_for(consortium, hospitals, tmp_path):
    consortium.own = edited(hospitals, tmp_path, "south", lambda rows: rows.assign(part="train"))
    consortium.own["south"].append("data.columns.role=part")
    with pytest.raises(DataError, match="Only one site reports on test people"):
        consortium.run(TABLE_ONLY)


def test_code_is_imported_only_where_it_is_allowed_and_the_same(consortium, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "site_loss.py").write_text(
        "import torch\ndef loss(x, y): return torch.nn.functional.cross_entropy(x, y) * 0 + 7"
    )
    job = consortium.job(TABLE_ONLY, "loss=custom", "loss._target_=site_loss.loss")
    unknown = replace(job, config=replace(job.config, loss={"_target_": "absent_module.loss"}))
    with pytest.raises(ConfigError, match=r"server refuses the job: .*--allow absent_module"):
        consortium.run(job=unknown)

    allowed = Consent(modules=("site_loss",))
    consortium.consents = {"server": allowed, "north": allowed}
    with pytest.raises(RunError, match=r"part:\n  south: it refuses .*--allow site_loss"):
        consortium.run(job=job)
    consortium.consent = allowed
    assert consortium.run(job=job).history["train_loss"].tolist() == [7, 7]

    rewrite(consortium, "Join", lambda call: call["request"]["job"].update(code="other"), ["north"])
    with pytest.raises(RunError, match=r"north: .*code is not the same .*site_loss.loss"):
        consortium.run(job=job)


def test_a_feature_that_gives_the_label_is_named_without_figures(consortium, hospitals, tmp_path):
    def rated(rows):
        return rows.assign(age=rows["age"] + 20 * (rows["label"] == "AD"))

    consortium.own = edited(hospitals, tmp_path, "south", rated)
    notes = [note for note in consortium.run(TABLE_ONLY).notes if "gives the label" in note]
    assert notes[0].important
    assert notes[0].startswith("At a site: The feature 'age'")
    assert not any(map(str.isdigit, notes[0]))


def test_a_cut_is_u_shaped_and_each_side_keeps_to_its_own(consortium):
    consortium.consent = Consent(cut="stage1")
    consortium.run("split=stage2", "rounds=1", "backbone.freeze=stage3")
    names = {name for _, sent in consortium.answers("Exchange") for name in sent}
    assert names == {"packet/resnet10t", "packet/features", "loss_scale", "steps", "share"}
    calls = [call for kind in ("Build", "Train", "Evaluate") for call in consortium.requests(kind)]
    given = {name for _, received in calls for name in received}
    assert any("layer2" in name for name in given)
    assert not any("layer3" in name or "layer4" in name for name in given)


def test_u_shaped_gradients_reveal_labels_as_the_manual_warns(consortium):
    """The server averages the head, so it knows the direction that separates two classes."""
    settings = ["split=stage3", "rounds=1", "data.classes=[CN,AD]", "backbone.reads_table=false"]
    consortium.sites, consortium.unmasked = ("south", "east"), True
    consortium.run(*settings, "u_shaped=false")
    labels = [
        sent["targets"] for _, sent in consortium.answers("Exchange", "south") if "targets" in sent
    ]

    consortium.sent.clear()
    consortium.run(*settings)
    head = consortium.requests("Train")[-1][1]["weights/head.image.1.weight"]
    gradients = [
        sent
        for header, sent in consortium.answers("Exchange", "south")
        if header["step"] == "backward"
    ]
    guesses = [sent["packet/features"] @ (head[1] - head[0]) < 0 for sent in gradients]
    assert np.concatenate(guesses).tolist() == np.concatenate(labels).tolist()


@pytest.mark.parametrize(
    ("consent", "own", "job", "reason"),
    [
        (Consent(), [], ["split=stage4"], "split=stage4 needs the site's --allow-cut stage4"),
        (Consent(cut="stage3"), [], ["split=stage2"], "--allow-cut stage2"),
        (Consent(cut="stem"), [], ["split=stem", "u_shaped=false"], "--allow-labels"),
        (Consent(), ["data.features=[sex]"], [], "does not offer age"),
        (Consent(), [], ["data.categorical=[age]"], "lists age in data.categorical"),
        (Consent(), ["data.classes=[CN,AD]"], ["data.classes=[CN,MCI]"], "does not offer MCI"),
        (Consent(), [], ["data.columns.role=split"], "the job has data.columns.role"),
        (Consent(), [], ["data.where=sex=F"], "data.where lacks some of the job's"),
        (Consent(), [], ["data.features=[*e*]"], r"does not offer \*e\*"),
        (Consent(), [], ["data=demo"], "the site has data=table, and the job data=demo"),
        (Consent(min_people=30), [], [TABLE_ONLY], "fewer than 30 of its people would train"),
    ],
)
def test_a_site_refuses_before_it_says_anything(consortium, consent, own, job, reason):
    consortium.consent, consortium.own = consent, dict.fromkeys(consortium.sites, own)
    with pytest.raises(RunError, match=f"north: it refuses the job: .*{reason}.*\n  south: "):
        consortium.run(*job)
    assert {header["type"] for header, _ in consortium.answers()} <= {
        "Offer",
        "Plain",
        "Masked",
        "Failure",
    }
    assert not consortium.requests("Describe")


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
    consortium.unmasked = True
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
    [sums] = [sent for _, sent in consortium.answers(site="north") if "table/count" in sent]
    assert sums["table/count"].tolist() == [0, 0]
    assert consortium.requests("Describe")[-1][0]["vocabulary"] == {"age": [], "sex": ["F", "M"]}
    assert "Site north reports rare values as missing in: age, sex." in run.result["notes"]


@pytest.mark.parametrize("job", [TABLE_ONLY, "split=stage4"])
def test_a_small_site_reports_no_counts(consortium, hospitals, tmp_path, job):
    consortium.own = edited(hospitals, tmp_path, "south", lambda rows: rows.head(8))
    consortium.unmasked = True
    run = consortium.run(job, "rounds=1")
    counts = [sent for _, sent in consortium.answers(site="south") if "confusion" in sent]
    assert counts
    assert not any(tensor.any() for sent in counts for tensor in sent.values())
    assert not any(
        header["step"] == "infer" for header, _ in consortium.answers("Exchange", "south")
    )
    assert list(run.result["sites"]) == ["north"]
    assert "Site south has too few test people to report on them." in run.result["notes"]


def test_sites_that_cannot_work_together(consortium, hospitals):
    with pytest.raises(DataError, match="Nobody in training has the label SMC"):
        consortium.run(TABLE_ONLY, "data.classes=[CN,AD,SMC]")
    consortium.consent = Consent(min_people=12)
    with pytest.raises(DataError, match="The validation set is smaller"):
        consortium.run(TABLE_ONLY)
    consortium.consent, consortium.sites = Consent(), ("north", "south")
    consortium.own = {"south": [f"data.table={hospitals.table('north')}"]}
    with pytest.raises(DataError, match="2 of the sites read the same rows"):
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
    consortium.unmasked = True
    run = consortium.run("backbone.freeze=stage4", "backbone.standardize=true", "rounds=1")
    assert [sent["count"] for _, sent in consortium.answers(site="south") if "sum" in sent] == [0]
    assert "Site south reports rare values as missing in: image features." in run.result["notes"]
