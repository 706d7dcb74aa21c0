"""Thresholds and recalibration."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.calibration import _sigmoid_calibration

import fedad
from fedad.errors import ConfigError, DataError
from fedad.objectives import Classification
from fedad.objectives.base import DecisionSettings
from fedad.training.driver import Driver

BINARY = Classification(("CN", "AD"))


def validation(seed, size=80, lift=1.0):
    """Overconfident, shifted predictions, no two of which share a bin."""
    random = np.random.default_rng(seed)
    labels = (np.arange(size) % 3 == 0).astype(int)
    order = (random.normal(size=size) + lift * labels).argsort().argsort()
    risk = 1 / (1 + np.exp(-(order / size * 10 - 3)))
    return np.c_[1 - risk, risk], labels


def fit(probabilities, labels, objective=BINARY, **settings):
    """From the sums of two sites."""
    parts = [objective.statistics(probabilities[n::2], labels[n::2]) for n in (0, 1)]
    total = {name: parts[0][name] + parts[1][name] for name in parts[0]}
    return objective.fit_decision(total, DecisionSettings(**settings)).columns(probabilities)


@pytest.mark.parametrize("recalibrate", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_thresholds_are_the_best_points_of_the_roc_curve(seed, recalibrate):
    probabilities, labels = validation(seed)
    false, true, _ = metrics.roc_curve(labels, probabilities[:, 1], drop_intermediate=False)

    def rates(**settings):
        called = (
            fit(probabilities, labels, recalibrate=recalibrate, **settings)["predicted"] == "AD"
        )
        return called[labels == 0].mean(), called[labels == 1].mean()

    assert np.diff(rates(threshold="youden")) == pytest.approx((true - false).max())
    for target in (0.5, 0.9, 1.0):
        first = np.argmax(true >= target)
        assert rates(target_sensitivity=target) == pytest.approx((false[first], true[first]))


def test_recalibration_is_platt_scaling():
    probabilities, labels = validation(0)
    logit = np.log(probabilities[:, 1] / probabilities[:, 0])
    slope, intercept = _sigmoid_calibration(logit, labels)
    found = fit(probabilities, labels, recalibrate=True)
    assert found["p_AD"] == pytest.approx(1 / (1 + np.exp(slope * logit + intercept)), abs=1e-3)


@pytest.mark.parametrize("lift", [-3, 0, 100])
def test_recalibration_keeps_the_ranking_and_stays_uncertain(lift):
    probabilities, labels = validation(1, lift=lift)
    found = fit(probabilities, labels, recalibrate=True)["p_AD"]
    assert (found.argsort() == probabilities[:, 1].argsort()).all()
    assert found.mean() == pytest.approx(labels.mean(), abs=0.02)
    assert 0 < found.min() < found.max() < 1


def test_three_classes_are_recalibrated_and_have_no_threshold():
    random, three = np.random.default_rng(0), Classification(("a", "b", "c"))
    labels = random.integers(3, size=600)
    scores = np.exp(4 * (random.normal(size=(600, 3)) + np.eye(3)[labels]))
    stated = scores / scores.sum(axis=1, keepdims=True)
    found = pd.DataFrame(fit(stated, labels, three, recalibrate=True)).filter(like="p_").to_numpy()
    assert found.sum(axis=1) == pytest.approx(1)
    assert metrics.log_loss(labels, found) < 0.7 * metrics.log_loss(labels, stated)
    with pytest.raises(ConfigError, match="threshold needs two classes"):
        three.check_decision(DecisionSettings(threshold="youden"))


def test_validation_people_of_one_class_are_refused():
    probabilities, labels = validation(0)
    with pytest.raises(DataError, match="lack a class"):
        fit(probabilities, 0 * labels, threshold="youden")


def test_every_command_uses_the_stored_threshold(train, study, tmp_path):
    plain = train("mlp")
    run = train("mlp", "threshold=0.99", "recalibrate=true", f"output_dir={tmp_path}")
    table = run.predictions
    assert "threshold" not in plain.predictions
    assert ((table["predicted"] == "AD") == (table["p_AD"] >= 0.99)).all()
    assert (table["p_AD"] > 0.5).any() and (table["predicted"] == "CN").all()
    assert run.result["test"]["sensitivity"] == 0
    assert run.result["test"]["auc"] == plain.result["test"]["auc"]
    assert np.array(run.result["confusion"])[:, 1].sum() == 0

    again = fedad.predict(run, study / "scans.csv").set_index("subject").loc[table["subject"]]
    assert again["p_AD"].tolist() == pytest.approx(table["p_AD"].tolist(), abs=1e-6)
    assert (again["predicted"] == "CN").all()
    report = fedad.report(tmp_path)
    assert report.tables["classes"]["Sensitivity"].tolist() == [1, 0]
    methods = (report.path.parent / "methods.md").read_text()
    assert "AD was predicted from a probability of 0.990" in methods and "Platt" in methods


def test_adding_a_threshold_trains_nothing_and_is_reported_beside_the_plain_run(
    train, tmp_path, monkeypatch
):
    expected = train("mlp", "threshold=youden")
    train("mlp", f"output_dir={tmp_path}")
    monkeypatch.setattr(Driver, "advance", lambda *_: pytest.fail("it trained again"))
    run = train("mlp", "threshold=youden", f"output_dir={tmp_path}")
    assert run.predictions.equals(expected.predictions)
    assert len(fedad.report(tmp_path).tables["results"]) == 2


def test_test_labels_do_not_move_the_threshold(train, study, tmp_path):
    run = train("mlp", "target_sensitivity=1", "recalibrate=true")
    assert (run.validation.query("label == 'AD'")["predicted"] == "AD").all()
    table = pd.read_csv(study / "scans.csv").merge(run.cohort[["subject", "role"]])
    tested = table["role"] == "test"
    table.loc[tested, "label"] = table["label"][tested].map({"CN": "AD", "AD": "CN"})
    table.to_csv(tmp_path / "flipped.csv", index=False)
    data = (f"data.table={tmp_path}/flipped.csv", f"data.root={study}", "data.columns.role=role")
    flipped = train("mlp", "target_sensitivity=1", "recalibrate=true", *data)
    for key in ("threshold", "recalibration"):
        assert flipped.result[key] == run.result[key]
