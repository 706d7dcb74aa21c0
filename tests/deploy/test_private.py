"""A private job across sites: what leaves them, and their lifetime budget."""

import json

import pytest
import torch
from msgspec.structs import replace

import fedad
from fedad.deploy.ledger import Entry, Ledger, OverBudget
from fedad.deploy.machine import Consent
from fedad.errors import DataError, RunError
from fedad.privacy import mechanism
from fedad.results.summary import describe

PRIVATE = ["privacy.epsilon=2", "data.classes=[CN,MCI,AD]", "backbone.freeze=stage4"]


def ledger(consortium, site="north"):
    return Ledger(consortium.folder / site / "privacy-ledger.json")


def test_a_masked_private_job_runs_and_is_reported(consortium, tmp_path):
    consortium.consent = Consent()
    run = consortium.run(*PRIVATE)
    result = run.result
    assert 1.97 < result["privacy"]["epsilon"] <= 2
    assert result["masked"]
    assert result["test"]["auc"] == result["privacy"]["test"]["auc"]
    assert [result["scans"], result["people"], result["data"]["people"]] == [None] * 3
    assert "Noise (SD)" in describe(run)
    assert ledger(consortium).spent() == (2, 1e-5)
    fedad.report(run.path, output=tmp_path / "report")
    assert "epsilon 2 and delta 1e-05" in (tmp_path / "report" / "report.html").read_text()
    # A finished run is only opened, and costs nothing more.
    assert consortium.run(*PRIVATE).path == run.path
    assert ledger(consortium).spent() == (2, 1e-5)


def test_apart_from_the_noisy_sums_nothing_sent_depends_on_the_people(
    consortium, hospitals, monkeypatch, tmp_path
):
    """With each noisy sum replaced by a constant, other people must give the very same frames."""
    monkeypatch.setattr(mechanism, "add_noise", lambda exact, *_: torch.full(exact.shape, 7.0))
    consortium.unmasked = True

    def transcript(folder):
        consortium.folder, consortium.sent, consortium.received = tmp_path / folder, [], []
        consortium.run(*PRIVATE)
        asked = [json.loads(f.partition(b"\n")[0]) for s, f in consortium.received if s == "north"]
        sent = [frame for site, frame in consortium.sent if site == "north"]
        pairs = [(call["request"], frame) for call, frame in zip(asked, sent, strict=True)]
        # A job's key is random, and the hashes are keyed with a secret of the site's.
        frames = [frame for request, frame in pairs if request.get("topic") != "hashes"]
        return [json.loads(frames[0].partition(b"\n")[0]) | {"key": None}, *frames[1:]]

    before = transcript("all")
    rows = hospitals.rows("north").iloc[:2].assign(label="CN", sex="RARE", age=[1e30, None])
    rows["image"] = [str(hospitals.root / "north" / name) for name in rows["image"]]
    rows.to_csv(tmp_path / "other.csv", index=False)
    monkeypatch.setattr(consortium.hospitals.__class__, "table", _other(hospitals, tmp_path))
    assert transcript("few") == before


def _other(hospitals, tmp_path):
    root = hospitals.root
    return lambda _, site: tmp_path / "other.csv" if site == "north" else root / site / "scans.csv"


def test_labels_must_be_declared(consortium):
    with pytest.raises(RunError, match="labels that occur at a site are private"):
        consortium.run("privacy.epsilon=2")


def test_a_lifetime_budget_stops_jobs_before_any_site_pays(consortium):
    consortium.consents = {"north": replace(consortium.consent, budget=3)}
    with pytest.raises(RunError, match=r"a job needs privacy\.epsilon"):
        consortium.run()
    consortium.run(*PRIVATE)
    with pytest.raises(RunError, match="has spent 2 of its lifetime budget of 3"):
        consortium.run(*PRIVATE, "seed=1")
    assert ledger(consortium).spent()[0] == ledger(consortium, "south").spent()[0] == 2


def test_a_job_that_crashed_has_paid_and_resumes_for_free(consortium):
    consortium.consents = {"north": replace(consortium.consent, budget=2)}
    consortium.unmasked = True

    def crash(site, frame):
        return b"" if site == "south" and len(consortium.requests("Train")) > 2 else frame

    consortium.tamper = crash
    with pytest.raises(RunError, match="lost in round 2"):
        consortium.run(*PRIVATE)
    assert ledger(consortium).spent()[0] == 2
    consortium.tamper = lambda site, frame: frame
    assert consortium.run(*PRIVATE).status == "finished"
    assert len(ledger(consortium).entries()) == 1
    updates = [frame for s, frame in consortium.sent if s == "south" and b"update/" in frame]
    assert len(updates) == 3
    assert updates[1] == updates[2]


def test_a_closed_run_answers_no_more(consortium):
    consortium.unmasked = True

    def close_first(site, frame):
        if b'"type":"Train"' in frame.partition(b"\n")[0]:
            for ticket in consortium.folder.glob(f"{site}/*/checkpoints/ticket"):
                ticket.unlink()
        return frame

    consortium.relay = close_first
    with pytest.raises(RunError, match="the run was closed"):
        consortium.run(*PRIVATE)


def test_the_ledger_counts_delta_and_refuses_damage(tmp_path):
    own = Ledger(tmp_path / "ledger.json", budget=10, budget_delta=1.5e-5)
    own.charge(Entry("a", "1", 1, 1e-5))
    own.charge(Entry("a", "1", 1, 1e-5))
    with pytest.raises(OverBudget, match="delta"):
        own.charge(Entry("a", "2", 1, 1e-5))
    own.path.write_text("[{")
    with pytest.raises(DataError, match="damaged"):
        own.charge(Entry("b", "3", 1, 1e-9))
