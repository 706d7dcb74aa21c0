"""Which runs are pooled, which are paired, and what is concluded from them."""

import json
import shutil
from itertools import product

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve

from fedad.errors import RunError
from fedad.results.report import classification, compare, plots, tables
from fedad.results.report.effects import Analysis
from fedad.results.report.methods import paragraphs
from fedad.results.report.sections import chapter
from fedad.results.report.study import collect
from fedad.results.run import Run

PROX = {"name": "fedprox", "mu": 0.1}


def gather(write):
    return collect(Run.find(write.folder))


def only_study(write):
    (study,), _ = gather(write)
    return study


def test_what_follows_from_a_choice_is_not_a_factor(write):
    for seed in (0, 1):
        moved = {"seed": seed, "data__root": f"/{seed}", "output_dir": str(seed), "device": "cpu"}
        write(**moved)
        write(agg=PROX, **moved)
        write(agg={"name": "scaffold"}, optimizer="sgd", lr=0.01, **moved)
    study = only_study(write)
    assert study.factors == ["agg.name"]
    assert study.linked == dict.fromkeys(["agg.mu", "optimizer", "lr"], "agg.name")
    assert [len(group.runs) for group in study.configurations] == [2, 2, 2]
    assert ["SCAFFOLD", "optimizer=sgd, lr=0.01"] in tables.linked_settings(study).body
    warning = (
        "The effect of the aggregator includes that of optimizer and lr, which changed with it."
    )
    assert warning in chapter(study, figures=False).findings

    write(agg=PROX | {"mu": 1.0})
    study = only_study(write)
    assert study.factors == ["agg.name", "agg.mu"]
    assert [level.value for level in Analysis(study).effects["agg.mu"]] == [0.1, 1.0]


def test_a_main_axis_that_follows_a_choice_is_part_of_its_effect(write):
    write(backbone__freeze="stage4", batch_size=256, augment__enabled=False)
    for stage in ("stage2", "stage3"):
        write(backbone__freeze=stage)
    study = only_study(write)
    assert study.factors == ["backbone.freeze", "batch_size"]
    assert study.linked == dict.fromkeys(["batch_size", "augment.enabled"], "backbone.freeze")
    assert {key: len(levels) for key, levels in Analysis(study).effects.items()} == {
        "backbone.freeze": 3
    }


def test_a_finding_covers_only_the_values_that_were_compared(write):
    for name in ("iid", "dirichlet", "site"):
        write(partition={"name": name}, luck="same")
    assert len(Analysis(only_study(write)).effects["partition.name"]) == 3
    write(clients=5, luck="same")
    findings = " ".join(chapter(only_study(write), figures=False).findings)
    assert "the partition (among IID and Dirichlet) or the number of clients are within" in findings


def test_a_factor_that_varied_for_one_backbone_only_is_drawn(write):
    write(backbone__name="resnet50", clients=7)
    for name, clients in product(("resnet50", "densenet169"), (3, 7)):
        write(backbone__name=name, clients=clients, partition={"name": "dirichlet"})
    study = only_study(write)
    found = Analysis(study).effects
    assert {level.backbone for level in found["partition.name"]} == {"resnet50"}
    assert plots.effects(study, found).name == "effects"


def test_weights_count_by_content_not_by_path(write):
    for seed, (path, content) in enumerate([("a", "1111"), ("b", "1111"), ("a", "2222")]):
        write(seed=seed, backbone__weights=path, facts={"weights": f"sha256:{content}"})
    study = only_study(write)
    found = [(study.label(one), len(one.runs)) for one in study.configurations]
    assert found == [("backbone.weights=a", 2), ("backbone.weights=a (2)", 1)]


def test_one_run_has_the_intervals_that_it_stored(write):
    result = write().result
    (one,) = only_study(write).configurations
    for name, value in result["test"].items():
        found = one.main if name in one.main.scores else one.details
        assert (found.scores[name], found.interval(name)) == (
            value,
            pytest.approx(result["intervals"][name]),
        )


def test_folds_are_pooled_and_kept_apart_from_a_hold_out(write):
    runs = [write(fold=fold) for fold in range(5)]
    write()
    folds, _ = only_study(write).configurations
    rows = pd.concat(run.predictions for run in runs)
    expected = sk.balanced_accuracy_score(rows["label"], rows["predicted"])
    assert (folds.main.people, folds.gaps) == (100, [])
    assert folds.main.scores["balanced_accuracy"] == pytest.approx(expected)
    each = [run.result["test"]["auc"] for run in runs]
    assert folds.spread("auc")[:2] == pytest.approx((np.mean(each), np.std(each, ddof=1)))


def test_a_person_under_several_seeds_is_one_person(write):
    first = write()
    for seed in (1, 2, 3):
        again = write(seed=seed, split_seed=0)
        shutil.copy(first.path / "predictions.csv", again.path)
    (group,) = only_study(write).configurations
    assert (len(group.runs), group.main.people) == (4, 20)
    assert group.main.interval("auc") == pytest.approx(first.result["intervals"]["auc"])


def test_other_people_are_never_pooled_or_paired(write):
    write(people=100)
    write(people=101, seed=1)
    write(people=102, agg=PROX)
    studies, _ = gather(write)
    assert [len(study.runs) for study in studies] == [1, 1, 1]


def test_other_inputs_of_the_same_people_are_paired_under_their_file_names(write):
    for name, skill in (("axial.csv", 0), ("coronal.csv", 4)):
        facts = {"data": {"id": name[::-1], "people": 300}}
        write(people=300, skill=skill, data__name="table", data__table=f"/x/{name}", facts=facts)
    found = " ".join(chapter(only_study(write), figures=False).findings)
    assert "coronal.csv did better than axial.csv" in found


def test_pairs_use_only_shared_test_sets(write):
    write(seed=0, validation=0.9)
    shared = write(seed=1, validation=0.9), write(seed=1, agg=PROX)
    write(seed=2, clients=7)
    study = only_study(write)
    ((group, best, comparison),) = Analysis(study).pairs
    assert (study.label(group), study.label(best)) == ("FedProx, 3 clients", "FedAvg, 3 clients")
    ours, theirs = (run.result["test"]["auc"] for run in shared)
    assert comparison.difference("main").scores["auc"] == pytest.approx(theirs - ours)
    assert list(Analysis(study).effects) == ["agg.name"]


def test_test_sets_that_differ_in_a_person_are_compared_on_the_others(write):
    best, other = write(validation=0.9, people=200), write(agg=PROX, people=200)
    rows = other.predictions[other.predictions["subject"] != other.predictions["subject"][0]]
    rows.to_csv(other.path / "predictions.csv", index=False)
    (other.path / "result.json").write_text(json.dumps(other.result | {"scans": len(rows)}))
    analysis = Analysis(only_study(write))
    ours, theirs = (
        (table["label"] == table["predicted"]).loc[rows.index].mean()
        for table in (rows, best.predictions)
    )
    for comparison in (analysis.pairs[0][2], analysis.effects["agg.name"][1].comparison):
        difference = comparison.difference("main")
        assert (difference.people, difference.scores["accuracy"]) == (
            39,
            pytest.approx(ours - theirs),
        )


def test_choices_are_made_on_validation_data(write):
    for clients in (3, 7):
        write(clients=clients, skill=5, validation=0.5, people=300)
        write(clients=clients, skill=0, validation=0.6 + clients / 100, agg=PROX, people=300)
    study = only_study(write)
    assert [
        (c.scenario, study.label(c.configuration), c.beaten) for c in Analysis(study).choices
    ] == [
        ("Few clients (up to 3)", "FedProx, 3 clients", "0 of 1"),
        ("Many clients (over 5)", "FedProx, 7 clients", "0 of 1"),
    ]
    verdicts = [comparison.verdict for _, _, comparison in Analysis(study).pairs]
    assert verdicts == ["better", "better", "within noise"]


def test_an_uneven_grid_does_not_invent_an_effect(write):
    for clients, batch in product((3, 7), (32, 64)):
        stop = RunError("diverged") if (clients, batch) == (7, 64) else None
        write(
            clients=clients, batch_size=batch, skill=5 if batch == 64 else 0, stop=stop, people=300
        )
    found = Analysis(only_study(write)).effects
    assert [len(level.side.members) for level in found["clients"]] == [1, 1]
    assert found["clients"][1].comparison.verdict == "within noise"
    assert found["batch_size"][1].comparison.verdict == "better"


def test_holm_by_hand():
    corrected = compare.holm(np.array([0.04, 0.01, 0.03, 0.6]))
    assert corrected == pytest.approx([0.09, 0.04, 0.09, 0.6])


def test_runs_that_are_no_result_are_listed(write):
    kept = write(fold=0)
    write(fold=1, stop=RunError("the loss is not finite"))
    write(fold=2, stop=KeyboardInterrupt())
    write(fold=3, facts={"audit": "leakage"})
    shutil.copytree(kept.path, write.folder / "copy")
    (study,), omitted = gather(write)
    assert sorted(one.status for one in omitted) == ["audit", "duplicate", "failed", "unfinished"]
    assert "the loss or the predictions were not finite" in [one.reason for one in omitted]
    assert study.notes(*study.configurations) == "1 failed, 1 unfinished, 1 of 5 folds"


def test_a_damaged_run_is_listed_whatever_the_damage(write):
    good = write(setting="isolated")
    names = ["result.json", "config.yaml", "predictions.csv", "cohort.csv", "cross_site.csv"]
    damages = [(name, text) for name in names for text in (b"", b"\xff\x00{", b"[1]", b"a: 1")]
    damages += [("history.csv", b""), ("history.csv", b"round\nx"), ("history.csv", b"a\n1")]
    damages.append(("predictions.csv", (good.path / "predictions.csv").read_bytes()[:500]))
    wrong = [{"format": 9}, {"test": {}}, {"data": 3}, {"confusion": [[1]]}, {"baseline": {}}]
    damages += [("result.json", json.dumps(good.result | change).encode()) for change in wrong]
    for number, (name, content) in enumerate(damages):
        (shutil.copytree(good.path, write.folder / str(number)) / name).write_bytes(content)
    (study,), omitted = gather(write)
    assert [run.run.path for run in study.runs] == [good.path]
    assert [one.status for one in omitted] == ["unreadable"] * len(damages)


def test_curves_match_scikit_learn(write):
    write(classes=("CN", "AD"), people=400)
    ((scored, _),) = only_study(write).configurations[0].repeats
    grid, score = np.linspace(0, 1, 20001), scored.output[:, 1]
    area = np.trapezoid(classification.roc_curve(scored, 1, grid), grid)
    assert area == pytest.approx(sk.roc_auc_score(scored.truth, score), abs=1e-3)
    observed, stated = calibration_curve(scored.truth, score, n_bins=5, strategy="quantile")
    assert np.array(classification.reliability(scored, 5)) == pytest.approx(
        np.array([stated, observed])
    )


def test_the_methods_say_what_was_run(write):
    write(agg=PROX, clients=7, patience=None, weighting="uniform", facts={"synthetic": True})
    untrained = {"backbone__name": "densenet169", "backbone__weights": "none"}
    write(patience=None, facts={"synthetic": True, "pretrained": False}, **untrained)
    text = " ".join(paragraphs(only_study(write), compared=True))
    for phrase in (
        "a synthetic data set of 150 scans of 100 people from 2 sites, labelled CN (34 people)",
        "With ResNet-50, image networks started from pretrained weights.",
        "With DenseNet-169, image networks started from random weights.",
        "With ResNet-50, people were assigned to 7 clients at random.",
        "With ResNet-50, models were combined by FedProx (Li et al. 2020), with mu 0.1.",
        "With DenseNet-169, clients were weighted by their training scans.",
        "The optimizer was Adam (Kingma and Ba 2015).",
        "Li et al. 2020: Federated optimization in heterogeneous networks.",
        "Holm",
    ):
        assert phrase in text
    assert not any(words in text for words in ("stopped", "table", " or ", "some configurations"))


def test_the_methods_give_the_split_and_the_preprocessing_as_they_were(write):
    run = write(preprocess__register=True, preprocess__slices=5)
    [study], _ = collect([run])
    text = " ".join(paragraphs(study, compared=False))
    assert "test sets (60, 20 and 20 %)" in text
    assert "registered to MNI space. From any volume, we took 5 axial slices 4 mm apart." in text


def test_every_runs_notes_are_shown(write):
    runs = [write(facts={"notes": ["All."]}), write(seed=1, facts={"notes": ["All.", "One."]})]
    [study], _ = collect(runs)
    sections = {section.title: section.items for section in chapter(study, False).sections}
    assert sections["Notes"] == ["All.", "In 1 of 2 runs: One."]
