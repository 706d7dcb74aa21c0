"""Scores from sums over sites, against those of the pooled predictions."""

import numpy as np
import pandas as pd
import pytest

from fedad.results import scoring, summed


def predictions(seed, people, classes, signal, spread=1.0):
    """Three sites with different mixes of classes, which the model knows. Some have three scans."""
    random, names = np.random.default_rng(seed), list("abc"[:classes])
    site = np.arange(people) % 3
    label = np.where(
        random.random(people) < 0.4, site % classes, random.integers(classes, size=people)
    )
    logits = random.normal(size=(people, classes)) + np.eye(classes)[site % classes]
    logits += signal * np.eye(classes)[label]
    rows = np.repeat(np.arange(people), random.choice([1, 3], people))
    odds = np.exp(spread * (logits[rows] + random.normal(0, 0.1, (len(rows), classes))))
    table = pd.DataFrame(odds / odds.sum(axis=1, keepdims=True), columns=[f"p_{n}" for n in names])
    table = table.assign(subject=rows.astype(str), label=np.array(names)[label[rows]])
    return {"classes": names, "majority": "a"}, table.assign(site=site[rows].astype(str))


def from_sums(result, table):
    def ask(step, given):
        sites = [table[:0], *(own for _, own in table.groupby("site"))]
        parts = [summed.site_sums(step, given, result, own, own) for own in sites]
        return {name: sum(part[name].astype(float) for part in parts) for name in parts[0]}

    return summed.score(result, ask)


@pytest.fixture(autouse=True)
def repeatable(monkeypatch):
    seeds, make = iter(range(100, 10**6)), np.random.default_rng
    monkeypatch.setattr(
        np.random, "default_rng", lambda s=None: make(next(seeds) if s is None else s)
    )


@pytest.mark.parametrize(("classes", "spread"), [(2, 1), (3, 1), (2, 1e-4), (3, 4)])
def test_the_scores_and_intervals_are_those_of_the_pooled_predictions(classes, spread):
    result, table = predictions(0, 150, classes, 1.0, spread)
    found, due = from_sums(result, table), scoring.score(result, table, table)
    for ours, theirs in ((found, due), (found["within"], due["within"])):
        assert ours["test"] == pytest.approx({n: theirs["test"][n] for n in ours["test"]}, abs=1e-4)
        for name in ours["test"].keys() - {"auprc"}:
            assert ours["intervals"][name] == pytest.approx(theirs["intervals"][name], abs=0.02)
    assert found["baseline"] == pytest.approx(due["baseline"])
    for key in ("people", "scans", "confusion"):
        assert found[key] == due[key]
    for name in ("accuracy", "balanced_accuracy"):
        assert found["site_baseline"][name] == pytest.approx(due["site_baseline"][name])


def test_a_model_that_knows_only_the_site_is_not_above_chance():
    runs = [from_sums(*predictions(seed, 90, 2, 0.0)) for seed in range(40)]
    assert np.mean([run["test"]["auc"] for run in runs]) > 0.55
    assert sum(run["within"]["p"] < 0.05 for run in runs) <= 3
