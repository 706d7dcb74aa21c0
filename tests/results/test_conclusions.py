"""What a summary and a report may claim, and what they must show beside it."""

import errno
import json
import os
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as sk

from fedad import cli, files
from fedad.errors import ConfigError, RunError
from fedad.notes import Note
from fedad.results import report as reporting
from fedad.results.recorder import record
from fedad.results.report import report
from fedad.results.report.study import collect
from fedad.results.run import Run
from fedad.results.summary import describe

TWO = {"classes": ("CN", "AD"), "people": 600}
SITE_PRIOR = TWO | {"skew": 0.7, "skill": 0, "reads_place": 6}
FEDBN = {"name": "fedbn"}


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr(reporting, "_STUDIES_WITH_FIGURES", 0)


def as_format_1(run):
    new = ("within", "site_baseline", "client_baseline", "per_class", "per_person", "note_details")
    old = {key: value for key, value in run.result.items() if key not in new} | {"format": 1}
    (run.path / "result.json").write_text(json.dumps(old))


def everything(made):
    paths = (path for path in made.path.parent.rglob("*") if path.is_file())
    return made.summary + "".join(path.read_text(errors="ignore") for path in paths)


@pytest.mark.parametrize("partition", ["iid", "site"])
@pytest.mark.parametrize("old", [False, True])
def test_knowing_a_sites_label_mix_earns_no_verdict(write, partition, old):
    common = SITE_PRIOR | {"partition": {"name": partition}}
    for fold in range(5):
        runs = (
            write(agg=FEDBN, validation=0.9, fold=fold, **common),
            write(fold=fold, **common | {"reads_place": 0}),
        )
        assert runs[0].result["test"]["balanced_accuracy"] > 0.75
        assert "not clearly above chance" in describe(runs[0])
        for run in runs if old else ():
            as_format_1(run)
    made = report(write.folder)
    assert "not clearly above chance" in made.summary
    assert not any(claim in made.summary for claim in ("is above", "better", "worse", "Best"))
    assert made.tables["comparisons"]["Verdict"].tolist() == ["within noise"]
    assert made.tables["baselines"].set_index("Baseline").at["Site-only", "AUC"] > 0.8


def test_signal_is_found_beside_a_sites_label_mix(write):
    write(agg=FEDBN, validation=0.9, **SITE_PRIOR | {"skill": 3})
    write(**SITE_PRIOR)
    summary = report(write.folder).summary
    assert all(
        text in summary for text in ("is above chance", "FedBN did better than FedAvg", "Best")
    )


def test_a_run_that_was_not_told_the_sites_is_judged_within_them_too(write):
    write(**SITE_PRIOR | {"reads_place": 0})
    blind = write(validation=0.9, data__columns__site=None, agg=FEDBN, **SITE_PRIOR)
    for name, table in (("cohort", blind.cohort), ("predictions", blind.predictions)):
        table.assign(site="").to_csv(blind.path / f"{name}.csv", index=False)
    assert not any(claim in report(write.folder).summary for claim in ("is above", "better"))


@pytest.mark.parametrize("setting", ["federated", "isolated"])
def test_only_a_clients_own_model_is_judged_within_clients(write, setting):
    run = write(setting=setting, partition={"name": "dirichlet", "alpha": 0.5}, sites=[""])
    assert run.result["within"]["by"] == {"federated": "", "isolated": "client"}[setting]
    assert "Client only" in describe(run)
    assert "client-only baseline" in report(write.folder).summary


def test_signal_in_a_configuration_that_was_not_chosen_is_named(write):
    write(agg=FEDBN, validation=0.9, **SITE_PRIOR)
    write(**SITE_PRIOR | {"skill": 3})
    lines = report(write.folder).summary.splitlines()
    assert "not clearly above chance" in lines[1]
    assert "Not chosen: FedAvg" in lines[2] and "is above chance" in lines[2]


def test_sites_of_one_class_each_cannot_be_judged(write):
    run = write(**SITE_PRIOR | {"skew": 1})
    for text in (describe(run), report(write.folder).summary):
        assert "No site has test people with different labels" in text
        assert "above chance" not in text


def test_the_site_only_baseline_answers_from_each_sites_training_people(write):
    run = write(sites=list("abcde"), skew=0.3, people=400)
    people = run.cohort[run.cohort["role"] == "train"].drop_duplicates("subject")
    for column in ("site", "client"):
        shares = pd.crosstab(people[column], people["label"], normalize="index")[
            ["CN", "MCI", "AD"]
        ]
        answers, labels = shares.loc[run.predictions[column]], run.predictions["label"]
        stored = run.result[f"{column}_baseline"]
        assert stored["accuracy"] == pytest.approx(
            sk.accuracy_score(labels, answers.idxmax(axis=1))
        )
        expected = sk.roc_auc_score(labels, answers.sort_index(axis=1), multi_class="ovr")
        assert stored["auc"] == pytest.approx(expected)
    assert "Site only" in describe(run)


def test_folds_count_double_and_a_hold_out_does_not(write):
    write()
    for fold in range(5):
        write(fold=fold)
    (study,), _ = collect(Run.find(write.folder))
    assert [one.inflation for one in study.configurations] == [2, 1]


def test_a_class_that_is_never_found_is_in_the_headline(write):
    first = write(skill=4, people=200)
    table = first.predictions.assign(p_AD=0.0)
    facts = {key: first.result[key] for key in ("classes", "majority", "data")}
    with record(first.path, first.config, first.cohort, facts) as recorder:
        recorder.finish(table, {})
    assert "never finds AD" in describe(Run(first.path))
    made = report(write.folder)
    assert "never finds AD" in made.summary.splitlines()[1]
    assert made.tables["classes"].set_index("Class").at["AD", "Sensitivity"] == 0


def test_one_stated_measure_chooses(write):
    write(lr=0.01, validation=0.8, skill=0)  # the lower loss, and the lower validation AUC
    write(lr=0.5, validation=0.6, skill=5)
    assert "(lowest validation loss): lr=0.01." in report(write.folder).summary
    assert "(highest validation AUC): lr=0.5." in report(write.folder, select="auc").summary
    with pytest.raises(ConfigError, match="loss, balanced_accuracy, auc"):
        report(write.folder, select="test_auc")


def test_a_run_that_lost_a_site_never_stands_in_for_the_complete_one(write):
    write(validation=0.5)
    write(validation=0.9, facts={"absent": {"B": [2]}})
    made = report(write.folder)
    assert "not-included" not in made.tables
    assert "lost a site" not in made.summary.splitlines()[1]
    for name in ("results", "classes", "spread", "runs", "traffic"):
        assert set(made.tables[name]["Notes"]) == {"", "lost a site"}


def test_runs_of_different_code_are_not_pooled(write):
    for seed, code in enumerate("aab"):
        write(seed=seed, facts={"code": code})
    assert sorted(report(write.folder).tables["results"]["Runs"]) == [1, 2]


def test_no_id_or_file_name_reaches_a_report(write):
    secret = "Q_4711"
    notes = [
        Note("People whose label changes", [secret], important=True),
        Note("Flagged", [secret]),
    ]
    good = write(facts={"notes": notes}, data__where=[f"subject!={secret}"])
    assert f"People whose label changes: {secret}." in describe(good)
    as_format_1(
        write(clients=5, facts={"notes": [f"Identical images under several IDs: {secret}."]})
    )
    write(seed=1, stop=RunError(f"cannot read {secret}.nii"))
    damaged = shutil.copytree(good.path, write.folder / "damaged")
    good.predictions.assign(label=secret).to_csv(damaged / "predictions.csv")
    made = report(write.folder)
    assert "People whose label changes: 1." in made.summary
    assert secret not in everything(made)
    for column in ("subject", "image"):
        with pytest.raises(ConfigError):
            report(write.folder, by=column)


def test_the_users_files_are_never_replaced(write, tmp_path, capsys):
    write()
    (mine := tmp_path / "paper" / "methods.tex").parent.mkdir()
    mine.write_text("mine")
    assert cli.main(["report", str(write.folder), "-o", str(mine.parent)]) == 2
    assert "methods.tex" in capsys.readouterr().err
    assert [path.read_text() for path in mine.parent.iterdir()] == ["mine"]


def test_a_full_disk_leaves_the_old_report_whole(write, monkeypatch):
    write()
    made = report(write.folder)
    before, calls = everything(made), iter(range(9))
    write(clients=5)

    def fsync(descriptor):
        if next(calls, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(files.os, "fsync", fsync)
    with pytest.raises(RunError, match="No space"):
        report(write.folder)
    assert everything(made) == before


def test_people_are_scored_by_their_mean_prediction(write):
    run = write(**TWO)
    means = run.predictions.groupby(["subject", "label"], as_index=False)["p_AD"].mean()
    expected = sk.roc_auc_score(means["label"] == "AD", means["p_AD"])
    assert run.result["per_person"]["test"]["auc"] == pytest.approx(expected)
    assert report(write.folder).tables["people"]["AUC"].item() == pytest.approx(expected)


def test_subgroups_and_table_one(write):
    run = write(**TWO)
    tables = report(write.folder, by="Sex, age").tables
    rows = run.predictions.merge(run.cohort[["image", "sex", "age"]])
    found = tables["subgroups"].set_index("Group")
    parts = {"F": rows["sex"] == "F", "M": rows["sex"] == "M", "under 69": rows["age"] < 69}
    aucs = {
        n: sk.roc_auc_score(rows["label"][p] == "AD", rows["p_AD"][p]) for n, p in parts.items()
    }
    assert found["AUC"][list(parts)].to_dict() == pytest.approx(aucs)
    assert found["AUC gap"][["F", "M"]].abs().max() == pytest.approx(abs(aucs["F"] - aucs["M"]))

    people = run.cohort.drop_duplicates("subject").query("site == 'B' and label == 'AD'")
    row = tables["cohort"].set_index(["Site", "Class"]).loc["B", "AD"]
    assert (row["People"], row["sex: M"]) == (len(people), (people["sex"] == "M").sum())
    assert (row["age"], row["age SD"]) == pytest.approx((people["age"].mean(), people["age"].std()))
    with pytest.raises(ConfigError, match="sex, age"):
        report(write.folder, by=["weight"])


def test_a_sweep_over_test_sites_is_one_study(write, monkeypatch):
    monkeypatch.setattr(reporting, "_STUDIES_WITH_FIGURES", 1)
    common = TWO | {"sites": list("ABC")}
    runs = [write(test_site=site, skill=skill, **common) for skill, site in enumerate("ABC")]
    internal = write(skill=3, **common)
    made = report(write.folder)
    table = made.tables["unseen-sites"].set_index("Unseen site")
    assert table["AUC"][:3].tolist() == pytest.approx([run.result["test"]["auc"] for run in runs])
    pooled = pd.concat(run.predictions for run in runs)
    assert table.at["All sites", "Accuracy"] == pytest.approx(
        np.mean(pooled["label"] == pooled["predicted"])
    )
    assert table.at["B", "Internal AUC"] == pytest.approx(
        internal.result["sites"]["B"]["test"]["auc"]
    )
    assert len(made.tables["results"]) == 2
    assert "At 3 unseen sites" in made.summary
    within = made.summary.partition(" pooled, and ")[2].split()[0]
    assert table["AUC"][:3].min() < float(within) < table["AUC"][:3].max()
    assert made.figures["forest"].exists()


def test_traffic_and_methods_that_coincide(write):
    write(luck="same")
    write(luck="same", agg=FEDBN)
    made = report(write.folder)
    assert "identical test predictions: FedAvg = FedBN." in made.summary
    assert made.tables["traffic"][["MB a round", "MB in all"]].to_numpy().tolist() == [[5, 20]] * 2
