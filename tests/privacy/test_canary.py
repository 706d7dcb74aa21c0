"""A lower bound on epsilon, by a server that attacks the real site with planted people.

Each canary has a table column of their own, and half of them train. The server sends the same
weights in every round, and reads each canary's presence off the summed updates of their column.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from fedad.data.dataset import load as load_dataset
from fedad.data.features import Number, TableEncoder
from fedad.models.network import Network
from fedad.models.split import SplitModel
from fedad.models.tensors import prefixed
from fedad.objectives import Classification
from fedad.privacy import PrivateSite, mechanism
from fedad.training import requests
from fedad.training.hardware import Hardware
from fedad.training.recipe import Recipe
from fedad.training.site import ClientRows

CANARIES, ROUNDS, EPSILON, DELTA = 1600, 3, 3.0, 1e-5


@pytest.fixture(scope="module")
def planted(study):
    names = [f"c{number}" for number in range(CANARIES)]
    rows = study.rows.iloc[np.arange(CANARIES) % 2].assign(subject=names, age=np.arange(CANARIES))
    rows = rows.drop(columns="image")
    config = study.config(
        f"rounds={ROUNDS}", "data.columns.image=null", "data.features=[age]", rows=rows
    )
    dataset = load_dataset(config)
    features = pd.DataFrame(1e3 * np.eye(CANARIES), columns=names)
    return config, replace(dataset, manifest=replace(dataset.manifest, features=features))


def attack(planted, folder):
    """The scores of the canaries who trained and of the others, and the site's plan."""
    config, dataset = planted
    recipe, objective = Recipe.of(config), Classification(dataset.manifest.classes)
    inside = np.arange(CANARIES) % 4 < 2
    clients = {"only": ClientRows(np.flatnonzero(inside))}
    site = PrivateSite(dataset, clients, recipe, Hardware.choose(config), folder)
    site.answer(requests.Describe(objective, {}), {})
    columns = tuple(Number(name, False, 0.0, 1.0) for name in dataset.manifest.features)
    model = SplitModel(Network(recipe.model, 2, CANARIES), "none")
    site.build(requests.Build(objective, TableEncoder(columns, None)), model, None)
    zeros = prefixed("weights/", {name: torch.zeros_like(t) for name, t in model.state.items()})
    moved = sum(
        site.answer(requests.Train(n, {"only": 0}, 1.0, None, 1, 1.0, ()), zeros)[
            "update/table.0.weight"
        ]
        for n in range(1, ROUNDS + 1)
    ).numpy()
    own = objective.targets(dataset.manifest)
    scores = moved[own, np.arange(CANARIES)] - moved[1 - own, np.arange(CANARIES)]
    return scores[inside], scores[~inside], site.plan


def lower_bound(inside, outside):
    """With 99.9 % confidence, from Clopper-Pearson bounds on both rates at ten thresholds."""
    everybody, risk = np.r_[inside, outside], 0.001 / 20
    thresholds = np.quantile(everybody, np.linspace(0.5, 0.98, 10))[:, None]
    caught, accused = (inside > thresholds).sum(axis=1), (outside > thresholds).sum(axis=1)
    true = np.nan_to_num(stats.beta.ppf(risk, caught, len(inside) - caught + 1))
    false = stats.beta.ppf(1 - risk, accused + 1, len(outside) - accused)
    return np.log((true - DELTA).clip(1e-9) / false).max()


def test_the_attack_stays_below_the_claim(planted, tmp_path):
    inside, outside, plan = attack(planted, tmp_path)
    assert 0 < lower_bound(inside, outside) < EPSILON
    # The attack is the best possible, so it also finds the very noise that was accounted for.
    separation = (inside.mean() - outside.mean()) / outside.std()
    planned = np.sqrt(ROUNDS) / plan.releases["gradients"].noise_multiplier
    assert separation == pytest.approx(planned, abs=0.25)


def test_without_noise_it_exceeds_the_claim(planted, tmp_path, monkeypatch):
    monkeypatch.setattr(mechanism, "add_noise", lambda exact, *_: exact.float())
    assert lower_bound(*attack(planted, tmp_path)[:2]) > EPSILON


def test_without_clipping_it_exceeds_the_claim(planted, tmp_path, monkeypatch):
    monkeypatch.setattr(mechanism, "clip_factors", lambda norms, _: torch.ones_like(norms))
    assert lower_bound(*attack(planted, tmp_path)[:2]) > EPSILON
