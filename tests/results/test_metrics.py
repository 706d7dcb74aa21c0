import numpy as np
import pytest
from sklearn import metrics as sk

from fedad.results import metrics


def sample(seed, rows, classes):
    """Every class occurs, and coarse probabilities give ties and classes never predicted."""
    random = np.random.default_rng(seed)
    labels = random.permutation(np.r_[np.arange(classes), random.integers(classes, size=rows)])
    odds = random.integers(1, 5, size=(len(labels), classes)) + np.eye(classes)[labels]
    odds[:, 0] += 4 * (seed % 3 == 0)
    return labels, odds / odds.sum(axis=1, keepdims=True)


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
        assert metrics.from_confusion(counts) == pytest.approx(expected | {"auc": None})


@pytest.mark.parametrize("classes", [2, 3])
def test_each_resample_matches_scikit_learn(classes):
    labels, probabilities = sample(1, 90, classes)
    person = np.arange(len(labels)) // 2
    counts = metrics.resample(person.max() + 1)
    assert (counts.sum(axis=0) == person.max() + 1).all()
    draws = metrics.bootstrap(labels, probabilities, person, counts)
    for column in (0, 777, -1):
        expected = reference(labels, probabilities, counts[person, column].astype(float))
        assert {name: values[column] for name, values in draws.items()} == pytest.approx(expected)


def test_a_missing_class_leaves_all_but_accuracy_undefined():
    labels, probabilities = np.zeros(8, dtype=int), np.array([[0.9, 0.1]] * 6 + [[0.2, 0.8]] * 2)
    scores = metrics.scores(labels, probabilities)
    assert scores == dict.fromkeys(scores) | {"accuracy": 0.75}
    intervals = metrics.intervals(labels, probabilities, range(8))
    assert [name for name, interval in intervals.items() if interval] == ["accuracy"]


def test_no_rows_leave_everything_undefined():
    assert set(metrics.scores(np.zeros(0, dtype=int), np.zeros((0, 3))).values()) == {None}


def test_the_interval_of_accuracy_is_the_binomial_one():
    labels = np.arange(400) % 2
    probabilities = np.eye(2)[np.where(np.arange(400) < 320, labels, 1 - labels)]
    interval = metrics.intervals(labels, probabilities, range(400))["accuracy"]
    assert interval == pytest.approx([0.8 - 1.96 * 0.02, 0.8 + 1.96 * 0.02], abs=0.004)


def test_more_scans_of_the_same_people_do_not_narrow_an_interval():
    labels, probabilities = sample(1, 40, 3)
    once = metrics.intervals(labels, probabilities, np.arange(43))
    rows = np.tile(np.arange(43), 20)
    repeated = metrics.intervals(labels[rows], probabilities[rows], rows)
    assert repeated == {name: pytest.approx(interval) for name, interval in once.items()}


def test_a_handful_of_people_get_no_interval():
    labels, probabilities = sample(1, 40, 2)
    assert set(metrics.intervals(labels, probabilities, np.arange(42) % 4).values()) == {None}


def test_the_baseline_answers_the_training_majority():
    baseline = metrics.baseline([50, 30, 20], majority=1)
    assert baseline["accuracy"] == 0.3
    assert baseline["balanced_accuracy"] == pytest.approx(1 / 3)
    assert baseline["auc"] == 0.5


def test_a_handful_of_defined_resamples_give_no_interval():
    draws = np.r_[0.7, 0.8, np.full(metrics.RESAMPLES - 2, np.nan)]
    assert metrics.interval(draws, people=30) is None
