import numpy as np
import pandas as pd
import pytest

import fedad
from fedad.audit.membership import true_positive_rate
from fedad.cli import main


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    """Random labels, which a model can only learn by heart. Everybody has two scans."""
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("noise")
    people = pd.DataFrame(random.normal(size=(300, 40)).round(2)).add_prefix("x")
    people = people.assign(subject=range(300), label=random.choice(list("abcdefgh"), 300))
    people["role"] = ["train"] * 150 + ["val"] * 20 + ["test"] * 130
    people.loc[150:169, people.columns != "subject"] = (
        people.iloc[:20].drop(columns="subject").to_numpy()
    )
    people.loc[150:169, "role"] = "val"  # twins, so that the last round is the one kept
    pd.concat([people, people]).to_csv(folder / "noise.csv", index=False)
    data = ["data=table", f"data.table={folder / 'noise.csv'}", "data.features=[x*]"]
    columns = ["data.columns.image=null", "data.columns.role=role"]
    return [*data, *columns, "backbone=mlp", "clients=1", f"output_dir={folder}"]


def test_an_overfitted_model_is_exposed(noise, capsys):
    run = fedad.train(*noise, "rounds=25", "lr=0.01", "patience=null")
    assert main(["audit", "membership", str(run.path)]) == 0
    assert "exposes its training people" in "".join(capsys.readouterr())
    table = pd.read_csv(run.path / "membership" / "membership.csv").set_index("fpr")
    assert table.loc[0.1, "tpr_low"] > 0.2
    assert table.loc[0.1, ["members", "others"]].tolist() == [150, 150]


def test_a_model_that_learnt_nothing_stays_at_chance(noise):
    found = fedad.audit_membership(fedad.train(*noise, "rounds=1", "lr=1e-9").path)
    assert "not clearly above chance" in found.summary
    assert found.table["fpr"].between(found.table["tpr_low"], found.table["tpr_high"]).all()


def test_a_private_model_stays_within_its_limit(noise):
    table = fedad.audit_membership(fedad.train(*noise, "privacy.epsilon=1").path).table
    assert table["tpr_limit"].tolist() == pytest.approx(np.e * table["fpr"], rel=0.02)
    assert (table["tpr_low"] < table["tpr_limit"]).all()


@pytest.mark.parametrize(("shift", "truth"), [(0, 0.05), (1, 0.2595)])
def test_the_interval_covers_the_true_rate(shift, truth):
    random = np.random.default_rng(0)
    found = [
        true_positive_rate(random.normal(-shift, 1, 200), random.normal(0, 1, 80), 0.05)
        for _ in range(100)
    ]
    assert np.mean([low <= truth <= high for _, (low, high) in found]) >= 0.95
    assert np.mean([point for point, _ in found]) == pytest.approx(truth, abs=0.025)
