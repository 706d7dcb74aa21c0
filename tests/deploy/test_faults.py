"""Bad answers, lost sites, the quorum and resuming."""

import json

import pytest
import torch
from safetensors.torch import load, save

from fedad.cli import main
from fedad.deploy.messages import PeerError
from fedad.errors import ConfigError, RunError
from fedad.models import tensors
from fedad.results.run import Run

TABLE_ONLY = ["backbone.networks=[]", "backbone.table.batch_norm=true", "split=none"]
BIAS = "update/head.join.bias"


def spoil(consortium, kind, change, *, after=0, victim="south"):
    """Let `change(header, tensors)` at a site's answers to a kind of request, but the first few.

    The kind "Exchange" is the site's own calls across a cut.
    """
    seen = []

    def tamper(site, frame):
        line, _, body = frame.partition(b"\n")
        header, sent = json.loads(line), load(body)
        asked = next(call for to, call in reversed(consortium.received) if to == site)
        found = json.loads(asked.partition(b"\n")[0])["request"]["type"]
        if site != victim or kind != ("Exchange" if header["type"] == "Exchange" else found):
            return frame
        seen.append(kind)
        replaced = len(seen) > after and change(header, sent)
        return replaced if type(replaced) is bytes else b"\n".join([encode(header), save(sent)])

    consortium.tamper = tamper


def encode(header):
    return json.dumps(header).encode()


def vanish(header, sent):
    raise PeerError("it was silent")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda h, t: t.update({BIAS: t[BIAS] * torch.nan}), f"not finite in {BIAS}"),
        (lambda h, t: t.update({BIAS: t[BIAS] / 0}), f"not finite in {BIAS}"),
        (lambda h, t: t.update({BIAS: t[BIAS][:1]}), r"float32 \[1\] instead of .*\[3\]"),
        (lambda h, t: t.update({BIAS: t[BIAS].half()}), "float16 .* instead of float32"),
        (lambda h, t: t.__delitem__(BIAS), f"lacks {BIAS}"),
        (lambda h, t: t.update(extra=torch.ones(1)), "unknown tensor extra"),
        (lambda h, t: t["loss"].fill_(torch.inf), "not finite in loss"),
        (lambda h, t: h.update(steps=-1), "cannot be read"),
        (lambda h, t: encode(h) + b"\n" + save(t)[:-9], "cannot be read"),
        (lambda h, t: b"", "cannot be read"),
    ],
)
def test_a_bad_update_stops_the_run_unused(consortium, change, reason):
    consortium.unmasked = True
    spoil(consortium, "Train", change, after=1)
    with pytest.raises(RunError, match=f"Site south was lost in round 2: .*{reason}"):
        consortium.run(*TABLE_ONLY)
    [run] = Run.find(consortium.folder / "server")
    assert (run.status, len(run.history)) == ("failed", 1)
    assert "south" in run.result["error"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda h, t: t.update(words=t["words"][1:]), "south was lost .*wrong length"),
        (lambda h, t: t.clear(), "south was lost .*wrong length"),
        (lambda h, t: t["words"].zero_(), "masks do not cancel"),
    ],
)
def test_a_bad_masked_message_stops_the_run(consortium, change, reason):
    spoil(consortium, "Evaluate", change)
    with pytest.raises(RunError, match=reason):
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
    spoil(consortium, "Exchange", change, after=1)
    with pytest.raises(RunError, match=f"south was lost in round 1: .*{reason}"):
        consortium.run("split=stage3", "splitfed=v2")


@pytest.mark.parametrize("unmasked", [True, False])
def test_a_stopped_run_resumes_as_if_unbroken(
    consortium, hospitals, tmp_path, assert_same_run, unmasked
):
    consortium.unmasked, settings = unmasked, [*TABLE_ONLY, "rounds=4", "agg=scaffold"]
    spoil(consortium, "Train", vanish, after=2)
    with pytest.raises(RunError, match=r"south was lost in round 3: it was silent.*repeat"):
        consortium.run(*settings)
    del consortium.tamper
    consortium.received.clear()
    run = consortium.run(*settings)
    assert len(consortium.requests("Train")) == 2 * 2
    assert_same_run(run, hospitals.simulate(tmp_path / "simulated", *settings))
    assert run.result["absent"] == {}


def test_a_run_that_lost_a_site_never_stands_in_for_the_complete_one(
    consortium, hospitals, tmp_path, assert_same_run, capsys
):
    consortium.sites = ("east", "north", "south")
    settings = [*TABLE_ONLY, "rounds=5", "agg=scaffold"]
    spoil(consortium, "Train", lambda header, sent: sent[BIAS].fill_(torch.nan), after=1)
    partial = consortium.run(*settings, quorum=2)
    assert partial.history["absent"].tolist() == ["", *["south"] * 4]
    assert partial.result["absent"] == {"south": [2, 3, 4, 5]}
    assert list(partial.result["sites"]) == ["east", "north"]
    assert any("south was lost in round 2" in note for note in partial.notes if note.important)
    assert all(t.isfinite().all() for t in tensors.read(partial.model_files[0])[0].values())

    del consortium.tamper
    consortium.received.clear()
    whole = consortium.run(*settings, quorum=2)
    assert {request["round"] for request, _ in consortium.requests("Train")} == {2, 3, 4, 5}
    assert_same_run(whole, hospitals.simulate(tmp_path / "simulated", *settings, table="three.csv"))
    assert Run(partial.path).complete
    assert ["incomplete" in run.path.name for run in (partial, whole)] == [True, False]

    assert main(["report", str(tmp_path / "server"), "-o", str(tmp_path / "report")]) == 0
    results = next((tmp_path / "report").rglob("results.csv")).read_text().splitlines()[1:]
    assert sorted("lost" in row for row in results) == [False, True]


def test_rounds_without_a_site_are_never_resumed_as_complete(
    consortium, hospitals, tmp_path, assert_same_run
):
    settings = [*TABLE_ONLY, "rounds=6", "agg=fedbn"]
    spoil(consortium, "Train", vanish, after=1)
    first = consortium.tamper
    spoil(consortium, "Train", vanish, after=5, victim="north")
    second = consortium.tamper
    consortium.tamper = lambda site, frame: second(site, first(site, frame))
    with pytest.raises(RunError, match=r"south was lost in round 2.*north was lost in round 5"):
        consortium.run(*settings, quorum=1)
    del consortium.tamper
    run = consortium.run(*settings, quorum=1)
    assert_same_run(run, hospitals.simulate(tmp_path / "simulated", *settings), tmp_path)


def test_a_loss_does_not_look_like_a_change_of_the_model(consortium):
    """With nothing learnt, the validation loss stays where it was when south leaves."""
    spoil(consortium, "Train", vanish, after=1)
    run = consortium.run("backbone.networks=[]", "lr=1e-12", quorum=1)
    assert run.history["val_loss"][1] == pytest.approx(run.history["val_loss"][0])


def test_the_others_go_on_across_a_cut(consortium):
    spoil(consortium, "Train", vanish, after=1)
    run = consortium.run("split=stage3", "agg=fedbn", quorum=1)
    assert run.result["absent"] == {"south": [2]}


def test_a_site_lost_in_the_test_is_recorded(consortium):
    spoil(consortium, "Score", vanish)
    run = consortium.run(*TABLE_ONLY, quorum=1)
    assert run.result["absent"] == {"south": []}
    assert any("lost in the test" in note for note in run.notes)


def test_a_site_that_cannot_keep_its_results_says_so_before_training(consortium, tmp_path, capsys):
    (tmp_path / "south").write_text("a file where the site's output_dir should be")
    with pytest.raises(RunError, match="cannot take part:\n  south: its data or settings"):
        consortium.run(*TABLE_ONLY)
    assert f"cannot write {tmp_path / 'south'}" in capsys.readouterr().out


def test_a_round_whose_only_site_is_lost_stops_the_run(consortium):
    spoil(consortium, "Train", vanish)
    with pytest.raises(RunError, match="No other site was drawn"):
        consortium.run(*TABLE_ONLY, "fraction=0.5", "rounds=9", quorum=1)


def test_no_site_may_miss_the_start(consortium):
    spoil(consortium, "Join", vanish)
    with pytest.raises(RunError, match="cannot take part:\n  south: it was silent"):
        consortium.run(*TABLE_ONLY, quorum=1)


def test_a_shared_half_allows_no_quorum(consortium):
    with pytest.raises(ConfigError, match="--quorum needs splitfed=v1"):
        consortium.run("split=stage2", "splitfed=v2", quorum=1)
