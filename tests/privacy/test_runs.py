"""Whole private runs: the accounting, secret noise, resuming, defaults and refusals."""

import numpy as np
import pandas as pd
import pytest
import torch
from msgspec.structs import replace
from scipy import stats

import fedad
from fedad import pipeline
from fedad.config import load
from fedad.data.dataset import load as load_dataset
from fedad.data.features import Hashed
from fedad.errors import ConfigError, RunError
from fedad.models import tensors
from fedad.objectives import Classification
from fedad.privacy import PrivateDriver, PrivateSite, mechanism, scaling
from fedad.privacy.accounting import Plan
from fedad.results.summary import describe
from fedad.simulation import Simulation
from fedad.training import requests
from fedad.training.recipe import Recipe


def weights(run):
    return tensors.read(run.path / "model.safetensors")[0]


@pytest.mark.parametrize(("epsilon", "delta"), [(0.05, 1e-5), (1, 1e-5), (8, 1e-9)])
def test_the_plan_agrees_with_the_closed_form_for_gaussians(epsilon, delta):
    """Balle and Wang 2018, Theorem 8."""
    config = load(["backbone=multi_input", f"privacy.epsilon={epsilon}", f"privacy.delta={delta}"])
    plan = Plan.of(Recipe.of(config), Classification(("a", "b")))
    assert 0.99 * epsilon < plan.epsilon() <= epsilon
    for role in ("train", "val", "test"):
        own = [r for r in plan.releases.values() if r.role == role]
        mu = np.sqrt(sum(release.steps / release.noise_multiplier**2 for release in own))
        tails = stats.norm.cdf([mu / 2 - epsilon / mu, -mu / 2 - epsilon / mu])
        assert 0.7 * delta < tails[0] - np.exp(epsilon) * tails[1] <= delta


def test_every_step_taken_is_accounted_for_and_samples_are_poisson(study, monkeypatch):
    sample, add_noise, sizes, noises = mechanism.poisson_sample, mechanism.add_noise, [], []

    def sampled(count, rate):
        chosen = sample(count, rate)
        sizes.append(len(chosen) / count)
        return chosen

    def noised(exact, bound, noise_multiplier):
        noises.append(noise_multiplier)
        return add_noise(exact, bound, noise_multiplier)

    monkeypatch.setattr(mechanism, "poisson_sample", sampled)
    monkeypatch.setattr(mechanism, "add_noise", noised)
    settings = ["privacy.sample_rate=0.1", "local_epochs=2", "rounds=3", "setting=centralized"]
    privacy = study.train(*settings).result["privacy"]
    releases = privacy["releases"]
    assert len(sizes) == releases["gradients"]["steps"] == 60
    assert np.mean(sizes) == pytest.approx(0.1, abs=0.04)
    assert len(set(sizes)) > 2
    planned = [r["noise_multiplier"] for r in releases.values() for _ in range(r["steps"])]
    assert (
        not pd.Series(noises)
        .value_counts()
        .sub(pd.Series(planned).value_counts(), fill_value=0)
        .gt(0)
        .any()
    )
    assert 2.95 < privacy["epsilon"] <= 3


def test_noise_is_normal_and_follows_no_seed():
    def draw():
        torch.manual_seed(0)
        return mechanism.add_noise(torch.zeros(100_000), 2.0, 3.0).numpy()

    first, second = draw(), draw()
    assert stats.kstest(first / 6, "norm").pvalue > 1e-7
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.02


def test_the_same_settings_and_seed_give_other_noise(study):
    first, second = (weights(study.train())["table.0.weight"] for _ in range(2))
    assert not torch.isclose(first[:, :2], second[:, :2]).any()


@pytest.mark.parametrize("agg", ["fedavg", "scaffold"])
def test_a_resumed_run_does_not_spend_twice(study, monkeypatch, agg):
    """The server dies having seen round 3, which its last checkpoint lacks."""
    add_noise, validate, drawn, seen = mechanism.add_noise, PrivateDriver._validate, [], []

    def noised(exact, bound, noise_multiplier):
        drawn.append(noise_multiplier)
        return add_noise(exact, bound, noise_multiplier)

    def dying(driver, state, number):
        seen.append(state.weights)
        if len(seen) == 3:
            raise KeyboardInterrupt
        return validate(driver, state, number)

    monkeypatch.setattr(mechanism, "add_noise", noised)
    monkeypatch.setattr(PrivateDriver, "_validate", dying)
    config = study.config("rounds=4", f"agg={agg}")
    with pytest.raises(KeyboardInterrupt):
        pipeline.run(config)
    run = pipeline.run(config)
    torch.testing.assert_close(seen[2], seen[3], rtol=0, atol=0)
    releases = run.result["privacy"]["releases"]
    for name in ("count", "table-kinds", "gradients"):
        assert drawn.count(releases[name]["noise_multiplier"]) == 2 * releases[name]["steps"]
    assert not list(run.path.rglob("released"))


def test_a_site_answers_nothing_beyond_its_plan(study):
    config = study.config()
    simulation, recipe = Simulation(config, load_dataset(config)), Recipe.of(config)
    _, backend = next(simulation.backends(recipe, simulation.hardware()))
    driver = PrivateDriver(recipe, simulation.objective, backend, simulation.hardware())
    start = driver.start()
    state = driver.advance(driver.advance(start))
    driver.evaluate("test", state.weights, 2)
    exact = requests.DescribeSpread([0.0]), requests.DescribeFeatures(), requests.CountPeople()
    for request in exact:
        with pytest.raises(RunError, match="does not answer"):
            backend.total(request, {})
    with pytest.raises(RunError, match="does not cover gradients, step 3"):
        driver.advance(state)
    with pytest.raises(RunError, match="does not cover table-search, step 21"):
        backend.total(requests.Measure("table-search", 20, {"age": 1.0}), {})
    with pytest.raises(RunError, match="is spent"):
        backend.total(requests.Measure("table-kinds", 0, {"age": 1.0}), {})
    with pytest.raises(RunError, match="is spent"):
        driver.evaluate("test", start.weights, 2)
    # Nor can the same folder be reopened under a larger plan, or with other roles.
    site = backend.site
    for other in (replace(config, rounds=9), replace(config, seed=1)):
        own = load_dataset(other), site.clients, Recipe.of(other), site.hardware, site.folder
        with pytest.raises(RunError, match="is spent"):
            PrivateSite(*own).answer(requests.Describe(simulation.objective, {}), {})


def test_raising_rounds_does_not_continue_a_private_run(study, capsys):
    config = study.config("schedule=constant")
    shorter = pipeline.run(config)
    pipeline.run(replace(config, rounds=3))
    assert "Continuing" not in "".join(capsys.readouterr())
    assert not (shorter.path / "last_round").exists()


def test_batchnorm_keeps_its_statistics_while_its_stage_trains(study):
    stored = weights(study.train("backbone.freeze=stage3", "rounds=1", images=True))
    statistics = {n: t for n, t in stored.items() if "layer4" in n and "running_" in n}
    assert statistics
    for name, values in statistics.items():
        assert torch.allclose(values, torch.tensor(float(name.endswith("var"))), atol=1e-6)


def test_a_network_with_batch_statistics_is_refused(study):
    network = torch.nn.Sequential(
        torch.nn.Conv2d(1, 4, 3),
        torch.nn.BatchNorm2d(4, track_running_stats=False),
        torch.nn.ReLU(),
    )
    data = study.config().data
    with pytest.raises(ConfigError, match="depends on the others in its batch"):
        fedad.train(
            *("data=table", f"data.table={data.table}", "privacy.epsilon=1", "image_size=32"),
            backbone=network,
            output_dir=str(study.root / "custom"),
        )


@pytest.mark.parametrize(
    "typed",
    [
        "split=stage2",
        "oversample=true",
        "agg=fedbn",
        "backbone.dropout=0.5",
        "precision=bf16",
        "setting=isolated",
        "recalibrate=true",
        "backbone.table.batch_norm=true backbone.table.hidden=[4] backbone=mlp",
    ],
)
def test_what_cannot_be_covered_is_refused_by_name(typed):
    with pytest.raises(ConfigError, match=f"cannot cover .*{typed.partition('=')[0]}"):
        load(["privacy.epsilon=3", *typed.split()])


def test_epsilon_brings_its_settings_but_typed_ones_win():
    plain = load(["privacy.epsilon=3"])
    assert (plain.split, plain.backbone.freeze, plain.optimizer) == ("none", "stage4", "sgd")
    typed = load(["privacy.epsilon=3", "backbone.lora=4", "lr=0.02", "rounds=7"])
    assert (typed.backbone.frozen, typed.lr, typed.rounds) == (("stem",), 0.02, 7)
    with pytest.raises(ConfigError, match=r"without privacy\.epsilon"):
        load(["privacy.delta=1e-6"])


@pytest.mark.parametrize("agg", ["fedavg", "ridge"])
def test_it_learns_from_columns_of_any_scale_and_not_from_random_labels(study, agg):
    random, people = np.random.default_rng(1), 1500
    z, sex = random.normal(size=(2, people)), random.choice(["F", "M"], people)
    rows = pd.DataFrame({"subject": range(people), "site": "one", "smoker": 0, "sex": sex})
    rows = rows.assign(age=5e6 + 1e5 * z[0], dose=-2e-4 + 1e-4 * z[1])
    truth = np.where(z.sum(axis=0) + 2 * (sex == "F") > 1, "ill", "well")
    settings = ["data.columns.image=null", "rounds=30", f"agg={agg}"]
    result = study.train(*settings, rows=rows.assign(label=truth)).result
    assert result["test"]["auc"] > 0.95
    released = result["privacy"]
    assert released["test"]["auc"] == pytest.approx(result["test"]["auc"], abs=0.15)
    assert 0 < released["test_noise"]["auc"] < 0.06
    shuffled = study.train(*settings, rows=rows.assign(label=random.permutation(truth)))
    assert shuffled.result["test"]["auc"] == pytest.approx(0.5, abs=0.14)


def test_scaling_finds_centres_and_spreads_through_outliers_gaps_and_zeros():
    random = np.random.default_rng(0)
    centres, spreads = np.array([7.4, -300, 0, 2e6, 1e-3]), np.array([0.06, 40, 5, 1e6, 2e-4])
    values = random.normal(centres, spreads, (1000, 5))
    values[:10], values[600:, 1] = 1e30, np.nan
    flag, inflated = random.random(1000) < 0.2, random.normal(50, 5, 1000) * (np.arange(1000) % 2)
    values = np.c_[values, flag, inflated]

    def ask(question, step, thresholds):
        own, at = values[:, list(thresholds)], np.array(list(thresholds.values()))
        rows = scaling.kind_rows(own) if question == "kinds" else scaling.search_rows(own, at)
        assert np.linalg.norm(rows, axis=1).max() <= 1 + 1e-9
        return random.normal(rows.mean(axis=0), 0.01), 0.01

    found, widths, has_gaps = scaling.estimate(7, ask)
    centres, spreads = np.r_[centres, 0.2, 25], np.r_[spreads, 0.5, 25]
    assert np.abs((found - centres) / spreads).max() < 0.5
    assert np.abs(np.log(widths / spreads)).max() < np.log(1.6)
    assert has_gaps.tolist() == [False, True, *[False] * 5]


def test_a_hashed_category_reads_the_same_in_any_company():
    feature = Hashed("sex")
    codes = feature.encode(pd.Series(["F", "M", None, "F"]), None)[0]
    assert np.linalg.norm(codes, axis=1) == pytest.approx([1, 1, 0, 1])
    assert np.array_equal(codes[1], feature.encode(pd.Series(["M"]), None)[0][0])
    assert abs(codes[0] @ codes[1]) < 0.6


def test_the_summary_and_the_report_state_the_guarantee(study, tmp_path):
    table = f"data.table={study.config().data.table}"
    common = ["data=table", table, "data.features=[age,sex]", "backbone=mlp", "rounds=2"]
    for epsilon in ("null", 1, 3):
        run = fedad.train(*common, f"privacy.epsilon={epsilon}", output_dir=str(tmp_path))
    fedad.report(tmp_path)
    page = (tmp_path / "report" / "report.html").read_text()
    for text in (describe(run), page):
        for words in ("each person", "delta 1e-05", "Public", "Folds, seeds", "cohort.csv"):
            assert words in text
    assert "epsilon 1 or 3" in page
    assert list((tmp_path / "report").rglob("privacy.png"))
    assert len(fedad.predict(run.path, study.config().data.table)) == len(study.rows)
