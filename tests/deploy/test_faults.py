"""Bad updates, lost sites, the quorum and resuming."""

import json

import pytest
import torch
from safetensors.torch import load, save

from fedad.deploy.messages import Fault
from fedad.errors import ConfigError, RunError
from fedad.models import tensors
from fedad.results.run import Run

TABLE_ONLY = ["backbone.networks=[]", "backbone.table.batch_norm=true", "split=none"]
BIAS = "head.join.bias"


def spoil(consortium, kind, change, *, after=0):
    """Let `change(header, tensors)` at south's messages of a kind, but for the first few."""
    seen = []

    def tamper(site, frame):
        line, _, body = frame.partition(b"\n")
        header, sent = json.loads(line), load(body)
        if site != "south" or header["type"] != kind:
            return frame
        seen.append(kind)
        replaced = len(seen) > after and change(header, sent)
        return replaced if type(replaced) is bytes else b"\n".join([encode(header), save(sent)])

    consortium.tamper = tamper


def encode(header):
    return json.dumps(header).encode()


def vanish(header, sent):
    raise Fault("it was silent")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda h, t: t.update({BIAS: t[BIAS] * torch.nan}), f"not finite in {BIAS}"),
        (lambda h, t: t.update({BIAS: t[BIAS] / 0}), f"not finite in {BIAS}"),
        (lambda h, t: t.update({BIAS: t[BIAS][:1]}), r"float32 \[1\] instead of .*\[3\]"),
        (lambda h, t: t.update({BIAS: t[BIAS].half()}), "float16 .* instead of torch.float32"),
        (lambda h, t: t.__delitem__(BIAS), f"lacks {BIAS}"),
        (lambda h, t: t.update(extra=torch.ones(1)), "unknown tensor extra"),
        (lambda h, t: t.update({"table.1.running_var": -torch.ones(50)}), "negative variance"),
        (lambda h, t: h.update(loss=None), "loss is not finite"),
        (lambda h, t: h.update(steps=-1), "cannot be read"),
        (lambda h, t: encode(h) + b"\n" + save(t)[:-9], "cannot be read"),
        (lambda h, t: b"", "cannot be read"),
    ],
)
def test_a_bad_update_stops_the_run_unused(consortium, change, reason):
    spoil(consortium, "Trained", change, after=1)
    with pytest.raises(RunError, match=f"Site south was lost in round 2: .*{reason}"):
        consortium.run(*TABLE_ONLY)
    [run] = Run.find(consortium.folder / "server")
    assert (run.status, len(run.history)) == ("failed", 1)
    assert "south" in run.result["error"]


@pytest.mark.parametrize(
    "change", [{"confusion": [[1, 2], [3]]}, {"confusion": [[99] * 3] * 3}, {"loss": None}]
)
def test_bad_counts_stop_the_run(consortium, change):
    spoil(consortium, "Counts", lambda header, sent: header.update(change))
    with pytest.raises(RunError, match="south was lost in the validation of round 1"):
        consortium.run(*TABLE_ONLY)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda h, t: t["packet/resnet10t"].fill_(torch.nan), "its batch is not finite"),
        (lambda h, t: t.update({"packet/resnet10t": torch.ones(2, 3)}), "cannot use its batch"),
        (lambda h, t: h.update(step="infer"), "out of turn"),
    ],
)
def test_a_bad_batch_stops_the_run(consortium, change, reason):
    spoil(consortium, "Exchange", change)
    with pytest.raises(RunError, match=f"south was lost in round 1: .*{reason}"):
        consortium.run("split=stage3", "splitfed=v2")


def test_a_stopped_run_resumes_as_if_unbroken(consortium, hospitals, tmp_path, assert_same_run):
    settings = [*TABLE_ONLY, "rounds=4", "agg=scaffold"]
    spoil(consortium, "Trained", vanish, after=2)
    with pytest.raises(RunError, match=r"south was lost in round 3: it was silent.*repeat"):
        consortium.run(*settings)
    del consortium.tamper
    consortium.received.clear()
    run = consortium.run(*settings)
    assert sum(b'"Train"' in frame for _, frame in consortium.received) == 2 * 2
    assert_same_run(run, hospitals.simulate(tmp_path / "simulated", *settings))
    assert run.result["absent"] == {}


def test_under_a_quorum_the_others_go_on_and_the_absence_is_recorded(consortium):
    consortium.sites = ("east", "north", "south")
    spoil(consortium, "Trained", lambda header, sent: sent[BIAS].fill_(torch.nan), after=1)
    run = consortium.run(*TABLE_ONLY, "rounds=3", quorum=2)
    assert run.history["absent"].tolist() == ["", "south", "south"]
    assert run.result["absent"] == {"south": [2, 3]}
    assert list(run.result["sites"]) == ["east", "north"]
    assert any("south was lost in round 2" in note for note in run.result["notes"])
    assert all(t.isfinite().all() for t in tensors.read(run.path / "model.safetensors")[0].values())


def test_a_loss_does_not_look_like_a_change_of_the_model(consortium):
    """With nothing learnt, the validation loss stays where it was when south leaves."""
    spoil(consortium, "Trained", vanish, after=1)
    run = consortium.run("backbone.networks=[]", "lr=1e-12", quorum=1)
    assert run.history["val_loss"][1] == pytest.approx(run.history["val_loss"][0])


def test_a_site_lost_in_the_test_is_recorded(consortium):
    spoil(consortium, "Counts", vanish, after=2)
    run = consortium.run(*TABLE_ONLY, quorum=1)
    assert run.result["absent"] == {"south": []}
    assert any("lost in the test" in note for note in run.result["notes"])


def test_a_site_that_cannot_keep_its_results_says_so_before_training(consortium, tmp_path, capsys):
    (tmp_path / "south").write_text("a file where the site's output_dir should be")
    with pytest.raises(RunError, match="cannot take part:\n  south: its data or settings"):
        consortium.run(*TABLE_ONLY)
    assert f"cannot write {tmp_path / 'south'}" in capsys.readouterr().out


def test_a_round_whose_only_site_is_lost_stops_the_run(consortium):
    spoil(consortium, "Trained", vanish)
    with pytest.raises(RunError, match="No other site was drawn"):
        consortium.run(*TABLE_ONLY, "fraction=0.5", "rounds=9", quorum=1)


def test_no_site_may_miss_the_start(consortium):
    spoil(consortium, "Offer", vanish)
    with pytest.raises(RunError, match="cannot take part:\n  south: it was silent"):
        consortium.run(*TABLE_ONLY, quorum=1)


def test_a_shared_half_allows_no_quorum(consortium):
    with pytest.raises(ConfigError, match="--quorum needs splitfed=v1"):
        consortium.run("split=stage2", "splitfed=v2", quorum=1)
