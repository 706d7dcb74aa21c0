from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import softmax
from sklearn.linear_model import Ridge
from sklearn.metrics import log_loss, roc_auc_score

import fedad
from fedad.config import load
from fedad.data import dataset as datasets
from fedad.errors import ConfigError
from fedad.objectives import Classification
from fedad.training import requests, ridge, ridge_sums, sums
from fedad.training.driver import Driver
from fedad.training.hardware import Hardware
from fedad.training.local_backend import LocalBackend
from fedad.training.recipe import Recipe
from fedad.training.site import ClientRows, Site

IMAGES = ("backbone=resnet18", "backbone.weights=none", "data.people=40", "image_size=32")
BOTH = ("backbone=multi_input", *IMAGES[1:], "backbone.table.pieces=3")


class Sites(LocalBackend):
    """A site for each client, whose answers are added up as across a network."""

    def __init__(self, whole, sites):
        super().__init__(whole)
        self.sites = sites

    def build(self, request, model):
        super().build(request, model)
        for site in self.sites:
            site.build(request, model, self.server)

    def total(self, request, tensors):
        if not isinstance(request, requests.RidgeRequest):
            return super().total(request, tensors)
        total = sums.RunningSum()
        for site in self.sites:
            total.add(site.answer(request, tensors))
        return total.result()


class Raw(Classification, frozen=True):
    """Leaves the scores as they are, as scikit-learn does."""

    def calibrate(self, moments):
        return np.eye(self.width), moments.target_mean


def fitted(
    *overrides, parts=1, objective=Classification, edit=lambda dataset: dataset, by_site=False
):
    """The fit's site, its outputs for every sample, and its row of the history."""
    config = load(["agg=ridge", "device=cpu", "precision=fp32", *overrides])
    dataset = edit(datasets.load(config))
    recipe, hardware = Recipe.of(config), Hardware.choose(config)
    train, val = dataset.cohort.indices("train"), dataset.cohort.indices("val")
    person = dataset.manifest.rows["subject"].factorize()[0]
    owner = np.random.default_rng(parts).geometric(0.3, len(person))[person[train]] % parts
    if by_site:
        owner = dataset.manifest.rows["site"].factorize()[0][train]
        parts = owner.max() + 1

    def site(rows):
        clients = {"a": ClientRows(rows, val)}
        return Site(dataset, clients, recipe, hardware, cache_dir=config.cache_dir)

    backend = Sites(site(train), [site(train[owner == part][::-1]) for part in range(parts)])
    driver = Driver(recipe, objective(dataset.manifest.classes), backend, hardware)
    state = driver.advance(driver.start())
    assert driver.finished(state)
    batches = backend.site.client.loader.inference_batches(np.arange(len(person)))
    with torch.no_grad():
        outputs = torch.cat([driver.model.network(batch) for batch in batches])
    return backend.site, outputs.double().numpy(), state.history[0]


def table_run(tmp_path, x, y, subjects=None):
    names = [f"x{i}" for i in range(x.shape[1])]
    table = pd.DataFrame(x, columns=names).assign(label=[f"c{k}" for k in y])
    table["subject"] = [f"p{i}" for i in (range(len(y)) if subjects is None else subjects)]
    table.to_csv(tmp_path / "table.csv", index=False)
    source = ("data=table", f"data.table={tmp_path / 'table.csv'}", "data.columns.image=null")
    return (*source, "backbone=mlp", f"data.features=[{','.join(names)}]")


def gaussian(people, shares, distance, seed=0, width=8):
    random = np.random.default_rng(seed)
    y = random.choice(len(shares), people, p=shares)
    return random.normal(size=(people, width)) + distance * np.eye(width)[y], y


def person_weights(site, balance):
    rows = site.dataset.manifest.rows.iloc[site.training_rows]
    weights = 1 / rows.groupby("subject")["label"].transform("size")
    if balance:
        by_class = weights.groupby(rows["label"]).transform("sum")
        weights *= weights.sum() / rows["label"].nunique() / by_class
    return weights.to_numpy()


@pytest.mark.parametrize("settings", [IMAGES, BOTH, (*BOTH, "agg.dimensions=12")])
def test_the_fit_is_the_same_however_people_are_divided(settings):
    _, pooled, chosen = fitted(*settings)
    for parts in (2, 7, 30):
        _, divided, row = fitted(*settings, parts=parts)
        np.testing.assert_allclose(divided, pooled, atol=1e-4)
        assert row["penalty_image"] == pytest.approx(chosen["penalty_image"])


@pytest.mark.parametrize("balance", [False, True])
@pytest.mark.parametrize("dimensions", [1024, 300])  # 512 features as they are, and through a basis
def test_the_fit_is_scikit_learns_with_each_person_counting_once(balance, dimensions, monkeypatch):
    monkeypatch.setattr(ridge_sums, "_CHUNK_VALUES", 7 * 3 * 512)
    settings = ("agg.penalty=30", f"agg.dimensions={dimensions}", f"oversample={balance}")
    site, outputs, _ = fitted(*IMAGES, *settings, "preprocess.slices=3", parts=3, objective=Raw)
    head, train = site.model.network.head, site.training_rows
    assert site.dataset.manifest.rows["subject"].iloc[train].duplicated().any()
    x = (site.inputs.features.astype(float) - head.center.numpy()) / head.scale.numpy()
    y = np.eye(3)[site.inputs.targets[train]].repeat(3, axis=0)
    weights = person_weights(site, balance).repeat(3) / 3
    expected = Ridge(30).fit(x[train].reshape(-1, 512), y, weights).predict(x.reshape(-1, 512))
    np.testing.assert_allclose(outputs, expected, atol=1e-4)


def shifted_sites(tmp_path, width=8):
    """Sites whose share of the second class rises with the last input, which says nothing else."""
    random = np.random.default_rng(0)
    site = random.integers(3, size=300)
    y = (random.random(300) < 0.15 + 0.35 * site).astype(int)
    x = random.normal(size=(300, width))
    x[:, 0] += y
    x[:, -1] += 3 * site
    source = table_run(tmp_path, x, y)
    table = pd.read_csv(tmp_path / "table.csv").copy().assign(site=[f"s{k}" for k in site])
    table.to_csv(tmp_path / "table.csv", index=False)
    return (*source, "data.columns.site=site", "partition=site")


@pytest.mark.parametrize(("width", "dimensions"), [(8, 1024), (230, 220)])  # also through a basis
def test_within_site_is_scikit_learns_fit_around_each_sites_means(tmp_path, width, dimensions):
    settings = ("agg.within_site=true", "agg.penalty=30", f"agg.dimensions={dimensions}")
    source = shifted_sites(tmp_path, width)
    site, outputs, _ = fitted(*source, *settings, objective=Raw)
    _, divided, _ = fitted(*source, *settings, objective=Raw, by_site=True)
    train, weights = site.training_rows, person_weights(site, True)
    rows = site.dataset.manifest.rows.iloc[train]
    x, y = site.inputs.arrays.table.astype(float), np.eye(2)[site.inputs.targets[train]]
    z = np.hstack([x[train], y])
    mean = np.average(z, axis=0, weights=weights)
    folds = np.array([ridge_sums.fold_of(subject, 0) for subject in rows["subject"]])
    for own in rows.groupby(["site", folds]).indices.values():
        z[own] -= np.average(z[own], axis=0, weights=weights[own])
    model = Ridge(30).fit(z[:, :-2], z[:, -2:], weights)
    np.testing.assert_allclose(outputs, model.predict(x - mean[:-2]) + mean[-2:], atol=1e-4)
    np.testing.assert_allclose(divided, outputs, atol=1e-4)


def test_within_site_ignores_what_only_tells_the_sites_apart(tmp_path):
    def reliance(*settings):
        site = fitted(*shifted_sites(tmp_path), *settings)[0]
        weights = site.model.network.table[-1].weight[1].abs()
        return weights[-1] / weights[0]

    assert reliance() > 0.6 > 0.3 > reliance("agg.within_site=true")


@pytest.mark.parametrize(
    ("setting", "remedy"),
    [("partition=iid", "partition=site"), ("privacy.epsilon=1", "within_site=false")],
)
def test_within_site_is_refused_where_it_cannot_hold(tmp_path, setting, remedy):
    source = shifted_sites(tmp_path)[:-1]
    with pytest.raises(ConfigError, match=remedy):
        Recipe.of(load([*source, "agg=ridge", "agg.within_site=true", setting]))


def test_people_without_an_image_are_fitted_as_the_network_sees_them():
    def hide(dataset):
        rows = dataset.manifest.rows
        rows = rows.assign(image=rows["image"].where(rows.index % 4 > 0, ""))
        return replace(dataset, manifest=replace(dataset.manifest, rows=rows))

    site, outputs, _ = fitted(*BOTH, "agg.penalty=9", "oversample=false", objective=Raw, edit=hide)
    network, arrays, train = site.model.network, site.inputs.arrays, site.training_rows
    has = arrays.has_image[:, None]
    image = (site.inputs.features[:, 0] - network.head.center.numpy()) / network.head.scale.numpy()
    x = np.hstack([image * has, has, network.table[0](torch.tensor(arrays.table))], dtype=float)
    model = Ridge(9).fit(x[train], np.eye(3)[arrays.targets[train]], person_weights(site, False))
    np.testing.assert_allclose(outputs, model.predict(x), atol=1e-4)


def test_the_penalty_is_the_one_that_cross_validation_by_person_chooses(tmp_path):
    x, y = gaussian(120, [0.5, 0.5], 0.8, width=30)
    site, _, row = fitted(*table_run(tmp_path, x, y), "oversample=false", parts=4)
    train = site.training_rows
    x, y = site.inputs.arrays.table[train].astype(float), np.eye(2)[site.inputs.targets[train]]
    subjects = site.dataset.manifest.rows["subject"].iloc[train]
    folds = np.array([ridge_sums.fold_of(subject, 0) for subject in subjects])

    def error(alpha):
        scores = np.zeros_like(y)
        for held in (folds == fold for fold in range(5)):
            model = Ridge(alpha * np.mean(~held)).fit(x[~held], y[~held])
            scores[held] = model.predict(x[held]) - y[~held].mean(axis=0)
        return np.square(y - y.mean(axis=0) - scores).sum()

    best = min(
        (strength * x.var(axis=0).sum() * len(x) for strength in ridge._STRENGTHS), key=error
    )
    assert row["penalty_table"] == pytest.approx(best)


@pytest.mark.parametrize("shares", [[0.85, 0.15], [0.6, 0.3, 0.1]])
@pytest.mark.parametrize("distance", [0.5, 2.0])
@pytest.mark.parametrize("balance", [False, True])
def test_probabilities_are_nearly_the_true_ones(tmp_path, shares, distance, balance):
    x, y = gaussian(3000, shares, distance)
    _, outputs, _ = fitted(*table_run(tmp_path, x, y), f"oversample={balance}")
    prior = 0 if balance else np.log(shares)
    true = softmax(distance * x[:, : len(shares)] + prior, axis=1)
    weights = 1 / np.array(shares)[y] if balance else None
    found, least = (log_loss(y, p, sample_weight=weights) for p in (softmax(outputs, 1), true))
    assert found < least + 0.02


@pytest.mark.parametrize("seed", range(3))
def test_random_labels_give_no_confidence_even_with_repeated_scans(tmp_path, seed):
    x, y = gaussian(200, [0.5, 0.5], 0, seed, width=100)
    source = table_run(tmp_path, x.repeat(4, axis=0), y.repeat(4), np.arange(200).repeat(4))
    site, outputs, _ = fitted(*source, f"seed={seed}")
    unseen = np.setdiff1d(np.arange(800), site.training_rows)
    p, y = softmax(outputs[unseen], axis=1)[:, 1], site.inputs.targets[unseen]
    assert log_loss(y, p) < np.log(2) + 0.06
    assert abs(roc_auc_score(y, p) - 0.5) < 0.2


def test_only_training_people_shape_the_fit(tmp_path):
    x, y = gaussian(100, [0.5, 0.5], 1)

    def scramble(dataset):
        features = dataset.manifest.features.copy()
        features.iloc[np.flatnonzero(dataset.cohort.rows["role"] != "train")] *= -5
        return replace(dataset, manifest=replace(dataset.manifest, features=features))

    site, before, _ = fitted(*table_run(tmp_path, x, y))
    _, after, _ = fitted(*table_run(tmp_path, x, y), edit=scramble)
    np.testing.assert_array_equal(before[site.training_rows], after[site.training_rows])


@pytest.mark.parametrize("people", [1, 2, 3])
def test_a_client_of_very_few_people_is_never_certain(tmp_path, people):
    x, y = gaussian(60, [0.4, 0.3, 0.3], 9)

    def few(dataset):
        rows = dataset.cohort.rows.copy()
        rows.loc[rows.index[rows["role"] == "train"][people:], "role"] = "test"
        return replace(dataset, cohort=replace(dataset.cohort, rows=rows))

    site, outputs, _ = fitted(*table_run(tmp_path, x, y), edit=few)
    assert softmax(outputs[site.training_rows], axis=1).max() < 0.95


def test_every_setting_trains_in_one_round_and_pooling_changes_nothing(tmp_path):
    common = ("agg=ridge", *BOTH, "rounds=5", f"output_dir={tmp_path}")
    federated, pooled, isolated = (
        fedad.train(*common, f"setting={name}") for name in ("federated", "centralized", "isolated")
    )
    assert list(federated.history["round"]) == [1]
    assert list(isolated.history["round"]) == [1, 1, 1]
    one, other = (run.predictions.filter(like="p_") for run in (federated, pooled))
    np.testing.assert_allclose(one, other, atol=1e-5)


@pytest.mark.parametrize(
    ("wrong", "remedy"),
    [
        ("augment.enabled=true", "augment.enabled=false"),
        ("split=stage2", "split=none"),
        ("fraction=0.5", "fraction=1"),
        ("weighting=uniform", "weighting=size"),
        ("backbone.fusion=concat", "backbone.fusion=sum"),
        ("backbone.table.hidden=[5]", r"hidden=\[\]"),
    ],
)
def test_what_has_no_closed_form_is_refused(wrong, remedy):
    with pytest.raises(ConfigError, match=f"agg=ridge .*{remedy}"):
        Recipe.of(load(["agg=ridge", *BOTH, wrong]))
