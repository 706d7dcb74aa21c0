import shutil

import pytest

import fedad
from fedad import pipeline
from fedad.cli import main
from fedad.errors import ConfigError, DataError, RunError
from fedad.training.driver import Driver
from fedad.training.site import Site

SMALL = ("backbone=mlp", "data.people=60", "data.classes=[CN,AD]", "rounds=3", "device=cpu")
OPTUNA = (*SMALL, "hydra/sweeper=optuna", "rounds=1")


def forbid_training(monkeypatch):
    monkeypatch.setattr(Driver, "advance", lambda *_: pytest.fail("it trained again"))


@pytest.mark.parametrize(
    "settings",
    [
        ("threshold=youden", "schedule=cosine"),
        ("setting=isolated", "clients=2"),
        ("agg=fedbn", "backbone.table.batch_norm=true", "backbone.table.hidden=[4]", "lr=0.5"),
    ],
)
def test_a_later_test_equals_an_ordinary_run(tmp_path, monkeypatch, settings):
    ordinary = fedad.train(*SMALL, *settings, output_dir=tmp_path / "ordinary")
    run = fedad.train(*SMALL, *settings, search=True, output_dir=tmp_path / "search")
    assert run.validation.equals(ordinary.validation)
    forbid_training(monkeypatch)
    (tested,) = fedad.test(shutil.move(run.path, tmp_path / "moved"))
    assert tested.predictions.equals(ordinary.predictions)
    assert tested.result["test"] == ordinary.result["test"]


def test_a_search_never_scores_the_test_people(tmp_path, monkeypatch, capsys):
    roles, evaluate = set(), Site._evaluate
    monkeypatch.setattr(Site, "_evaluate", lambda s, r, t: roles.add(r.role) or evaluate(s, r, t))
    axes = {"lr": [1e-4, 0.1], "seed": [0, 1], "select": "auc"}
    runs = fedad.sweep(*SMALL, search=True, output_dir=tmp_path, **axes)
    assert roles == {"val"} and "Tested" not in capsys.readouterr().out
    assert not any(run.tested or run.predictions is not None for run in runs)

    def score(lr):
        return sum(r.result["validation"]["auc"] for r in runs if r.config["lr"] == lr) / 2

    ranked = sorted(axes["lr"], key=score, reverse=True)
    tables = fedad.report(tmp_path).tables
    assert list(tables) == ["search-ranking"]
    assert tables["search-ranking"]["lr"].tolist() == ranked
    assert tables["search-ranking"]["Validation AUC"][0] == pytest.approx(score(ranked[0]))

    forbid_training(monkeypatch)
    assert main(["test", str(tmp_path)]) == 0
    assert [run.config["lr"] for run in fedad.Run.find(tmp_path) if run.tested] == ranked[:1] * 2
    assert len(fedad.report(tmp_path).tables["runs"]) == 2
    fedad.train(*SMALL, lr=ranked[1], select="auc", output_dir=tmp_path)
    assert "2 have been tested" in fedad.report(tmp_path).summary


def test_a_run_that_was_tested_earlier_joins_a_search_without_its_scores(tmp_path, capsys):
    earlier = fedad.train(*SMALL, output_dir=tmp_path)
    capsys.readouterr()
    run = fedad.train(*SMALL, search=True, output_dir=tmp_path)
    assert "Tested on" not in capsys.readouterr().out
    assert run.result == earlier.result | {"search": True}


def test_changed_data_is_not_tested(tmp_path):
    run = fedad.train(*SMALL, search=True, output_dir=tmp_path)
    with pytest.raises(DataError, match="have changed"):
        fedad.test(run, "data.people=61")
    assert not fedad.Run(run.path).tested


def test_optuna_is_seeded_resumes_and_survives_a_failure(tmp_path, monkeypatch):
    def fragile(config, dataset):
        if config.agg["name"] == "fedprox":
            raise RunError("diverged")
        return run(config, dataset)

    def search(trials, folder):
        space = ("lr=tag(log,interval(1e-4,0.1))", "agg=fedavg,fedprox", "batch_size=range(8,33,8)")
        runs = fedad.sweep(*OPTUNA, *space, f"hydra.sweeper.n_trials={trials}", output_dir=folder)
        assert not any(run.tested for run in runs)
        return [run.path.name for run in runs]

    run = pipeline.run
    monkeypatch.setattr(pipeline, "run", fragile)
    few, more = search(4, tmp_path / "a"), search(6, tmp_path / "b")
    assert 0 < len(few) < 4 and more[: len(few)] == few
    forbid_training(monkeypatch)
    assert search(6, tmp_path / "b") == more


@pytest.mark.parametrize(("select", "direction"), [("loss", "MINIMIZE"), ("auc", "MAXIMIZE")])
def test_optuna_gets_the_mean_validation_score(tmp_path, select, direction):
    import optuna

    storage = f"sqlite:///{tmp_path}/trials.db"
    sweeper = {"n_trials": 1, "storage": f"'{storage}'", "study_name": "study"}
    space = {"lr": "interval(0.01,0.1)", "seed": [0, 1], "hydra": {"sweeper": sweeper}}
    runs = fedad.sweep(*OPTUNA, select=select, output_dir=tmp_path, **space)
    study = optuna.load_study(study_name="study", storage=storage)
    assert study.direction.name == direction
    assert study.best_value == pytest.approx(sum(r.result["validation"][select] for r in runs) / 2)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((*SMALL, "lr=interval(0.1,1)"), "hydra/sweeper=optuna"),
        ((*OPTUNA, "lr=interval(0.1,1)", "search=false"), "never sees a test score"),
        ((*OPTUNA, "lr=interval(0.1,1)", "hydra.sweeper.direction=maximize"), "to minimize"),
        ((*OPTUNA, "lr=interval(1,0.1)"), "must rise"),
        ((*OPTUNA, "batch_size=interval(8,32)"), r"int\(interval"),
        ((*OPTUNA, "agg=fedavg,fedprx"), "fedprx is unknown"),
        ((*OPTUNA, "select=loss,auc"), "select needs one value"),
        ((*OPTUNA, "seed=0,1"), "needs values"),
    ],
)
def test_a_search_that_makes_no_sense_is_refused(tmp_path, words, message):
    with pytest.raises(ConfigError, match=message):
        fedad.sweep(*words, output_dir=tmp_path)
    assert not list(tmp_path.iterdir())


def test_it_says_when_test_people_helped_to_choose(tmp_path, capsys):
    for name, axes in {"one": {}, "folds": {"folds": 2, "fold": [0, 1]}}.items():
        folder = tmp_path / name
        runs = fedad.sweep(*SMALL, search=True, lr=[1e-4, 0.1], output_dir=folder, **axes)
        validated = {person for run in runs for person in run.validation["subject"]}
        tested = {person for run in fedad.test(folder) for person in run.predictions["subject"]}
        said = f"{len(validated & tested)} of the {len(tested)} test people helped to choose"
        assert (said in capsys.readouterr().out) == bool(axes)
    assert said in fedad.report(folder).summary


@pytest.mark.parametrize(("rates", "said"), [([1e-4, 0.1], True), ([0.1], False)])
def test_a_plain_sweep_says_that_test_people_helped_to_choose(tmp_path, rates, said):
    fedad.sweep(*SMALL, lr=rates, folds=2, fold=[0, 1], output_dir=tmp_path)
    assert ("test people helped to choose it" in fedad.report(tmp_path).summary) == said
