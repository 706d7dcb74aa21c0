import shutil

import pandas as pd
import pytest

import fedad
from fedad.cli import main
from fedad.errors import ConfigError, DataError


@pytest.fixture
def evaluate(study, tmp_path):
    """On the study's table, or on what `change` makes of it."""

    def run(runs, *overrides, change=lambda table: table, **settings):
        change(pd.read_csv(study / "scans.csv")).to_csv(tmp_path / "new.csv", index=False)
        data = ("data=table", f"data.table={tmp_path / 'new.csv'}", f"data.root={study}")
        return fedad.evaluate(runs, *data, *overrides, output_dir=tmp_path / "out", **settings)

    return run


def strangers(table):
    return table.assign(subject="X" + table["subject"], image="")


@pytest.mark.parametrize(
    "settings",
    [
        ("mlp",),
        ("resnet18",),
        ("mlp", "threshold=youden", "recalibrate=true"),
        ("mlp", "setting=isolated", "threshold=youden"),
        ("mlp", "agg=fedbn", "backbone.table.batch_norm=true", "backbone.table.hidden=[4]"),
        ("mlp", "setting=isolated", "partition=iid", "clients=2", "test_site=north"),
    ],
)
def test_it_repeats_the_scores_of_a_runs_own_test_people(train, evaluate, settings):
    run = train(*settings)
    found = evaluate(run)
    pd.testing.assert_frame_equal(found.predictions, run.predictions, atol=1e-5)
    for key in ("test", "baseline"):
        assert found.result[key] == pytest.approx(run.result[key], abs=1e-3)
    assert found.result["intervals"]["accuracy"] == run.result["intervals"]["accuracy"]
    assert found.result["evaluation"]["left_out"] == (run.cohort["role"] != "test").sum()


@pytest.mark.parametrize(
    "task",
    [
        ("task=regression", "data.columns.label=age", "data.features=[sex]"),
        (
            "task=survival",
            "data.columns.time=age",
            "data.relabel=[AD=1,CN=0]",
            "data.features=[sex]",
        ),
    ],
)
def test_other_tasks_are_searched_and_evaluated(train, evaluate, tmp_path, task):
    (run,) = fedad.test(train("mlp", *task, "search=true", f"output_dir={tmp_path / 'runs'}"))
    found = evaluate(run, *(word for word in task if word.startswith("data.relabel")))
    pd.testing.assert_frame_equal(found.predictions, run.predictions, atol=1e-5)
    assert found.result["test"] == pytest.approx(run.result["test"], abs=1e-3)
    assert {"evaluation-scores", "search-ranking"} <= fedad.report(tmp_path).tables.keys()


def test_a_table_model_needs_no_image_column(train, evaluate):
    found = evaluate(train("mlp"), change=lambda table: strangers(table).drop(columns="image"))
    assert found.result["people"] == 40


def test_people_are_known_by_an_identical_image(train, evaluate):
    run = train("mlp")
    found = evaluate(run, change=lambda table: table.assign(subject="X" + table["subject"]))
    assert set(found.predictions["subject"]) == set("X" + run.predictions["subject"])
    assert any("identical images" in note for note in found.notes)


def test_those_who_trained_the_starting_weights_are_left_out(train, evaluate):
    first = train("resnet18")
    start = (f"backbone.weights={first.path / 'model.safetensors'}", f"roles_from={first.path}")
    second = train("resnet18", *start, "data.where=site=north")
    assert set(evaluate(second).predictions["subject"]) == set(first.predictions["subject"])


def test_it_says_when_the_people_cannot_be_known(train, evaluate, tmp_path, capsys):
    shared = fedad.export(train("mlp"), tmp_path / "shared")
    found = evaluate(shared, cache_dir=tmp_path / "another computer")
    assert found.result["people"] == 40 and not found.result["evaluation"]["known"]
    assert "May have met these people" in capsys.readouterr().out
    assert "may have met these people" in fedad.report(found.path).summary.lower()


def test_people_are_found_in_the_cache_or_in_a_sites_own_folder(train, evaluate, tmp_path):
    run = train("mlp")
    shared, tested = fedad.export(run, tmp_path / "shared"), set(run.predictions["subject"])
    found = evaluate(shared)
    assert set(found.predictions["subject"]) == tested and found.result["evaluation"]["known"]
    (site := tmp_path / "shared-at-north").mkdir()
    shutil.copy(run.path / "cohort.csv", site)
    found = evaluate(shared, cache_dir=tmp_path / "another computer")
    assert set(found.predictions["subject"]) == tested and not found.result["evaluation"]["known"]


def test_an_ensemble_averages_the_models_that_have_not_met_a_person(train, evaluate, tmp_path):
    output = tmp_path / "folds"
    folds = [train("mlp", "folds=2", f"fold={n}", f"output_dir={output}") for n in (0, 1)]
    own = evaluate(output)
    pooled = pd.concat(run.predictions for run in folds).sort_values("subject")
    assert own.predictions["p_AD"].tolist() == pytest.approx(pooled["p_AD"].tolist(), abs=1e-6)
    assert own.result["evaluation"]["partly_met"] == 40

    each = [evaluate(run, change=strangers).predictions["p_AD"] for run in folds]
    both = evaluate(folds, change=strangers).predictions
    assert both["p_AD"].tolist() == pytest.approx((sum(each) / 2).tolist())
    assert (both["models"] == 2).all()
    with pytest.raises(ConfigError, match=r"differ in .*weight_decay"):
        evaluate([folds[0], train("mlp", "folds=2", "fold=1", "weight_decay=0")])


def test_order_case_and_a_subset_of_the_classes_just_work(train, evaluate):
    run = train("mlp")
    lower = evaluate(
        run, "data.classes=[ad,cn]", change=lambda t: t.assign(label=t.label.str.lower())
    )
    assert lower.result["test"] == pytest.approx(run.result["test"], abs=1e-3)
    ill = evaluate(run, change=lambda table: table[table["label"] == "AD"])
    assert ill.result["test"]["auc"] is None
    assert ill.result["test"]["sensitivity"] == run.result["test"]["sensitivity"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.assign(label=t["label"].mask(t.index < 9, "MCI")), "labels MCI.*only CN, AD"),
        (lambda t: t.assign(label=t.index % 2), "labels are 0, 1.\n.*predicts CN, AD"),
        (lambda t: t.drop(columns="age"), "age"),
        (lambda t: t.drop(columns="label"), "label"),
        (lambda t: t.assign(label=""), "no label"),
        (lambda t: t.assign(age="old"), "age.*numbers"),
        (lambda t: t.assign(sex=t["sex"].map({"F": 1, "M": 2})), "sex holds 1"),
    ],
)
def test_a_cohort_that_does_not_fit_is_refused_by_name(train, evaluate, tmp_path, change, message):
    with pytest.raises(DataError, match=message):
        evaluate(train("mlp"), change=change)
    assert not (tmp_path / "out").exists()


def test_settings_of_the_model_and_folders_of_others_are_refused(train, evaluate, tmp_path):
    run = train("mlp")
    with pytest.raises(ConfigError, match="image_size is fixed by the run"):
        evaluate(run, "image_size=128")
    with pytest.raises(ConfigError, match="run's own folder"):
        fedad.evaluate(run, output_dir=run.path)
    trained = set(run.cohort.query("role == 'train'")["subject"])
    with pytest.raises(DataError, match="nobody is left"):
        evaluate(run, change=lambda table: table[table["subject"].isin(trained)])
    (tmp_path / "out").mkdir()
    (tmp_path / "out/predictions.csv").write_text("mine")
    with pytest.raises(ConfigError, match=r"predictions\.csv"):
        evaluate(run)


def test_a_report_lists_an_evaluation_apart_from_the_runs(train, tmp_path):
    run = shutil.copytree(train("mlp").path, tmp_path / "run")
    assert main(["evaluate", str(run), f"output_dir={tmp_path / 'again'}"]) == 0
    tables = fedad.report(tmp_path).tables
    assert len(tables["runs"]) == 1
    assert tables["evaluation-scores"]["AUC"][0] == fedad.Run(run).result["test"]["auc"]
    assert list(fedad.report(tmp_path / "again").tables) == ["evaluation-scores"]
    assert main(["predict", str(tmp_path / "again"), "scan.png"]) == 2


def test_a_run_is_scored_alone_whatever_lies_in_its_folder(train, evaluate, tmp_path):
    run = shutil.copytree(train("mlp").path, tmp_path / "run")
    shutil.copytree(train("mlp").path, run / "copy")
    assert evaluate(run).result["evaluation"]["runs"] == ["run"]


def test_a_stray_cell_stays_out_of_the_report(train, evaluate):
    def remark(table):
        return strangers(table).assign(sex=["see Q7", *table["sex"][1:]])

    found = evaluate(train("mlp"), change=remark)
    assert any("SEE Q7" in note for note in found.notes)
    summary = fedad.report(found.path).summary
    assert "count as missing: 1." in summary and "Q7" not in summary
