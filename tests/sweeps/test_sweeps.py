import gc
import os
import re
import shutil
import weakref
from contextlib import redirect_stdout

import pytest

import fedad
from fedad import pipeline
from fedad.cli import main
from fedad.console import console
from fedad.data import sources
from fedad.errors import RunError

TINY = ["backbone=mlp", "rounds=2", "data.people=60"]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def trained(monkeypatch):
    """The seeds that reach the pipeline. A seed put in `trained.failing` raises its error."""

    class Seeds(list):
        failing = None

    seeds, run = Seeds(), pipeline.run
    seeds.failing = {}

    def spy(config, dataset):
        seeds.append(config.seed)
        if config.seed in seeds.failing:
            raise seeds.failing[config.seed]
        return run(config, dataset)

    monkeypatch.setattr(pipeline, "run", spy)
    return seeds


def test_failures_are_listed_and_only_they_run_again(trained, capsys, tmp_path):
    trained.failing = {0: RunError("the loss is nan"), 2: ZeroDivisionError("a bug")}
    command = ["train", *TINY, "-m", "seed=0,1,2"]
    assert main(command) == 1
    message = capsys.readouterr().err
    assert "2 of 3 jobs failed" in message
    assert "seed=0: the loss is nan" in message
    assert "seed=2: ZeroDivisionError: a bug" in message
    logs = [log.read_text() for log in tmp_path.glob("runs/*/train.log")]
    assert len(logs) == 3
    assert all(logs)
    assert sum("Traceback" in log for log in logs) == 1

    trained.failing = {}
    assert main(command) == 0
    assert main(command) == 0
    assert trained == [0, 1, 2, 0, 2]
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]


@pytest.mark.parametrize("axis", ["clients=2,0", "clients=2,500", "device=cpu,cuda:99"])
def test_a_bad_last_job_stops_the_first(trained, capsys, tmp_path, axis):
    assert main(["train", "-m", *TINY, axis]) == 2
    assert f"In the job: {re.sub('=.*,', '=', axis)}" in capsys.readouterr().err
    assert trained == []
    assert not list(tmp_path.iterdir())


def test_ctrl_c_stops_the_sweep(trained):
    trained.failing = {0: KeyboardInterrupt()}
    assert main(["train", "-m", *TINY, "seed=0,1"]) == 130
    assert trained == [0]


def test_a_closed_pipe_stops_the_sweep_and_fails_no_job(monkeypatch):
    reader, writer = os.pipe()
    run = pipeline.run
    monkeypatch.setattr(pipeline, "run", lambda *args: os.close(reader) or run(*args))
    monkeypatch.setattr(console, "quiet", False)  # restored afterwards: a closed pipe sets it
    with os.fdopen(writer, "w") as pipe, redirect_stdout(pipe), pytest.raises(SystemExit):
        fedad.sweep(*TINY, seed=[0, 1])
    assert [found.status for found in fedad.Run.find("runs")] == ["missing"]


def test_a_notebook_gets_logs_too(monkeypatch):
    monkeypatch.setattr(console, "is_jupyter", True)
    (run,) = fedad.sweep(*TINY)
    assert "val loss" in (run.path / "train.log").read_text()
    assert console.is_jupyter


def test_equal_jobs_run_once(trained):
    runs = fedad.sweep(*TINY, seed=[4, 4, 5])
    assert trained == [run.config["seed"] for run in runs] == [4, 5]


def test_a_job_whose_data_changed_after_the_check_fails(monkeypatch, tmp_path):
    folders = iter([tmp_path / "checked", tmp_path / "another"])
    monkeypatch.setattr(pipeline, "locate", lambda *args: next(folders))
    with pytest.raises(RunError, match="differ from those that the sweep checked"):
        fedad.sweep(*TINY)


def test_the_data_is_read_once(monkeypatch):
    reads, read = [], sources.read
    monkeypatch.setattr(sources, "read", lambda *a, **k: reads.append(a) or read(*a, **k))
    runs = fedad.sweep(*TINY, seed=[0, 1], agg=["fedavg", "fedprox"])
    assert len(reads) == 1
    alone = fedad.train(*TINY, seed=1, agg="fedprox", output_dir="alone")
    assert alone.path.name == runs[-1].path.name
    assert alone.predictions.equals(runs[-1].predictions)


def test_damaged_runs_are_redone_and_stop_no_other_job(trained):
    folders = [run.path for run in fedad.sweep(*TINY, seed=range(4))]
    shutil.rmtree(folders[0])
    folders[0].write_text("a file in the folder's place")
    (folders[1] / "result.json").write_text("")
    (folders[2] / "model.safetensors").unlink()
    with pytest.raises(RunError, match="1 of 4 jobs failed:\n  seed=0"):
        fedad.sweep(*TINY, seed=range(4))
    assert trained[4:] == [1, 2]
    assert all(fedad.Run(folder).complete for folder in folders[1:])


def test_a_failed_job_leaves_nothing_in_memory(monkeypatch):
    class Model:
        pass

    models, alive = [], []

    def run(config, dataset):
        alive.append(sum(model() is not None for model in models))
        model = Model()
        model.cycle = model
        models.append(weakref.ref(model))
        raise MemoryError

    monkeypatch.setattr(pipeline, "run", run)
    gc.disable()
    try:
        with pytest.raises(RunError, match="3 of 3"):
            fedad.sweep(*TINY, seed=range(3))
    finally:
        gc.enable()
    assert alive == [0, 0, 0]
