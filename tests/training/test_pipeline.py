import errno
import random
import signal
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from pandas.testing import assert_frame_equal
from safetensors.torch import load_file
from torch.testing import assert_close

from fedad import pipeline
from fedad.config import load
from fedad.continuation import Continuation
from fedad.data import dataset as datasets
from fedad.errors import ConfigError, DataError, RunError
from fedad.models import model_io, tensors
from fedad.models.settings import ModelSettings
from fedad.results.run import Run
from fedad.training import checkpoints
from fedad.training.client import Client
from fedad.training.driver import Driver

TABLE = ("backbone=mlp", "data.people=90", "lr=0.01", "batch_size=8")


@pytest.fixture
def run(small):
    def train(*overrides, edit=lambda dataset: dataset):
        config = load(small(*overrides))
        return pipeline.run(config, edit(datasets.load(config)))

    return train


def model(run):
    return load_file(run.path / "model.safetensors")


def assert_same_run(one, other):
    assert_frame_equal(one.predictions, other.predictions, check_exact=True)
    timeless = [run.history.drop(columns="seconds") for run in (one, other)]
    assert_frame_equal(*timeless, check_exact=True)


def test_a_run_is_a_complete_folder_and_is_not_repeated(run, device, monkeypatch):
    first = run(device)
    assert first.result["synthetic"] is True
    assert first.result["pretrained"] is False
    assert list(first.history.columns[:4]) == ["round", "train_loss", "val_loss", "seconds"]
    tested = first.cohort[first.cohort["role"] == "test"]
    assert first.predictions["image"].tolist() == tested["image"].tolist()
    assert not (first.path / "checkpoints").exists()
    monkeypatch.delattr(Driver, "advance")
    assert run(device).path == first.path


def test_the_test_set_is_scored_once_with_the_best_rounds_model(run, monkeypatch):
    seen, predict = [], Client.predict

    def spy(self, rows):
        seen.append(rows)
        return predict(self, rows)

    monkeypatch.setattr(Client, "predict", spy)
    long = run(*TABLE, "rounds=60", "patience=3")
    roles = [set(long.cohort["role"].iloc[rows]) for rows in seen]
    assert roles == [{"val"}] * (len(long.history) + 1) + [{"test"}]
    best = long.result["best_round"]
    assert best == long.history["val_loss"].argmin() + 1 == len(long.history) - 3
    short = run(*TABLE, f"rounds={best}")
    assert_frame_equal(short.predictions, long.predictions, check_exact=True)
    assert_close(model(short), model(long), rtol=0, atol=0)


def test_the_stored_model_gives_the_predictions_under_names_that_ignore_the_cut(run, small):
    cut, whole = run("split=stage1", "rounds=1"), run("split=none", "rounds=1")
    assert model(cut).keys() == model(whole).keys()
    config = load(small())
    dataset = datasets.load(config)
    images = torch.tensor(dataset.pixels.array[dataset.cohort.indices("test")]).float()
    with torch.no_grad():
        probabilities = (
            model_io.load(cut.path, ModelSettings.of(config)).network({"image": images}).softmax(1)
        )
    assert np.allclose(probabilities, cut.predictions.filter(like="p_"), atol=1e-5)


def test_the_folder_depends_on_what_changes_the_result(small):
    def name(*overrides):
        return pipeline.locate(load(small(*overrides))).name

    assert name() == name("output_dir=elsewhere")
    changed = ["lr=2e-4", "data.people=25", "view=coronal", "augment.noise=0", "clip=null"]
    assert len({name(), *map(name, changed)}) == 1 + len(changed)


def test_one_client_equals_centralized(run):
    federated = run("backbone=multi_input", "clients=1")
    centralized = run("backbone=multi_input", "clients=3", "setting=centralized")
    assert_close(model(federated), model(centralized), rtol=0, atol=0)


def test_the_settings_share_their_test_people_and_isolation_gives_a_matrix(run, small):
    runs = {
        setting: run(*TABLE, "partition=site", f"setting={setting}")
        for setting in ("federated", "centralized", "isolated")
    }
    assert len({tuple(r.predictions["image"]) for r in runs.values()}) == 1
    isolated = runs["isolated"]
    sites = sorted(isolated.result["sites"])
    matrix = isolated.cross_site.pivot(index="trained_on", columns="tested_on", values="accuracy")
    assert list(matrix.index) == list(matrix.columns) == sites
    for site in sites:
        assert matrix.at[site, site] == isolated.result["sites"][site]["test"]["accuracy"]
    config = load(small(*TABLE))
    first, second = (
        model_io.load(isolated.path, ModelSettings.of(config), site) for site in sites[:2]
    )
    assert first.details["table"] != second.details["table"]
    with pytest.raises(ConfigError, match=sites[0]):
        model_io.load(isolated.path, ModelSettings.of(config))


FROZEN = ("backbone.freeze=stage4", "backbone.standardize=true", "augment.enabled=false")


def test_no_validation_or_test_value_reaches_training(run):
    def scramble(dataset):
        held_out = (dataset.cohort.rows["role"] != "train").to_numpy()
        features, array = dataset.manifest.features.copy(), np.array(dataset.pixels.array)
        features.loc[held_out, "age"] = 500.0
        features.loc[held_out, "sex"] = "UNSEEN"
        array[held_out] = 1 - array[held_out]
        pixels = replace(dataset.pixels, array=array, key="scrambled")
        return replace(
            dataset, manifest=replace(dataset.manifest, features=features), pixels=pixels
        )

    settings = ("backbone=multi_input", "split=none", "rounds=1", *FROZEN)
    clean, scrambled = run(*settings), run(*settings, edit=scramble)
    assert clean.history["val_loss"][0] != scrambled.history["val_loss"][0]
    assert model(clean)["head.center"].any()
    assert_close(model(clean), model(scrambled), rtol=1e-5, atol=1e-6)


def test_cached_features_train_the_same_model_as_images(run, device):
    cached, computed = (run(device, f"split={cut}", *FROZEN) for cut in ("none", "stage2"))
    assert np.allclose(*(r.predictions.filter(like="p_") for r in (cached, computed)), atol=5e-3)


@pytest.mark.parametrize("variant", ["u_shaped=false", "u_shaped=true", "backbone.fusion=sum"])
def test_people_without_values_or_images_are_trained_on_and_predicted(run, device, variant):
    def strip(dataset):
        rows, features = dataset.manifest.rows.copy(), dataset.manifest.features.copy()
        bare = (dataset.cohort.rows["client"] == dataset.cohort.clients[0]) | (rows.index % 3 == 0)
        rows.loc[bare, "image"] = ""
        features.loc[1::3] = None
        features.loc[2::6, "age"] = None
        return replace(dataset, manifest=replace(dataset.manifest, rows=rows, features=features))

    finished = run(device, "backbone=multi_input", "rounds=3", variant, edit=strip)
    assert len(finished.predictions) == (finished.cohort["role"] == "test").sum()
    assert np.allclose(finished.predictions.filter(like="p_").sum(axis=1), 1)


@pytest.mark.parametrize(
    "settings",
    [
        *((*TABLE, "backbone.table.batch_norm=true", f"agg={name}", "fraction=0.7", "clients=3")
          for name in ("fedavgm", "fednova", "fedadam", "fedyogi", "scaffold", "fedbn")),
        (*TABLE, "setting=isolated"),
        ("agg=fedavgm", "splitfed=v2", "data.people=12"),
    ],
    ids=lambda settings: " ".join(settings[-3:]),
)  # fmt: skip
def test_ctrl_c_loses_only_the_current_round(run, device, monkeypatch, tmp_path, settings):
    settings = (device, *settings, "rounds=4")
    unbroken = run(*settings, f"output_dir={tmp_path / 'unbroken'}")
    advance, begun = Driver.advance, []

    def interrupted(self, state):
        begun.append(state.round + 1)
        if len(begun) == 3:
            raise KeyboardInterrupt
        return advance(self, state)

    monkeypatch.setattr(Driver, "advance", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run(*settings)
    assert_same_run(run(*settings), unbroken)
    assert begun[:5] == [1, 2, 3, 3, 4]


def test_a_model_file_from_elsewhere_is_refused(run, small):
    folder = run(*TABLE).path
    with pytest.raises(DataError, match="not the one"):
        model_io.load(folder, ModelSettings.of(load(small(*TABLE, "backbone.table.hidden=[7]"))))
    tensors.write(folder / "model.safetensors", {"weight": torch.zeros(1)}, {})
    with pytest.raises(DataError, match="not the one"):
        model_io.load(folder, ModelSettings.of(load(small(*TABLE))))


def test_a_model_without_images_never_imports_timm(small):
    script = "import sys, fedad; fedad.train(*sys.argv[1:]); assert 'timm' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, *small(*TABLE)], check=True)


def test_a_full_disk_fails_clearly_and_the_run_resumes(run, monkeypatch, tmp_path):
    unbroken = run(*TABLE, "rounds=4", f"output_dir={tmp_path / 'unbroken'}")
    save_file = tensors.save_file
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_WRITES", 0)

    def full(content, path, metadata):
        if "round-000000003" in path.name:
            path.write_bytes(b"half a file")
            raise OSError(errno.ENOSPC, "No space left on device")
        save_file(content, path, metadata)

    with monkeypatch.context() as patch:
        patch.setattr(tensors, "save_file", full)
        with pytest.raises(RunError, match="No space left"):
            run(*TABLE, "rounds=4")
    broken = Run(tmp_path / unbroken.path.name)
    assert (broken.status, len(broken.history)) == ("failed", 2)
    assert_same_run(run(*TABLE, "rounds=4"), unbroken)


def test_a_run_killed_at_any_moment_resumes_and_is_never_shared(run, small, tmp_path):
    settings = (*TABLE, "agg=fedadam", "rounds=150", "patience=null")
    unbroken = run(*settings, f"output_dir={tmp_path / 'unbroken'}")
    history, moments = tmp_path / unbroken.path.name / "history.csv", random.Random(0)
    for rounds in (1, 20):
        script = (
            "import sys, fedad.cli, fedad.training.checkpoints as c;"
            "c.SECONDS_BETWEEN_WRITES = 0.01; fedad.cli.main(sys.argv[1:])"
        )
        command = [sys.executable, "-c", script, "train", *small(*settings)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                next(line for line in process.stdout if line.startswith(f"Round {rounds + 20}/"))
                time.sleep(moments.uniform(0, 0.02))
                process.send_signal(signal.SIGSTOP)  # it holds the folder for as long as needed
                with pytest.raises(RunError, match="another process"):
                    run(*settings)
            finally:
                process.kill()
        assert rounds <= len(pd.read_csv(history)) < 150
    assert_same_run(run(*settings), unbroken)


def test_a_run_killed_while_storing_its_result_resumes(run, monkeypatch, tmp_path):
    unbroken = run(*TABLE, f"output_dir={tmp_path / 'unbroken'}")
    with monkeypatch.context() as patch:
        patch.setattr(Continuation, "end", lambda self: None)
        stopped = run(*TABLE)
    result = stopped.path / "result.json"
    result.write_text(result.read_text().replace('"finished"', '"running"'))
    (stopped.path / "model.safetensors").unlink()
    monkeypatch.delattr(Driver, "advance")
    resumed = run(*TABLE)
    assert_same_run(resumed, unbroken)
    assert_close(model(resumed), model(unbroken), rtol=0, atol=0)


@pytest.mark.parametrize(
    "settings",
    [
        ("lr=0.001",),  # the last round is the best
        ("lr=0.2", "agg=fedadam"),
        ("lr=0.2", "agg=scaffold", "fraction=0.7", "clients=4"),
        ("lr=0.2", "agg=fedbn", "backbone.table.batch_norm=true"),
        ("lr=0.2", "setting=isolated"),
        ("lr=0.2", "patience=1"),
    ],
    ids=" ".join,
)
def test_more_rounds_continue_a_finished_run(run, monkeypatch, tmp_path, settings):
    settings = (*TABLE, "patience=null", *settings)
    unbroken = run(*settings, "rounds=8", f"output_dir={tmp_path / 'unbroken'}")
    run(*settings, "rounds=2")
    shorter = run(*settings, "rounds=6")
    advance, begun = Driver.advance, []
    monkeypatch.setattr(Driver, "advance", lambda d, s: begun.append(s.round + 1) or advance(d, s))
    longer = run(*settings, "rounds=8")
    assert_same_run(longer, unbroken)
    assert len(begun) == len(longer.history) - len(shorter.history)
    assert longer.path != shorter.path
    assert Run(shorter.path).complete


@pytest.mark.parametrize(
    ("first", "then"),
    [("schedule=cosine", "schedule=cosine"), ("seed=0", "seed=1"), ("rounds=4", "")],
)
def test_only_the_same_shorter_run_on_a_constant_schedule_is_continued(run, capsys, first, then):
    run(*TABLE, first)
    run(*TABLE, "rounds=3", *then.split())
    assert "Resuming" not in capsys.readouterr().out
