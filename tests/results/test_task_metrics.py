"""Regression and survival scores against scikit-learn and scikit-survival, and from sums."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as sklearn_metrics
from sklearn.linear_model import LogisticRegression
from sksurv import metrics as sksurv_metrics
from sksurv.nonparametric import kaplan_meier_estimator
from sksurv.util import Surv

from fedad.results import summed, survival
from fedad.results.estimates import Predictions, chance_p, estimate
from fedad.results.scorers import scorer_for
from fedad.results.scoring import score

TASKS = {
    "regression": {"task": "regression"},
    "survival": {"task": "survival", "horizon": 10.0, "horizon_hazard": 0.7},
}


def predictions(task, scans=200, seed=0, skill=1.0, tied=False):
    """Synthetic predictions at three sites, which differ in their targets and predictions."""
    random = np.random.default_rng(seed)
    site, (x, noise) = np.arange(scans) % 3, random.normal(size=(2, scans))
    rows = pd.DataFrame({"subject": np.arange(scans).astype(str), "site": site.astype(str)})
    guess, level = x + site - 1, skill * x + site - 1
    guess = guess.round() if tied else guess
    if task == "regression":
        return rows.assign(label=1e6 + level + noise, predicted=1e6 + guess)
    failure = 15 * random.exponential(size=scans) / np.exp(level)
    censoring = random.uniform(0, 40, scans)
    time = np.minimum(failure, censoring)
    return rows.assign(
        label=np.where(failure <= censoring, "event", "censored"),
        time=time // 5 * 5 if tied else time,
        risk_score=guess,
        risk=1 - np.exp(-10 / 15 * np.exp(guess)),
        horizon=10.0,
    )


def test_regression_equals_scikit_learn():
    table, training = predictions("regression"), predictions("regression", seed=1)
    found, true, predicted = (
        score(TASKS["regression"], table, training),
        table["label"],
        table["predicted"],
    )
    expected = {
        "mae": sklearn_metrics.mean_absolute_error(true, predicted),
        "rmse": sklearn_metrics.root_mean_squared_error(true, predicted),
        "r2": sklearn_metrics.r2_score(true, predicted),
        "r": true.corr(predicted),
        "bias": (predicted - true).mean(),
    }
    assert found["test"] == pytest.approx(expected)
    centred = [own - own.groupby(table["site"]).transform("mean") for own in (true, predicted)]
    within = {"r": centred[0].corr(centred[1]), "mae": (centred[0] - centred[1]).abs().mean()}
    assert found["within"]["test"] == pytest.approx(within)
    means = table["site"].map(training.groupby("site")["label"].mean())
    assert found["site_baseline"]["mae"] == pytest.approx((true - means).abs().mean())
    assert found["baseline"]["mae"] == pytest.approx((true - training["label"].mean()).abs().mean())


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("scans", [7, 64, 300])
def test_the_c_index_and_kaplan_meier_equal_scikit_survival(scans, tied):
    table = predictions("survival", scans, tied=tied)
    event, time = (table["label"] == "event").to_numpy(), table["time"].to_numpy()
    found = score(TASKS["survival"], table)
    expected = sksurv_metrics.concordance_index_censored(event, time, table["risk_score"])[0]
    assert found["test"]["c_index"] == pytest.approx(expected)
    times, free = kaplan_meier_estimator(event, time)
    np.testing.assert_allclose(survival.kaplan_meier(time, event)[1][1:], free)
    assert found["test"]["observed_risk"] == pytest.approx(1 - free[times <= 10][-1])


def test_the_c_index_within_sites_counts_only_their_own_pairs():
    table, counts = predictions("survival", tied=True), np.zeros(3)
    for _, own in table.groupby("site"):
        columns = own["label"] == "event", own["time"], own["risk_score"]
        counts += sksurv_metrics.concordance_index_censored(*columns)[1:4]
    within = score(TASKS["survival"], table)["within"]["test"]["c_index"]
    assert within == pytest.approx(counts @ [1, 0, 0.5] / counts.sum())


def test_the_brier_score_and_the_slope_are_weighted_for_censoring():
    table = predictions("survival")
    found = score(TASKS["survival"], table)["test"]
    outcomes = Surv.from_arrays(table["label"] == "event", table["time"])
    _, brier = sksurv_metrics.brier_score(outcomes, outcomes, 1 - table["risk"], [10])
    assert found["brier"] == pytest.approx(brier.item())
    known, case = survival.known_at_horizon(scorer_for(TASKS["survival"]).arrays(table)[0])
    logit = np.log(table[["risk"]] / (1 - table[["risk"]]))
    fit = LogisticRegression(C=np.inf, tol=1e-10).fit(logit, case, sample_weight=known)
    assert found["calibration_slope"] == pytest.approx(fit.coef_.item(), rel=1e-3)


def test_what_cannot_be_known_is_undefined():
    table = predictions("survival")
    nobody = score(TASKS["survival"], table.assign(label="censored"))
    assert nobody["test"]["c_index"] is None and nobody["within"]["p"] == 1
    early = table[table["time"] < 5]
    early.loc[early["time"].idxmax(), "label"] = "censored"
    assert score(TASKS["survival"], early)["test"]["brier"] is None
    constant = score(TASKS["regression"], predictions("regression").assign(label=0.1))
    assert constant["test"]["r2"] is None and constant["within"]["p"] == 1


@pytest.mark.parametrize("task", TASKS)
def test_knowing_the_site_is_rarely_called_skill(task):
    scorer, called = scorer_for(TASKS[task]), 0
    for seed in range(100):
        own = Predictions.of(scorer, predictions(task, 60, seed, skill=0))
        called += chance_p(scorer, estimate(scorer, own, "within")) < 0.05
    assert called <= 6  # 2.5 are expected


@pytest.mark.parametrize(
    ("task", "names"), [("regression", ["mae", "rmse", "r2"]), ("survival", ["c_index", "brier"])]
)
def test_intervals_hold_the_true_score(task, names):
    scorer = scorer_for(TASKS[task])
    true, held = scorer.scores(*scorer.arrays(predictions(task, 100_000))), []
    for seed in range(1, 101):
        found = estimate(scorer, Predictions.of(scorer, predictions(task, 60, seed)))
        held.append([found.interval(n)[0] <= true[n] <= found.interval(n)[1] for n in names])
    assert np.mean(held, axis=0).min() >= 0.9


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    ("scans", "tied", "close"), [(200, False, 1e-6), (200, True, 1e-6), (1500, False, 2e-3)]
)
def test_sums_over_sites_give_the_pooled_scores(task, scans, tied, close):
    table, training = predictions(task, scans, tied=tied), predictions(task, seed=1)
    sites = [(table[table["site"] == name], training[training["site"] == name]) for name in "0123"]

    def ask(step, given):
        parts = [summed.site_sums(step, given, TASKS[task], *site) for site in sites]
        return {name: sum(part[name] for part in parts) for name in parts[0]}

    found, pooled = summed.score(TASKS[task], ask), score(TASKS[task], table, training)
    assert found["test"] == pytest.approx({n: pooled["test"][n] for n in found["test"]}, abs=close)
    assert found["within"]["test"] == pytest.approx(pooled["within"]["test"])
    for name, (low, high) in found["intervals"].items():
        assert [low, high] == pytest.approx(pooled["intervals"][name], abs=0.2 * (high - low))
    error = "mae" if task == "regression" else "brier"
    assert found["site_baseline"][error] == pytest.approx(pooled["site_baseline"][error], abs=close)
