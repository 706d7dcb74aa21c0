import numpy as np
import pandas as pd
import pytest

import fedad
from fedad import cli
from fedad.audit.leakage import shuffle_labels, split_by_image
from fedad.config import load
from fedad.data import dataset as datasets

TABLE_ONLY = ["backbone=mlp", "device=cpu", "lr=0.02", "clients=2"]


@pytest.fixture(scope="module")
def recognisable(write_scans, tmp_path_factory):
    """An audit of people whose values identify them and say nothing about their label."""
    folder = tmp_path_factory.mktemp("leakage")
    data = write_scans(folder, 200, scans=6, pictured=lambda person: False)
    settings = [*data, *TABLE_ONLY, "rounds=15", f"output_dir={folder}/runs"]
    return fedad.audit_leakage(*settings), folder / "runs"


def test_only_a_split_by_image_learns_shuffled_labels(recognisable):
    findings, _ = recognisable
    scores = findings.table.set_index(["split_by", "labels"])
    honest, careless = scores.loc["person", "shuffled"], scores.loc["image", "shuffled"]
    assert honest["balanced_accuracy_low"] < 0.5 < honest["balanced_accuracy_high"]
    assert careless["balanced_accuracy_low"] > 0.65
    assert honest["seen"] == 0 and careless["seen"] > 0.95
    assert careless["people"] < careless["scans"]
    assert "recognises people" in findings.summary
    assert findings.figure.exists() and len(pd.read_csv(findings.csv)) == 4


def test_a_report_shows_none_of_the_runs(recognisable):
    _, runs = recognisable
    assert [run.result["audit"] for run in fedad.Run.find(runs)] == ["leakage"] * 4
    report = fedad.report(runs)
    (table,) = report.tables.values()
    assert table["Status"].tolist() == ["audit"] * 4
    assert not report.figures


def test_shuffled_demo_labels_score_at_chance_when_split_by_person(tmp_path):
    settings = [*TABLE_ONLY, "rounds=3", "data.people=1000", "batch_size=128"]
    findings = fedad.audit_leakage(*settings, output_dir=tmp_path)
    scores = findings.table.set_index(["split_by", "labels"])
    true, shuffled = scores.loc["person", "true"], scores.loc["person", "shuffled"]
    assert shuffled["balanced_accuracy_low"] < 1 / 3 < shuffled["balanced_accuracy_high"]
    assert shuffled["auc_low"] < 0.5 < shuffled["auc_high"]
    assert true["auc_low"] > 0.5
    assert "Synthetic" in findings.summary


def test_a_model_that_knows_only_its_clients_mix_of_labels_is_no_leak(write_scans, tmp_path):
    data = write_scans(tmp_path, 400, pictured=lambda person: False)
    skewed = ["setting=isolated", "partition=dirichlet", "partition.alpha=0.3", "clients=4"]
    settings = [*data, "backbone=mlp", "lr=0.02", "rounds=3", "oversample=false", *skewed]
    findings = fedad.audit_leakage(*settings, output_dir=tmp_path / "runs")
    shuffled = findings.table.set_index("labels").loc["shuffled"]
    assert shuffled["auc_low"] > 0.5
    assert shuffled["within_by"] == "site and client"
    assert "shuffled labels score no better than chance" in findings.summary


def test_one_image_a_person_is_said_and_not_trained_twice(write_scans, tmp_path, capsys):
    data = write_scans(tmp_path, 12, pictured=lambda person: False)
    settings = [*data, *TABLE_ONLY, "rounds=1", f"output_dir={tmp_path}/runs"]
    settings.append("data.columns.site=null")
    assert cli.main(["audit", "leakage", *settings]) == 0
    printed = capsys.readouterr().out
    assert "Every person has one image" in printed and "too small" in printed
    assert len(fedad.Run.find(tmp_path / "runs")) == 2


@pytest.mark.parametrize("seed", range(3))
def test_shuffling_keeps_people_whole_and_classes_as_large(seed):
    config = load(["backbone=mlp", "data.people=90", f"seed={seed}"])
    true = datasets.load(config)
    shuffled = shuffle_labels(true, config)
    before, after = (d.cohort.rows.groupby("subject")["label"] for d in (true, shuffled))
    assert after.nunique().max() == 1
    assert sorted(before.first()) == sorted(after.first())
    assert np.mean(before.first() == after.first()) < 0.55
    careless = split_by_image(shuffled, config)
    assert np.array_equal(careless.labels, shuffled.labels)
    roles = careless.cohort.rows.groupby(true.manifest.rows["subject"])["role"]
    assert roles.agg(lambda own: {"train", "val"} <= set(own)).any()
