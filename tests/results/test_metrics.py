import numpy as np
import pytest
from scipy import optimize, stats
from sklearn import metrics as sk
from sklearn.linear_model import LogisticRegression

from fedad.results import bootstrap, metrics
from fedad.results.bootstrap import Resamples
from fedad.results.estimates import Predictions, estimate
from fedad.results.scorers import ClassificationScorer


def sample(seed, rows, classes):
    """Every class occurs, and coarse probabilities give ties and classes never predicted."""
    random = np.random.default_rng(seed)
    labels = random.permutation(np.r_[np.arange(classes), random.integers(classes, size=rows)])
    odds = random.integers(1, 5, size=(len(labels), classes)) + np.eye(classes)[labels]
    odds[:, 0] += 4 * (seed % 3 == 0)
    return labels, odds / odds.sum(axis=1, keepdims=True)


def scored(labels, probabilities, subjects=None, sites=None, kind="main"):
    scorer = ClassificationScorer(tuple(map(str, range(probabilities.shape[1]))), "0")
    blank = np.full(len(labels), "")
    people = np.arange(len(labels)) if subjects is None else np.asarray(subjects)
    places = blank if sites is None else np.asarray(sites)
    return estimate(scorer, Predictions(labels, probabilities, people, places, blank), kind)


def intervals(*arguments):
    return scored(*arguments).stored()["intervals"]


def binary(score):
    risk = 1 / (1 + np.exp(-score))
    return np.c_[1 - risk, risk]


def reference(labels, probabilities, weights=None):
    predicted, two = probabilities.argmax(axis=1), probabilities.shape[1] == 2
    given = {"sample_weight": weights}
    precision, recall, f1, _ = sk.precision_recall_fscore_support(
        labels, predicted, zero_division=0, **given
    )
    ranked = probabilities[:, 1] if two else probabilities
    return {
        "accuracy": sk.accuracy_score(labels, predicted, **given),
        "balanced_accuracy": sk.balanced_accuracy_score(labels, predicted, **given),
        "precision": precision.mean(),
        "recall": recall.mean(),
        "f1": f1.mean(),
        "auprc": sk.average_precision_score(labels, ranked, **given),
        "brier": sk.brier_score_loss(labels, ranked, **given),
        "auc": sk.roc_auc_score(labels, ranked, multi_class="ovr", **given),
    } | ({"f1_positive": f1[1]} if two else {})


@pytest.mark.parametrize("classes", [2, 3, 5])
def test_scores_match_scikit_learn(classes):
    for seed in range(12):
        labels, probabilities = sample(seed, 5 * seed, classes)
        expected = reference(labels, probabilities)
        assert metrics.scores(labels, probabilities) == pytest.approx(expected)
        counts = metrics.confusion(labels, probabilities)
        assert (counts == sk.confusion_matrix(labels, probabilities.argmax(axis=1))).all()
        assert metrics.from_confusion(counts) == pytest.approx(
            expected | dict.fromkeys(["auc", "auprc", "brier"])
        )


@pytest.mark.parametrize("classes", [2, 3])
def test_each_resample_matches_scikit_learn(classes):
    labels, probabilities = sample(1, 90, classes)
    person = np.arange(len(labels)) // 2
    weights = bootstrap.weights(person.max() + 1)[person]
    draws = metrics.measure(labels, probabilities, Resamples(weights, np.zeros(2000), person * 0))
    for column in (0, 777, -1):
        expected = reference(labels, probabilities, weights[:, column].astype(float))
        assert {name: draws[name][0, column] for name in expected} == pytest.approx(expected)


def test_a_missing_class_leaves_all_but_accuracy_undefined():
    labels, probabilities = np.zeros(8, dtype=int), np.array([[0.9, 0.1]] * 6 + [[0.2, 0.8]] * 2)
    scores = metrics.scores(labels, probabilities)
    assert scores == dict.fromkeys(scores) | {"accuracy": 0.75, "brier": pytest.approx(0.1675)}
    given = {name for name, ends in intervals(labels, probabilities).items() if ends}
    assert given == {"accuracy", "brier", "specificity", "ppv", "npv"}


def test_no_rows_leave_everything_undefined():
    assert set(metrics.scores(np.zeros(0, dtype=int), np.zeros((0, 3))).values()) == {None}


def test_the_interval_of_accuracy_is_the_binomial_one():
    labels = np.arange(400) % 2
    probabilities = np.eye(2)[np.where(np.arange(400) < 320, labels, 1 - labels)]
    interval = intervals(labels, probabilities, range(400))["accuracy"]
    assert interval == pytest.approx([0.8 - 1.96 * 0.02, 0.8 + 1.96 * 0.02], abs=0.004)


def test_more_scans_of_the_same_people_do_not_narrow_an_interval():
    labels, probabilities = sample(1, 40, 3)
    once = intervals(labels, probabilities, np.arange(43))
    rows = np.tile(np.arange(43), 20)
    repeated = intervals(labels[rows], probabilities[rows], rows)
    assert repeated == {name: pytest.approx(interval) for name, interval in once.items()}


def test_a_handful_of_people_get_no_interval():
    labels, probabilities = sample(1, 40, 2)
    assert set(intervals(labels, probabilities, np.arange(42) % 4).values()) == {None}


def test_the_baseline_answers_the_training_majority():
    baseline = ClassificationScorer(("a", "b", "c"), "b").baseline(
        np.repeat([0, 1, 2], [50, 30, 20]), None
    )
    assert baseline["accuracy"] == 0.3
    assert baseline["balanced_accuracy"] == pytest.approx(1 / 3)
    assert baseline["auc"] == 0.5


@pytest.mark.parametrize("classes", [2, 4])
def test_clinical_metrics_match_scikit_learn(classes):
    labels, probabilities = sample(4, 150, classes)
    predicted = probabilities.argmax(axis=1)
    found = (
        scored(labels, probabilities).scores | scored(labels, probabilities, kind="details").scores
    )
    for code in range(classes == 2, classes):
        event, said, stated = labels == code, predicted == code, probabilities[:, code]
        logit = np.log(stated / (1 - stated))
        fit = LogisticRegression(C=np.inf, tol=1e-10).fit(logit[:, None], event)
        expected = {
            "sensitivity": sk.recall_score(event, said),
            "specificity": sk.recall_score(~event, ~said),
            "ppv": sk.precision_score(event, said),
            "npv": sk.precision_score(~event, ~said),
            "auprc": sk.average_precision_score(event, stated),
            "calibration_slope": fit.coef_.item(),
            "calibration_intercept": fit.intercept_.item(),
        }
        assert {name: found[f"{name}/{code}"] for name in expected} == pytest.approx(
            expected, abs=1e-5
        )
        shifted = binary(logit + found[f"calibration_in_the_large/{code}"])[:, 1]
        assert shifted.mean() == pytest.approx(event.mean())


def test_separated_classes_have_no_calibration_slope():
    labels = np.arange(80) % 2
    found = scored(labels, binary(labels - 0.5 + np.arange(80) / 1000), kind="details")
    assert np.isnan(found.scores["calibration_slope"])


@pytest.mark.parametrize(("right", "people"), [(1, 1), (0, 1), (5, 5), (3, 4), (20, 20), (17, 30)])
def test_a_sensitivitys_interval_is_the_exact_mid_p_one(right, people):
    labels = np.repeat([1, 0], [people, 30])
    probabilities = np.eye(2)[np.repeat([1, 0], [right, people + 30 - right])]

    def end(tail):
        def excess(p):
            return stats.binom.sf(right, people, p) + stats.binom.pmf(right, people, p) / 2 - tail

        return optimize.brentq(excess, 0, 1) if excess(0) * excess(1) < 0 else right / people

    found = intervals(labels, probabilities)["sensitivity"]
    assert found == pytest.approx([end(0.025), end(0.975)], abs=0.025)


@pytest.mark.parametrize(("cases", "shift"), [(1, 0), (2, 0), (4, 2.5), (20, 3)])
def test_intervals_cover_with_small_classes_and_near_perfect_scores(cases, shift):
    random, labels = np.random.default_rng(0), np.repeat([1, 0], [cases, 14])
    truth = {"auc": stats.norm.cdf(shift / 2**0.5), "balanced_accuracy": stats.norm.cdf(shift / 2)}
    samples = (random.normal(size=len(labels)) + shift * (labels - 0.5) for _ in range(100))
    found = [scored(labels, binary(score)) for score in samples]
    for name, value in truth.items():
        assert (
            np.mean([low <= value <= high for low, high in (f.interval(name) for f in found)]) > 0.9
        )


@pytest.mark.parametrize("classes", [2, 3])
def test_within_one_stratum_the_metrics_are_the_ordinary_ones(classes):
    labels, probabilities = sample(2, 70, classes)
    within, plain = scored(labels, probabilities, kind="within"), scored(labels, probabilities)
    for name, value in within.scores.items():
        assert value == pytest.approx(plain.scores[name])
        assert within.interval(name) == pytest.approx(plain.interval(name), abs=0.01)


def test_within_sites_by_hand():
    # Site a: 2 cases and 2 controls, AUC 3/4, weight 1. Site b: 1 and 3, AUC 0, weight 3/4.
    labels, sites = np.array([1, 1, 0, 0, 1, 0, 0, 0, 1]), list("aaaabbbbc")
    score = np.array([4.0, 2, 3, 1, -4, -3, -2, -1, 9])
    found = scored(labels, binary(score), sites=sites, kind="within").scores
    assert found == pytest.approx({"auc": 0.75 / 1.75, "balanced_accuracy": 0.5})


def test_the_paired_test_of_auc_agrees_with_delongs():
    random, labels = np.random.default_rng(3), np.arange(600) % 2
    shared = random.normal(size=600)
    first, second = (shared + 0.6 * random.normal(size=600) + gap * labels for gap in (1.2, 1.0))
    wins = [(score[labels == 1, None] > score[labels == 0]) * 1.0 for score in (first, second)]
    gain = wins[0] - wins[1]
    error = np.sqrt(sum(gain.mean(axis=axis).var(ddof=1) / 300 for axis in (0, 1)))
    difference = scored(labels, binary(first)) - scored(labels, binary(second))
    z = stats.norm.isf(difference.p_value("auc") / 2)
    assert z == pytest.approx(abs(gain.mean()) / error, rel=0.1)
