"""A clinic and an imaging centre with their own folders. All data is synthetic."""

import json
import shutil
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load as load_tensors

import fedad
from fedad.data.people import loose_id
from fedad.deploy.job import DeployedJob, configure
from fedad.deploy.machine import Consent, MachineSettings
from fedad.errors import ConfigError, DataError, RunError
from fedad.models import tensors

CLINIC, IMAGING = "north", "south"
FROZEN = ("backbone.freeze=stage4", "backbone.standardize=true", "augment.enabled=false")


class Parties:
    """North's people: the first four have no scan, and the last four are unknown to the clinic."""

    def __init__(self, hospitals, kits, folder):
        self.hospitals, self.kits, self.folder = hospitals, kits, folder
        rows = hospitals.rows("north")
        rows["age"] = rows.groupby("subject")["age"].transform("first")
        people = rows["subject"].unique()
        self.unshared = [*people[:4], *people[-4:]]
        shared = rows[~rows["subject"].isin(self.unshared)]
        self.pooled = shared.sort_values(
            "subject", key=lambda ids: ids.map(loose_id), kind="stable"
        )
        clinic = rows[~rows["subject"].isin(people[-4:])].drop_duplicates("subject")
        self.tables = {
            CLINIC: clinic.drop(columns="image").sort_values("label"),
            IMAGING: rows.loc[~rows["subject"].isin(people[:4]), ["image", "subject"]],
        }
        self.consents = {
            CLINIC: Consent(unmasked=True, gradients_to=IMAGING),
            IMAGING: Consent(outputs_to=CLINIC),
            "server": Consent(),
        }
        self.frames = {CLINIC: [], IMAGING: [], "server": []}  # what each one receives

    def relay(self, site, frame):
        return frame

    def run(self, *settings):
        from fedad.deploy.endpoint import SiteEndpoint
        from fedad.deploy.federation import Deployment

        def machine(name, *typed):
            typed = [f"output_dir={self.folder / name}", "device=cpu", *typed]
            return MachineSettings.typed(typed, self.consents[name], site=name != "server")

        def carry(sender, receiver, answer, frame):
            self.frames[receiver].append(frame)
            self.frames[sender].append(reply := answer(self.relay(receiver, frame)))
            return reply

        config = configure([*self.hospitals.small, "setting=vertical", *settings])
        job, channels = DeployedJob.of(config, [CLINIC, IMAGING], imaging=IMAGING), {}
        server = Deployment(job, machine("server"), channels)
        named = "image" in self.tables[CLINIC]
        own = {
            CLINIC: ["data.features=[age,sex]", *([] if named else ["data.columns.image=null"])],
            IMAGING: [f"data.root={self.hospitals.root / 'north'}"],
        }
        for name, table in self.tables.items():
            table.to_csv(path := self.folder / f"{name}.csv", index=False)
            settings = machine(name, "data=table", f"data.table={path}", *own[name])
            exchange = partial(carry, name, "server", partial(server.exchange, name))
            site = SiteEndpoint(self.kits[name], settings, exchange)
            channels[name] = partial(carry, "server", name, site.answer)
        return server.run()

    def kept(self, run, party):
        return self.folder / party / f"{run.path.name}-at-{party}"

    def in_one_place(self, run, *settings):
        """The same model, from the pooled rows in the roles that the clinic drew."""
        roles = (
            pd.read_csv(self.kept(run, CLINIC) / "cohort.csv").groupby("subject")["role"].first()
        )
        self.pooled.join(roles, on="subject").to_csv(self.folder / "pooled.csv", index=False)
        return fedad.train(
            *self.hospitals.small,
            f"data.table={self.folder / 'pooled.csv'}",
            f"data.root={self.hospitals.root / 'north'}",
            *("data.columns.role=role", "setting=centralized", "split=none", "oversample=false"),
            *("clients=1", f"output_dir={self.folder / 'pooled'}", *settings),
        )

    def branches(self, run):
        files = (next(self.kept(run, party).glob("*-branch.*")) for party in (CLINIC, IMAGING))
        return [tensors.read(path)[0] for path in files]


@pytest.fixture
def parties(hospitals, site_kits, tmp_path):
    return Parties(hospitals, site_kits, tmp_path)


def opened(frame):
    header, _, body = frame.partition(b"\n")
    header = json.loads(header)
    return header.get("request", header), load_tensors(body)


def test_the_parties_train_the_model_of_one_place_and_keep_their_branches(parties):
    settings = ("optimizer=sgd", "backbone.pool=[stage1]")
    run = parties.run(*settings)
    pooled = parties.in_one_place(run, *settings)
    table, image = parties.branches(run)
    expected = tensors.read(pooled.path / "model.safetensors")[0]
    torch.testing.assert_close({name: (table | image)[name] for name in expected}, expected)
    assert {name.split(".")[0] for name in table} <= {"table", "head"}
    assert not table.keys() & image.keys() and not run.model_files
    assert run.result["confusion"] == pooled.result["confusion"]

    cases = parties.folder / "cases.csv"
    images = f"{parties.hospitals.root / 'north'}/" + parties.pooled["image"]
    parties.pooled.assign(image=images).to_csv(cases, index=False)
    with pytest.raises(DataError, match=r"image-branch\.safetensors"):
        fedad.predict(run.path, cases)
    for path in parties.folder.glob("*/*-at-*/*-branch.safetensors"):
        shutil.copy(path, run.path)
    predicted = (fedad.predict(one.path, cases).filter(like="p_") for one in (run, pooled))
    pd.testing.assert_frame_equal(*predicted, atol=1e-5)


def test_no_party_receives_a_raw_value_an_image_or_an_unshared_id(parties, monkeypatch):
    from fedad.deploy.peers import Peers

    unsealed, unseal = {CLINIC: [], IMAGING: []}, Peers._open

    def record(peers, *arguments):
        unsealed[peers.name].append(frame := unseal(peers, *arguments))
        return frame

    monkeypatch.setattr(Peers, "_open", record)
    run = parties.run("rounds=1", "backbone.pool=[stage1]")

    def received(party):
        found = {}
        for header, sent in map(opened, unsealed[party]):
            found.setdefault(header["type"], set()).update(sent)
        return found

    assert received(IMAGING) == {
        "Match": {"request"},
        "Prepare": {"scans"},
        "Forward": {"pictures"},
        "Backward": {"gradient", "norm", "loss_scale"},
        **{kind: set() for kind in ("UseScans", "DescribeScans", "Train", "Evaluate", "EndRound")},
    }
    assert received(CLINIC) == {"Plain": {"setup", "response", "outputs", "norm"}, "Scans": set()}
    crossed = [opened(frame) for frames in unsealed.values() for frame in frames]
    widths = {t.shape[1:] for _, sent in crossed for t in sent.values() if t.is_floating_point()}
    assert widths == {(), (10,)}  # norms, and the branch's ten values for each scan

    # The order of the clinic's table follows the labels. Batches show neither that nor repeats.
    (keys,) = (header["keys"] for header, _ in crossed if header["type"] == "UseScans")
    assert keys == sorted(keys) and len(keys) == parties.pooled["subject"].nunique()
    asked = [opened(frame) for frame in unsealed[IMAGING]]
    trained = [asked[n - 1][1]["pictures"] for n, (_, t) in enumerate(asked) if "gradient" in t]
    cohort = pd.read_csv(parties.kept(run, CLINIC) / "cohort.csv")
    assert sorted(torch.cat(trained).tolist()) == list(cohort.index[cohort["role"] == "train"])

    seen = {who: b"".join(own + unsealed.get(who, [])) for who, own in parties.frames.items()}
    rows = parties.hospitals.rows("north")
    forms = (lambda age: repr(age).encode(), np.float32, np.float64)
    ages = [bytes(form(age)) for age in rows["age"] for form in forms]
    # Past the starting weights, among whose millions of bytes any four occur by chance.
    small = {
        who: b"".join(f for f in own if len(f) < 50_000) for who, own in parties.frames.items()
    }
    for who in (IMAGING, "server"):
        assert not any(age in small[who] + b"".join(unsealed.get(who, [])) for age in ages)
    assert b'"MCI"' not in seen[IMAGING]
    assert b"picture-north" not in seen[CLINIC] + seen["server"]
    assert b"patient-north" not in seen["server"].lower()
    assert f'"{loose_id(rows["subject"][10])}"'.encode() in seen[IMAGING]  # the search does find
    for name in parties.unshared:
        for form in (name, f'"{loose_id(name)}"'):
            assert not any(form.encode() in everything for everything in seen.values())
    names = {name for frame in parties.frames["server"] for name in opened(frame)[1]}
    assert not any(name.startswith(("update/", "buffers/", "outputs", "grad")) for name in names)


def test_a_job_resumes_after_the_imaging_centre_is_lost(parties):
    from fedad.deploy.messages import PeerError

    def cut_in_round_3(site, frame):
        rounds = [opened(own)[0].get("round") for own in parties.frames[CLINIC]]
        if site == IMAGING and 3 in rounds:
            raise PeerError("it cannot be reached")
        return frame

    settings = (*FROZEN, "rounds=4")
    parties.relay = cut_in_round_3
    with pytest.raises(RunError, match=f"Site {IMAGING} was lost in round 3"):
        parties.run(*settings)
    del parties.relay
    parties.frames[CLINIC].clear()
    run = parties.run(*settings)
    asked = [opened(frame)[0] for frame in parties.frames[CLINIC]]
    assert [own["round"] for own in asked if own["type"] == "Train"] == [3, 4]
    expected = parties.in_one_place(run, *settings).history["val_loss"].tolist()
    assert run.history["val_loss"].tolist() == pytest.approx(expected, rel=1e-5)


def test_a_relayed_call_cannot_be_altered(parties):
    parties.relay = lambda site, frame: (
        frame[:-1] + bytes([frame[-1] ^ 1]) if b'"Relayed"' in frame[:80] else frame
    )
    with pytest.raises(RunError, match=f"{IMAGING}: it had no usable message"):
        parties.run()


def test_a_clinic_with_several_rows_a_person_must_name_the_scans(parties, capsys):
    parties.tables[CLINIC] = parties.hospitals.rows("north").drop(columns="image")
    with pytest.raises(RunError, match="its data or settings are at fault"):
        parties.run(*FROZEN)
    assert "unclear which scan" in "".join(capsys.readouterr())
    parties.tables[CLINIC] = rows = parties.hospitals.rows("north")
    run = parties.run(*FROZEN, "rounds=1")
    assert run.result["data"]["scans"] == rows["image"].isin(parties.tables[IMAGING]["image"]).sum()


def test_parties_with_nobody_in_common_get_a_clear_error(parties):
    parties.tables[IMAGING] = parties.tables[IMAGING].assign(subject=lambda t: "X" + t["subject"])
    with pytest.raises(DataError, match="north and south have no people in common"):
        parties.run()


@pytest.mark.parametrize(
    ("party", "consent", "needed"),
    [
        (CLINIC, Consent(unmasked=True, labels=True), "--allow-gradients-to south"),
        (CLINIC, Consent(unmasked=True, gradients_to="east"), "--allow-gradients-to south"),
        (CLINIC, Consent(gradients_to=IMAGING), "--allow-unmasked"),
        (IMAGING, Consent(unmasked=True), "--allow-outputs-to north"),
        (IMAGING, Consent(outputs_to=CLINIC, budget=1.0), "privacy budget"),
    ],
)
def test_each_party_must_consent(parties, party, consent, needed):
    parties.consents[party] = consent
    with pytest.raises(RunError, match=needed):
        parties.run()
    assert {opened(frame)[0]["type"] for frame in parties.frames["server"]} == {"Offer", "Failure"}


def test_oversampling_and_a_missing_imaging_centre_are_refused(parties):
    with pytest.raises(ConfigError, match="oversample=true"):
        parties.run("oversample=true")
    with pytest.raises(ConfigError, match="--images-at"):
        DeployedJob.of(configure([*parties.hospitals.small, "setting=vertical"]), ["a", "b"])
