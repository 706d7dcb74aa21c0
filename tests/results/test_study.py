"""Which runs are pooled, which are paired, and what is concluded from them."""

import json
import shutil
from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve

from fedad.errors import RunError
from fedad.results.metrics import above_chance
from fedad.results.report import compare, plots, tables
from fedad.results.report.effects import choices, effects
from fedad.results.report.methods import paragraph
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
    assert study.followers == dict.fromkeys(["agg.mu", "optimizer", "lr"], "agg.name")
    assert [len(group.trials) for group in study.groups] == [2, 2, 2]
    assert ["SCAFFOLD", "optimizer=sgd, lr=0.01"] in tables.followers(study).body
    warning = (
        "The effect of the aggregator includes that of optimizer and lr, which changed with it."
    )
    assert warning in chapter(study, figures=False).findings

    write(agg=PROX | {"mu": 1.0})
    study = only_study(write)
    assert study.factors == ["agg.name", "agg.mu"]
    assert [level.value for level in effects(study)["agg.mu"]] == [0.1, 1.0]


def test_a_main_axis_that_follows_a_choice_is_part_of_its_effect(write):
    write(backbone__freeze="stage4", batch_size=256, augment__enabled=False)
    for stage in ("stage2", "stage3"):
        write(backbone__freeze=stage)
    study = only_study(write)
    assert study.factors == ["backbone.freeze", "batch_size"]
    assert study.followers == dict.fromkeys(["batch_size", "augment.enabled"], "backbone.freeze")
    assert {key: len(levels) for key, levels in effects(study).items()} == {"backbone.freeze": 3}


def test_a_finding_covers_only_the_values_that_were_compared(write):
    for name in ("iid", "dirichlet", "site"):
        write(partition={"name": name}, luck="same")
    assert len(effects(only_study(write))["partition.name"]) == 3
    write(clients=5, luck="same")
    findings = " ".join(chapter(only_study(write), figures=False).findings)
    assert "the partition (among IID and Dirichlet) or the number of clients are within" in findings


def test_a_factor_that_varied_for_one_backbone_only_is_drawn(write):
    write(backbone__name="resnet50", clients=7)
    for name, clients in product(("resnet50", "densenet169"), (3, 7)):
        write(backbone__name=name, clients=clients, partition={"name": "dirichlet"})
    study = only_study(write)
    found = effects(study)
    assert {level.backbone for level in found["partition.name"]} == {"resnet50"}
    assert plots.effects(study, found).name == "effects"


def test_weights_count_by_content_not_by_path(write):
    for seed, (path, content) in enumerate([("a", "1111"), ("b", "1111"), ("a", "2222")]):
        write(seed=seed, backbone__weights=path, facts={"weights": f"sha256:{content}"})
    assert [len(group.trials) for group in only_study(write).groups] == [2, 1]


def test_one_run_has_the_intervals_that_it_stored(write):
    result = write().result
    evidence = only_study(write).groups[0].evidence
    for name, value in result["test"].items():
        assert evidence.estimate(name)[:2] == (value, pytest.approx(result["intervals"][name]))


def test_folds_are_pooled_and_kept_apart_from_a_hold_out(write):
    runs = [write(fold=fold) for fold in range(5)]
    write()
    folds, _ = only_study(write).groups
    rows = pd.concat(run.predictions for run in runs)
    expected = sk.balanced_accuracy_score(rows["label"], rows["predicted"])
    assert (folds.people, folds.gaps) == (100, [])
    assert folds.evidence.scores["balanced_accuracy"] == pytest.approx(expected)
    assert folds.evidence.credit.sum() == pytest.approx(expected)
    each = [run.result["test"]["auc"] for run in runs]
    assert folds.spread("auc")[:2] == pytest.approx((np.mean(each), np.std(each, ddof=1)))


def test_a_person_under_several_seeds_is_one_person(write):
    first = write()
    for seed in (1, 2, 3):
        again = write(seed=seed, split_seed=0)
        shutil.copy(first.path / "predictions.csv", again.path)
    (group,) = only_study(write).groups
    assert (len(group.trials), group.people) == (4, 20)
    assert group.evidence.estimate("auc").interval == pytest.approx(
        first.result["intervals"]["auc"]
    )


def test_other_data_is_never_pooled_or_paired(write):
    write(dataset="one")
    write(dataset="two", seed=1)
    write(dataset="three", agg=PROX)
    studies, _ = gather(write)
    assert [len(study.trials) for study in studies] == [1, 1, 1]


def test_pairs_use_only_shared_test_sets(write):
    write(seed=0, validation=0.9)
    shared = write(seed=1, validation=0.9), write(seed=1, agg=PROX)
    write(seed=2, clients=7)
    study = only_study(write)
    ((group, best, comparison),) = compare.against_best(study.groups)
    assert (study.label(group), study.label(best)) == ("FedProx, 3 clients", "FedAvg, 3 clients")
    ours, theirs = (run.result["test"]["auc"] for run in shared)
    assert comparison.difference.scores["auc"] == pytest.approx(theirs - ours)
    assert list(effects(study)) == ["agg.name"]


def test_choices_are_made_on_validation_data(write):
    for clients in (3, 7):
        write(clients=clients, skill=5, validation=0.5, people=300)
        write(clients=clients, skill=0, validation=0.6 + clients / 100, agg=PROX, people=300)
    study = only_study(write)
    assert [(c.scenario, study.label(c.group), c.beaten) for c in choices(study)] == [
        ("Few clients (up to 3)", "FedProx, 3 clients", 0),
        ("Many clients (over 5)", "FedProx, 7 clients", 0),
    ]
    verdicts = [comparison.verdict for _, _, comparison in compare.against_best(study.groups)]
    assert verdicts == ["better", "better", "within noise"]


def test_an_uneven_grid_does_not_invent_an_effect(write):
    for clients, batch in product((3, 7), (32, 64)):
        stop = RunError("diverged") if (clients, batch) == (7, 64) else None
        write(
            clients=clients, batch_size=batch, skill=5 if batch == 64 else 0, stop=stop, people=300
        )
    found = effects(only_study(write))
    assert [len(level.groups) for level in found["clients"]] == [1, 1]
    assert found["clients"][1].comparison.verdict == "within noise"
    assert found["batch_size"][1].comparison.verdict == "better"


def test_the_swap_test_is_mcnemars_for_one_scan_a_person():
    cases = [(4, 0), (9, 2), (30, 25), (0, 0)]
    differences = [np.r_[np.ones(won), -np.ones(lost), np.zeros(20)] / 77 for won, lost in cases]
    exact = [stats.binomtest(won, won + lost).pvalue if won else 1 for won, lost in cases]
    assert compare.swap_test(differences) == pytest.approx(exact, abs=0.01)
    assert 2.0**-59 <= compare.swap_test([np.ones(60)])[0] < 1e-12


def test_a_constant_answer_is_never_above_chance():
    averaged = np.nextafter(1 / 3, 1)
    assert not above_chance([averaged, averaged], classes=3)
    assert above_chance([0.334, 0.5], classes=3)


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
    assert "the loss is not finite" in [one.reason for one in omitted]
    assert study.notes(*study.groups) == "1 failed, 1 unfinished, 1 of 5 folds"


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
    assert [trial.run.path for trial in study.trials] == [good.path]
    assert [one.status for one in omitted] == ["unreadable"] * len(damages)


def test_curves_match_scikit_learn(write):
    write(classes=("CN", "AD"), people=400)
    ((scored, _),) = only_study(write).groups[0].repeats
    grid, score = np.linspace(0, 1, 20001), scored.probabilities[:, 1]
    area = np.trapezoid(plots.roc_curve(scored, 1, grid), grid)
    assert area == pytest.approx(sk.roc_auc_score(scored.labels, score), abs=1e-3)
    observed, stated = calibration_curve(scored.labels, score, n_bins=5, strategy="quantile")
    assert np.array(plots.reliability(scored, 5)) == pytest.approx(np.array([stated, observed]))


def test_the_methods_say_what_was_run(write):
    write(agg=PROX, clients=7, patience=None, weighting="uniform", facts={"synthetic": True})
    untrained = {"backbone__name": "densenet169", "backbone__weights": "none"}
    write(patience=None, facts={"synthetic": True, "pretrained": False}, **untrained)
    text = paragraph(only_study(write), compared=True)
    for phrase in (
        "a synthetic data set of 150 scans of 100 people",
        "ImageNet weights (for ResNet-50) and random weights (for DenseNet-169)",
        "3 or 7 clients at random",
        "FedAvg or FedProx (mu 0.1), with equal weights for all clients (for ResNet-50)",
        "Holm",
    ):
        assert phrase in text
    assert "stopping" not in text
    assert "table" not in text


def test_the_methods_give_the_split_and_the_preprocessing_as_they_were(write):
    run = write(preprocess__register=True, preprocess__slices=5)
    [study], _ = collect([run])
    text = paragraph(study, compared=False)
    assert "test sets (60, 20 and 20 %)" in text
    assert "registered to MNI space and cut into 5 slices." in text


def test_every_runs_notes_are_shown(write):
    runs = [write(facts={"notes": ["All."]}), write(seed=1, facts={"notes": ["All.", "One."]})]
    [study], _ = collect(runs)
    sections = {section.title: section.items for section in chapter(study, False).sections}
    assert sections["Notes"] == ["All.", "In 1 of 2 runs: One."]
