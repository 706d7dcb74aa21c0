"""Regression and survival from end to end, on cohorts whose truth is known."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import fedad
from fedad.cli import main

TASKS = {
    "regression": ["task=regression", "data.columns.label=score"],
    "survival": ["task=survival", "data.columns.label=event", "data.columns.time=days"],
}
TABLE = [
    "data=table",
    "backbone=mlp",
    "data.features=[x,noise]",
    "partition=site",
    "data.columns.image=null",
]
QUICK = ["rounds=3", "device=cpu"]
IMAGES = ["backbone.weights=none", "image_size=32", "rounds=1", "device=cpu", "clients=2"]
each_task = pytest.mark.parametrize("task", TASKS)


def cohort(people=300, seed=0, effect=1.5):
    """Synthetic people, whose score and log hazard ratio both rise with x."""
    random = np.random.default_rng(seed)
    x, noise = random.normal(size=(2, people))
    failure = 1000 * random.exponential(size=people) / np.exp(effect * x)
    censoring = random.uniform(0, 3000, people)
    return pd.DataFrame(
        {
            "subject": [f"p{number}" for number in range(people)],
            "site": np.array(list("ABC"))[np.arange(people) % 3],
            "x": x,
            "noise": noise,
            "score": 5000 + 100 * (effect * x + random.normal(0, 0.5, people)),
            "event": (failure <= censoring).astype(int),
            "days": np.minimum(failure, censoring).round(),
        }
    )


@pytest.fixture
def train(tmp_path):
    def run(task, *settings, rows=None):
        (cohort() if rows is None else rows).to_csv(tmp_path / "people.csv", index=False)
        places = [f"data.table={tmp_path / 'people.csv'}", f"output_dir={tmp_path / 'runs'}"]
        return fedad.train(*TABLE, *TASKS[task], *QUICK, *places, *settings)

    return run


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    """A table of 30 people with two pictures each."""
    folder, random = tmp_path_factory.mktemp("scans"), np.random.default_rng(0)
    rows = pd.concat([cohort(30)] * 2).assign(image=[f"{number}.png" for number in range(60)])
    for name in rows["image"]:
        Image.fromarray(random.integers(0, 255, (32, 32), dtype=np.uint8)).save(folder / name)
    rows.to_csv(folder / "scans.csv", index=False)
    return folder / "scans.csv"


def skill(run):
    test = run.result["test"]
    return test["r2"] if "r2" in test else 2 * test["c_index"] - 1


@each_task
@pytest.mark.parametrize(
    "settings",
    [
        "agg=fedavg",
        "agg=ridge",
        "agg=scaffold optimizer=sgd lr=0.2",
        "agg=fedbn backbone.table.batch_norm=true",
        "setting=centralized",
        "setting=isolated",
        "setting=isolated agg=ridge",
        "partition=dirichlet fold=1",
        "test_site=C",
    ],
)
def test_it_learns(train, task, settings):
    steps = [] if "ridge" in settings else ["rounds=12", "batch_size=16"]
    steps += [] if "lr=" in settings or not steps else ["lr=0.01"]
    run = train(task, *steps, *settings.split())
    assert skill(run) > 0.5
    assert run.result["within"]["p"] < 0.01
    assert run.result["task"] == task


@pytest.mark.parametrize(
    ("task", "select", "best"),
    [
        ("regression", "mae", "idxmin"),
        ("regression", "r2", "idxmax"),
        ("survival", "c_index", "idxmax"),
    ],
)
def test_select_picks_the_round(train, task, select, best):
    run = train(task, f"select={select}", "lr=0.3", "rounds=6")
    assert run.result["best_round"] == getattr(run.history[f"val_{select}"], best)() + 1


@each_task
def test_only_training_targets_shape_the_model(train, task):
    rows = cohort().assign(role=np.tile(["train"] * 3 + ["val", "test"], 60))
    first = train(task, "data.columns.role=role", rows=rows)
    rows.loc[rows["role"] == "test", ["score", "days"]] *= 7
    second = train(task, "data.columns.role=role", rows=rows)
    assert first.path != second.path
    column = "predicted" if task == "regression" else "risk"
    assert first.predictions[column].equals(second.predictions[column])


@pytest.mark.parametrize("unit", [1e-4, 1e6])
def test_the_unit_of_the_target_changes_nothing(train, unit):
    rows = cohort().assign(role=np.tile(["train"] * 3 + ["val", "test"], 60))
    scaled = rows.assign(score=rows["score"] * unit, days=rows["days"] * unit)
    for task, name, factor in (("regression", "mae", unit), ("survival", "c_index", 1)):
        plain, other = (train(task, "data.columns.role=role", rows=r) for r in (rows, scaled))
        assert other.result["test"][name] == pytest.approx(
            factor * plain.result["test"][name], 1e-3
        )


@pytest.mark.parametrize(
    "settings",
    ["agg=ridge", "rounds=20 lr=0.1 batch_size=128 backbone.table.hidden=[] backbone.fusion=sum"],
)
@pytest.mark.parametrize("horizon", [200, 2000])
def test_the_risk_at_the_horizon_is_the_true_one(train, settings, horizon):
    rows = cohort(3000)
    run = train("survival", f"horizon={horizon}", *settings.split(), rows=rows)
    x = rows.set_index("subject")["x"][run.predictions["subject"]].to_numpy()
    true = 1 - np.exp(-horizon / 1000 * np.exp(1.5 * x))
    assert np.abs(run.predictions["risk"] - true).mean() < 0.03
    assert run.result["horizon"] == horizon


@each_task
@pytest.mark.parametrize("method", ["agg=fedavg", "agg=ridge"])
def test_it_learns_under_privacy(train, task, method):
    steps = ["rounds=15"] if method == "agg=fedavg" else []
    run = train(task, "privacy.epsilon=8", method, *steps, rows=cohort(3000))
    assert skill(run) > 0.5
    name, close = ("mae", 10) if task == "regression" else ("c_index", 0.1)
    assert run.result["validation"][name] == pytest.approx(run.result["test"][name], abs=close)
    if task == "survival":
        assert run.result["test"]["brier"] < run.result["baseline"]["brier"]


def test_yearly_visits_and_times_of_zero(train):
    rows = cohort(600)
    rows["days"] = rows["days"] // 500
    run = train("survival", "rounds=10", "lr=0.01", "horizon=1", rows=rows)
    test = run.result["test"]
    assert test["c_index"] > 0.75
    assert test["predicted_risk"] == pytest.approx(test["observed_risk"], abs=0.08)


def test_a_model_that_knows_only_the_site_has_no_skill(train):
    rows = cohort(effect=0)
    rows["x"] = rows["site"].map({"A": 0, "B": 1, "C": 2})
    rows["score"] += 500 * rows["x"]
    result = train("regression", "agg=ridge", rows=rows).result
    assert min(result["test"]["r2"], result["site_baseline"]["r2"]) > 0.95
    assert result["within"]["p"] > 0.05


def test_a_users_loss_gets_targets_like_the_outputs(tmp_path):
    cohort().to_csv(tmp_path / "people.csv", index=False)
    places = [f"data.table={tmp_path / 'people.csv'}", f"output_dir={tmp_path}"]
    settings = [*TABLE, *TASKS["regression"], *places, "rounds=10", "lr=0.01"]
    assert skill(fedad.train(*settings, loss=torch.nn.L1Loss())) > 0.5


@each_task
def test_predict_evaluate_and_report(train, task, tmp_path):
    ridge = train(task, "agg=ridge")
    run = train(task)
    table = fedad.predict(run, tmp_path / "people.csv").set_index("subject")
    column = "predicted" if task == "regression" else "risk"
    expected = run.predictions.set_index("subject")[column]
    np.testing.assert_allclose(table[column][expected.index], expected, rtol=1e-5)

    outside = cohort(seed=1).assign(subject=lambda rows: "new" + rows["subject"])
    outside.to_csv(tmp_path / "outside.csv", index=False)
    places = [f"data.table={tmp_path / 'outside.csv'}", f"output_dir={tmp_path / 'outside'}"]
    evaluated = fedad.evaluate(ridge, *places)
    assert evaluated.result["people"] == 300
    assert skill(evaluated) == pytest.approx(skill(ridge), abs=0.15)

    assert main(["report", str(tmp_path / "runs"), "--by", "site"]) == 0
    made = {path.stem for path in (tmp_path / "runs" / "report").rglob("*.*")}
    own = {"regression": {"predicted-against-true"}, "survival": {"kaplan-meier", "calibration"}}
    assert own[task] | {"comparisons", "baselines", "subgroups"} <= made


@each_task
def test_images_across_a_cut_with_gradcam(scans, task, tmp_path):
    settings = ["data=table", f"data.table={scans}", *TASKS[task], *IMAGES, "backbone=test_resnet"]
    settings += ["split=stage2", f"output_dir={tmp_path}"]
    run = fedad.train(*settings)
    assert run.history["bytes_cut_up"].item() > 0
    table = fedad.predict(run, scans.parent / "0.png", gradcam=tmp_path / "maps")
    assert Image.open(table["gradcam"].item()).width > 0
    if task == "survival":
        assert main(["cuts", *settings]) == 0


@each_task
def test_the_labels_may_lie_with_another_party_than_the_images(scans, task, tmp_path):
    settings = ["data=table", f"data.table={scans}", *TASKS[task], *IMAGES[:-1], "setting=vertical"]
    settings += ["backbone=multi_input", "backbone.networks=[test_resnet]", "data.features=[x]"]
    run = fedad.train(*settings, f"output_dir={tmp_path}")
    assert np.isfinite(skill(run))


@each_task
def test_the_leakage_audit_shuffles_whole_targets(task, tmp_path, capsys):
    cohort().to_csv(tmp_path / "people.csv", index=False)
    places = [f"data.table={tmp_path / 'people.csv'}", f"output_dir={tmp_path}"]
    assert main(["audit", "leakage", *TABLE, *TASKS[task], *places, "agg=ridge"]) == 0
    assert "shuffled labels score no better than chance" in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("task", "change", "setting", "message"),
    [
        ("survival", {"days": lambda rows: rows["days"] - 5}, "", "a time cannot be negative"),
        ("survival", {"event": lambda rows: rows.index % 3}, "", "the event is '2'"),
        ("survival", {"event": 0}, "", "No row has an event"),
        (
            "survival",
            {"event": lambda rows: rows["role"] == "test"},
            "data.columns.role=role",
            "No training row has an event",
        ),
        ("survival", {}, "horizon=9000", "horizon=9000 lies outside"),
        ("survival", {}, "select=mae", "select=mae is no measure of task=survival"),
        ("survival", {}, "oversample=true", "oversample=true evens out classes"),
        ("regression", {"score": 3.5}, "", "The target is constant"),
        (
            "regression",
            {"score": lambda rows: 0.1 + (rows["role"] == "test")},
            "data.columns.role=role",
            "The target is constant",
        ),
        ("regression", {}, "select=auc", "select=auc is no measure of task=regression"),
        ("regression", {}, "recalibrate=true", "recalibrate are for task=classification"),
        ("regression", {}, "horizon=2", "horizon is a setting of task=survival"),
    ],
)
def test_what_makes_no_sense_is_refused(task, change, setting, message, tmp_path, capsys):
    rows = cohort().assign(role=np.tile(["train"] * 3 + ["val", "test"], 60))
    rows.assign(**change).to_csv(tmp_path / "people.csv", index=False)
    places = [f"data.table={tmp_path / 'people.csv'}", f"output_dir={tmp_path}"]
    assert main(["train", *TABLE, *TASKS[task], *QUICK, *places, *setting.split()]) == 2
    assert message in capsys.readouterr().err
