"""Choosing rows, roles, targets, feature patterns and covariates, which every source shares."""

import warnings

import numpy as np
import pandas as pd
import pytest

import fedad
from fedad.config import load
from fedad.data import sources
from fedad.errors import ConfigError, DataError

N = 40


@pytest.fixture
def study(write, read):
    """Read 40 people, in rows 2 to 41. Each list in `cells` is repeated to fill its column."""

    def study(cells=(), columns=(), **settings):
        table = {"subject": [f"p{i}" for i in range(N)], "label": ["CN", "AD"], **dict(cells)}
        rows = [[values[i % len(values)] for values in table.values()] for i in range(N)]
        path = write("t.csv", [list(table), *rows])
        return read("table", table=str(path), columns={"image": None, **dict(columns)}, **settings)

    return study


VIEWS = {"view": ["AP", "ap", "PA", "PA", "lateral", "lateral", "", ""], "age": range(40, 80)}


@pytest.mark.parametrize(
    ("where", "count"),
    [
        (["view=ap"], 10),
        (["View == AP|PA"], 20),
        (["view!=lateral"], 30),
        (["view!="], 30),
        (["age>=60"], 20),
        (["age<50", "view=AP"], 4),
        (["subject!=p1|p2"], 38),
    ],
)
def test_rows_are_chosen_by_their_values(study, where, count):
    manifest = study(VIEWS, where=tuple(where))
    assert (len(manifest.rows), len(manifest.left_out)) == (count, N - count)
    assert all(kind.startswith("excluded by data.where") for kind in manifest.left_out_by_kind())
    assert "p1" not in "".join(manifest.left_out_by_kind())


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("view", "not a condition"),
        ("veiw=AP", "Did you mean 'view'"),
        ("view!=laterl", "no row has laterl. Did you mean 'lateral'"),
        ("age>old", "neither a number nor a date"),
        ("age>99", "Nothing in .* can be used"),
        ("view>1", "row 2: view is 'AP', which is not a number"),
    ],
)
def test_a_mistaken_condition_is_explained(study, condition, message):
    with pytest.raises((ConfigError, DataError), match=message):
        study(VIEWS, where=(condition,))


def test_rows_that_are_left_out_need_not_be_sound(study):
    cells = {"ok": [1, 1, 0, 0], "label": ["CN", "AD", "", "?!"], "age": [60, 70, "old", "x"]}
    manifest = study(cells, where=("ok=1.0",), features=("age",), partial=False)
    assert manifest.features["age"].tolist() == [60, 70] * 10


def test_labels_are_merged_from_the_command_line(study, tmp_path):
    study({"label": ["0", "0,50", "1.0", "2"], "age": range(40, 80)})
    table = ["data=table", f"data.table={tmp_path / 't.csv'}", "data.columns.image=null"]
    config = load([*table, "data.relabel=[0=normal,0.5|1=impaired]", "data.where=label<2"])
    manifest = sources.read(config.data)
    assert manifest.classes == ("normal", "impaired")
    assert manifest.rows["label"].tolist() == ["normal", "impaired", "impaired"] * 10
    assert manifest.notes[1] == "Rows relabelled from 0.5 or 1 to impaired: 20."
    assert sources.read(load([*table, "data.relabel=0.5=1"]).data).classes == ("0", "1", "2")
    choices = {"relabel": {0.5: "ill", 1: "ill"}, "where": {"label": [0, 0.5, 1]}}
    assert sources.read(load(table, {"data": choices}).data).classes == ("0", "ill")
    with pytest.raises(DataError, match="no row has 3"):
        sources.read(load([*table, "data.relabel=3=1"]).data)


def test_unlabelled_rows_are_left_out_on_request(study):
    cells = {"label": ["CN", "AD", "", "n/a"]}
    with pytest.raises(DataError, match=r"row 4: has no label \(data.unlabelled=drop"):
        study(cells)
    for request in ({"unlabelled": "drop"}, {"classes": ("CN", "AD")}):
        assert len(study(cells, **request).left_out_by_kind()["no label"]) == 20


def test_the_users_split_is_read_in_its_usual_spellings(study):
    cells = {"usage": ["Training", "TRAIN", "validation", "dev", "Test set"]}
    manifest = study(cells, {"role": "usage"})
    assert manifest.rows["role"].tolist() == ["train", "train", "val", "val", "test"] * 8
    assert manifest.notes == ()
    [note] = (unused := study(cells)).notes
    assert note.important
    assert "data.columns.role=usage" in note
    assert set(unused.rows["role"]) == {""}
    with pytest.raises(DataError, match="row 3: usage is 'tarin', not train, val or test"):
        study({"usage": ["train", "tarin"]}, {"role": "usage"})


def test_images_elsewhere_or_nowhere_get_one_line_of_advice(study, write, tmp_path):
    with pytest.raises(DataError, match=r"data\.columns\.image=null") as refusal:
        study({"Age": [70]}, {"image": "image"})
    assert "Did you mean" not in str(refusal.value)
    names = [write(f"images/{i}.png").name for i in range(N)]
    with pytest.raises(DataError, match=f"add data.root={tmp_path / 'images'}\n") as refusal:
        study({"image": names}, {"image": "image"})
    assert len(str(refusal.value).splitlines()) == 2


def test_a_pattern_names_many_columns_but_never_the_answer(study):
    rng = np.random.default_rng(0)
    names = ["lh_G&S_thickness", "RH_Thickness", "volume", "PatientID", "days", "Unnamed: 0"]
    cells = {name: rng.uniform(1, 9, N).round(2) for name in names}
    cells |= {"label": [0, 1], "site": ["A"], "part": ["train", "test"], "fold": [1, 2, 3]}
    settings = {"task": "survival", "columns": {"time": "days", "role": "part"}}
    chosen = study(cells, features=("volume", "*_thickness", "?h_*"), **settings)
    assert list(chosen.features) == ["volume", *names[:2]]
    assert list(study(cells, features=("*",), **settings).features) == names[:3]
    with pytest.raises(DataError, match=r"pattern \*_area, which fits no column"):
        study(cells, features=("*_area",), **settings)
    with pytest.raises(ConfigError, match="days: it is the follow-up time"):
        study(cells, features=("days",), **settings)


def test_a_run_stores_the_columns_that_a_pattern_found(tmp_path):
    patterns = ["data.features=[a*]", "data.categorical=[apo*]"]
    run = fedad.train("backbone=mlp", "data.people=30", "rounds=1", *patterns, output_dir=tmp_path)
    stored = run.settings().data
    assert (stored.features, stored.categorical) == (("age", "apoe4"), ("apoe4",))


def test_a_wide_table_gives_no_warning_and_few_covariates(study):
    values = np.random.default_rng(0).normal(size=(300, N)).round(3)
    cells = {f"x{i}": column for i, column in enumerate(values)} | {"sex": ["F", "F", "M", "M"]}
    with warnings.catch_warnings(action="error"):
        manifest = study(cells, features=("x*",))
    np.testing.assert_array_equal(manifest.features, values.T)
    assert manifest.covariates.shape == (N, 60)
    assert "sex" in manifest.covariates


def test_covariates_describe_people_and_never_identify_them(study):
    cells = {
        "age": [*range(50, 89), "89+"],
        "Sex": ["female", "Female", "female", "male", ""],
        "smoker": [0, 1, 1],
        "PatientName": ["Ann", "Bo"],
        "MRN": [1, 2],
        "ticket": range(9000, 9000 + N),
        "code": [f"X{i}" for i in range(N)],
        "seen": ["2020-01-05", "2020-01-06"],
        "stored": [20200105, 20200106],
        "mask": ["a/b.nii.gz"],
        "remark": ["fell"],
        "history": ["", "", "fell at home"] + [""] * 36 + ["lives with Ann"],
    }
    covariates = study(cells, with_features=False).covariates
    assert list(covariates) == ["age", "Sex", "smoker"]
    assert covariates["age"].tolist() == list(range(50, 90))
    assert covariates["Sex"].fillna("?").tolist() == [*["female"] * 3, "male", "?"] * 8


def test_a_number_is_a_target_only_for_regression(study, tmp_path):
    cells = {"label": [*range(20, 30), "30,0"]}
    with pytest.raises(DataError, match=r"11 different numbers.*task=regression"):
        study(cells)
    assert len(study(cells, classes=tuple(range(20, 31))).classes) == 11
    table = ["data=table", f"data.table={tmp_path / 't.csv'}", "data.columns.image=null"]
    assert len(sources.read(load([*table, "task=classification"]).data).classes) == 11
    assert len(study({"label": range(10)}).classes) == 10
    manifest = study(cells, task="regression")
    assert manifest.classes == ()
    assert manifest.targets.tolist() == [20 + i % 11 for i in range(N)]
    assert manifest.strata.value_counts().between(6, 13).sum() == 4


def test_survival_has_a_time_and_an_event(study):
    cells = {"label": ["yes", "0", "TRUE", "dead"], "time": [0, "1,5", 3, -9]}
    settings = {"relabel": ("dead=1",), "missing": (-9,), "unlabelled": "drop"}
    manifest = study(cells, task="survival", **settings)
    assert manifest.targets.tolist() == [[0, 1], [1.5, 0], [3, 1]] * 10
    assert manifest.left_out_by_kind().keys() == {"no time"}


@pytest.mark.parametrize(
    ("task", "cells", "settings", "message"),
    [
        ("survival", {"label": [0, 1], "time": [5, -2]}, {}, "row 3: time is -2: .* negative"),
        ("survival", {"label": [0, 2], "time": [5, 2]}, {}, "row 3: the event is '2'"),
        ("survival", {"time": [5, 2]}, {}, "holds AD, CN. It must be 1 or yes"),
        ("survival", {"label": [0], "time": [5, 2]}, {}, "No row has an event"),
        ("survival", {"label": [0, 1], "time": [5, ">7"]}, {}, "row 3: time is '>7'"),
        ("survival", {"label": [0, 1]}, {}, r"data\.columns\.time=NAME"),
        ("regression", {"label": [3, "3.0"]}, {}, "The target is constant"),
        ("regression", {}, {}, "must be a number .* holds AD, CN"),
        ("regression", {"label": [1, 2, "inf"]}, {}, "row 4: label is 'inf'"),
        ("regression", {"subject": [*"abc", "Total"], "label": [1, 2]}, {}, "'Total' is no person"),
        ("regression", {}, {"classes": ("CN", "AD")}, "has no classes"),
        ("classification", {}, {"columns": {"time": "days"}}, "task=survival"),
        (
            "regression",
            {"label": range(N), "months": range(0, 12 * N, 12)},
            {"features": ("months",)},
            "months: it is the label, in another unit",
        ),
    ],
)
def test_a_bad_target_is_explained(study, task, cells, settings, message):
    with pytest.raises((ConfigError, DataError), match=message):
        study(cells, task=task, **settings)


def test_the_demo_has_both_targets_and_takes_the_same_settings(read):
    scores = read("demo", root=None, task="regression")
    means = pd.Series(scores.targets).groupby(scores.covariates["diagnosis"]).mean()
    assert 30 > means["CN"] > means["MCI"] > means["AD"] > 15
    ages = read("demo", root=None, task="regression", columns={"label": "age"})
    assert ages.targets.tolist() == scores.features["age"].tolist()
    assert list(ages.features) == ["sex", "apoe4"]

    followed = read("demo", root=None, task="survival")
    times, events = followed.targets.T
    assert (len(times), times.min() > 0) == (267, True)
    assert 0.3 < events.mean() < 0.7
    carriers = followed.features["apoe4"] > 0
    assert events[carriers].mean() > events[~carriers].mean()

    women = read("demo", root=None, where=("sex=F",), relabel=("MCI|AD=ill",))
    assert (women.classes, set(women.features["sex"])) == (("CN", "ill"), {"F"})
