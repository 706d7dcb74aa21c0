import errno
import json
import re
import subprocess
import sys

import pandas as pd
import pytest

from fedad.errors import DataError, RunError
from fedad.results import metrics
from fedad.results.recorder import record
from fedad.results.run import Run, arrays
from fedad.results.summary import describe

FACTS = {"classes": ["CN", "AD"], "majority": "CN"}


@pytest.mark.parametrize("names", [("NA", "007", "0.5"), ("null", ' a,"b" ', "=é\n1")])
def test_names_come_back_as_written(write, names):
    run = write(classes=names, sites=names, setting="isolated", partition={"name": "site"})
    for table, columns in [
        (run.cohort, ["label", "site", "client"]),
        (run.predictions, ["label", "predicted", "site", "client"]),
        (run.cross_site, ["trained_on", "tested_on"]),
        (run.history, ["client"]),
    ]:
        assert [set(table[column]) for column in columns] == [set(names)] * len(columns)
    assert run.cohort["subject"][0] == "0000"
    assert metrics.scores(*arrays(run.predictions, names)).items() <= run.result["test"].items()


def test_a_finished_run_holds_its_scores(write):
    run = write(clients=4, people=300)
    result, right = run.result, run.predictions["label"] == run.predictions["predicted"]
    assert (result["format"], run.status, run.config["clients"]) == (2, "finished", 4)
    assert result["test"]["accuracy"] == pytest.approx(right.mean())
    low, high = result["intervals"]["accuracy"]
    assert low < right.mean() < high
    assert result["baseline"]["accuracy"] == pytest.approx(
        (run.predictions["label"] == "CN").mean()
    )
    for column in ("client", "site"):
        stored = {name: own["test"]["accuracy"] for name, own in result[f"{column}s"].items()}
        assert stored == pytest.approx(right.groupby(run.predictions[column]).mean().to_dict())
    assert f"accuracy={right.mean():.3f}" in repr(run)


def test_unknown_sites_are_not_a_site(write):
    assert "sites" not in write(sites=[""]).result


def test_the_summary_shows_the_baseline_caveats_and_what_is_undefined(write):
    run = write(
        people=30, sites=list("abcde"), partition={"name": "site"}, facts={"synthetic": True}
    )
    text = describe(run)
    for expected in ("Balanced accuracy", "Always CN", "Synthetic", "undefined", str(run.path)):
        assert expected in text
    assert "not clearly above chance" in describe(write(skill=-1))
    assert "which is above chance" in describe(write(skill=4, seed=1))


@pytest.mark.parametrize(
    ("error", "raised", "status"),
    [
        (RunError("the loss is not finite"), RunError, "failed"),
        (KeyboardInterrupt(), KeyboardInterrupt, "interrupted"),
        (OSError(errno.ENOSPC, "No space left on device"), RunError, "failed"),
    ],
)
def test_how_a_run_ended_is_stored(tmp_path, error, raised, status):
    with (
        pytest.raises(raised, match=re.escape(str(error)) or None),
        record(tmp_path, {}, None, FACTS),
    ):
        assert Run(tmp_path).status == "running"
        raise error
    assert Run(tmp_path).status == status
    assert str(error) in Run(tmp_path).result.get("error", "")
    with record(tmp_path, {}, None, FACTS):
        assert "error" not in Run(tmp_path).result


def test_predictions_that_are_not_finite_fail_the_run(tmp_path):
    rows = pd.DataFrame({"label": ["CN"], "p_CN": [float("nan")], "p_AD": [0.5]})
    with pytest.raises(RunError, match="not finite"), record(tmp_path, {}, None, FACTS) as recorder:
        recorder.finish(rows, {})
    assert Run(tmp_path).status == "failed"


def test_the_lock_keeps_others_out_and_dies_with_its_process(tmp_path):
    script = (
        "import sys, pathlib; from fedad.results.recorder import record\n"
        "from fedad.files import atomic\n"
        "folder = pathlib.Path(sys.argv[1])\n"
        "with record(folder, {}, None, {}), atomic(folder / 'checkpoints' / 'state') as scratch:\n"
        "    scratch.write_text('half'); print(flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(RunError, match="another process"), record(tmp_path, {}, None, FACTS):
            pass
        holder.kill()
        holder.wait()
    assert list(tmp_path.rglob(".partial-*"))
    with record(tmp_path, {}, None, FACTS):
        assert not list(tmp_path.rglob(".partial-*"))


def test_an_unknown_format_is_refused(write):
    path = write().path / "result.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 3}))
    with pytest.raises(DataError, match="format 3"):
        Run(path.parent).result  # noqa: B018
    assert "unreadable" in repr(Run(path.parent))


def test_tensorboard_gets_each_round_once_across_a_resume(tmp_path):
    loader = pytest.importorskip("tensorboard.backend.event_processing.event_file_loader")
    rows = [{"round": n, "val_loss": n / 4, "val_auc": None} for n in (1, 2, 3)]
    for first in (1, 2):
        with record(tmp_path, {}, None, FACTS) as recorder:
            recorder.history(rows[:first])
            recorder.history(rows[: first + 1])
    (path,) = (tmp_path / "tensorboard").iterdir()
    events = loader.LegacyEventFileLoader(str(path)).Load()
    found = [(e.step, value.tag, value.simple_value) for e in events for value in e.summary.value]
    assert found == [(1, "val_loss", 0.25), (2, "val_loss", 0.5), (3, "val_loss", 0.75)]


def test_runs_are_found_at_any_depth_and_once(writer, tmp_path):
    deep = writer(tmp_path / "a" / "b")()
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    never_started = tmp_path / "demo-mlp-fedavg-c3-b32-s0-0123456789"
    never_started.mkdir()
    (never_started / "train.log").touch()
    found = Run.find(tmp_path)
    assert [(run.path, run.status) for run in found] == [
        (deep.path, "finished"),
        (never_started, "missing"),
    ]


def test_a_run_is_a_path_and_may_be_under_the_home_folder(write, monkeypatch):
    run = write(people=10)
    monkeypatch.setenv("HOME", str(write.folder))
    assert [found.path for found in Run.find("~")] == [run.path]
    assert Run(Run(f"~/{run.path.name}")).status == "finished"
