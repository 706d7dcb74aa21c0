import numpy as np
import pandas as pd
import pytest

from fedad.data import label_leaks
from fedad.data.people import gather


def leaks(labels, subjects=None, **features):
    subjects = range(len(labels)) if subjects is None else subjects
    rows = pd.DataFrame({"subject": [f"p{n}" for n in subjects], "site": "", "label": labels})
    people = gather(rows, [""] * len(rows))
    return label_leaks.find(pd.DataFrame(features), rows["label"], people)


N = np.arange(120)
ILL, NOISE = N % 2 == 1, np.random.default_rng(0).normal(size=120)
LABELS = np.where(ILL, "AD", "CN")


@pytest.mark.parametrize(
    "feature",
    [
        np.array([0.5, 1, 2])[N % 3] * ILL,
        ILL * 10 + NOISE,
        np.where(ILL, np.sign(NOISE) * 10, 0) + NOISE,
        np.where(ILL, NOISE, np.nan),
        np.where(N % 4 < 2, ILL, np.nan),
        (ILL ^ (N < 4)).astype(float),
        np.array(["none", "donepezil", "aspirin", "memantine"])[N % 4],
    ],
    ids=["rating", "number", "both ends", "missing", "where known", "a few off", "category"],
)
def test_a_feature_that_gives_the_label_is_named(feature):
    (note,) = leaks(LABELS, age=NOISE[::-1], rating=feature)
    assert note.important
    assert note.public.startswith("The feature 'rating' alone all but gives the label")


def test_a_feature_that_gives_one_class_of_several_is_named():
    labels = np.array(["CN", "MCI", "AD"])[N % 3]
    (note,) = leaks(labels, cdr=(labels == "MCI").astype(float))
    assert "gives the label MCI (balanced accuracy 1.00)" in note


def test_a_rare_class_and_a_small_cohort_are_covered():
    assert leaks(np.where(N < 6, "AD", "CN"), cdr=(N < 6).astype(float))
    assert leaks(LABELS[:20], cdr=ILL[:20].astype(float))


def test_a_good_feature_or_one_that_only_tells_people_apart_is_not():
    assert not leaks(LABELS, volume=ILL * 1.5 + NOISE, code=[f"c{n}" for n in N], empty=np.nan)
    person = np.repeat(N[:30], 4)
    assert not leaks(LABELS[person], person, height=NOISE[person], code=person.astype(str))


def test_noise_in_small_cohorts_raises_no_alarm():
    for seed in range(30):
        rng = np.random.default_rng(seed)
        count = rng.integers(10, 40)
        features = {f"x{n}": rng.normal(size=count).round(n % 3) for n in range(30)}
        assert not leaks(np.where(rng.random(count) < 0.3, "AD", "CN"), **features)


def test_a_quarter_of_a_numeric_target_is_named_in_plain_words():
    (note,) = leaks([f"quartile {n % 4 + 1}" for n in range(200)], low=[1.0, 0, 0, 0] * 50)
    assert "who is in the lowest quarter of the target's values" in note
