"""Clients that train together end where they would one by one."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from fedad.models.dropout import Dropout
from fedad.training import aggregators, stacked
from fedad.training.sampler import Sampler
from fedad.training.settings import BatchSettings

UNEVEN = ("backbone=mlp", "data.people=150", "clients=12", "partition=dirichlet", "batch_size=8")
FROZEN = ("backbone=multi_input", "backbone.freeze=stage4", "augment.enabled=false", "split=none")


def assert_same_either_way(make_loop, *settings, **options):
    states, calls = [], []
    for capacity in (5, 0):
        loop = make_loop(*settings, **options)
        stacks = loop.backend.site.stacks
        assert stacks.capacity >= capacity
        stacks.capacity, train = capacity, stacks.train
        stacks.train = lambda *given, train=train: calls.append(given) or train(*given)
        state = loop.start()
        for _ in range(3):
            state = loop.advance(state)
        states.append((state, loop.backend.site.learner.states.by_client))
    (together, own), (alone, expected) = states
    assert calls
    assert_close(together.weights, alone.weights, rtol=1e-4, atol=1e-5)
    assert_close(own, expected, rtol=1e-3, atol=1e-4)
    for column in ("train_loss", "val_loss", "bytes_sent"):
        values = [[row[column] for row in state.history] for state in (together, alone)]
        assert values[0] == pytest.approx(values[1], rel=1e-5)


@pytest.mark.parametrize("name", [name for name in aggregators.BY_NAME if name != "ridge"])
def test_every_aggregator_with_uneven_clients(make_loop, device, name):
    settings = (f"agg={name}", "fraction=0.8", "local_epochs=2", "backbone.table.dropout=0.3")
    settings += ("optimizer=sgd" if name in ("fednova", "scaffold") else "optimizer=adam",)
    settings += ("oversample=true",)
    assert_same_either_way(make_loop, device, *UNEVEN, *settings)


@pytest.mark.parametrize("name", ["fedavg", "fedbn", "scaffold"])
def test_batch_norm_never_sees_padding(make_loop, device, name):
    settings = ("backbone.table.batch_norm=true", "optimizer=sgd", "oversample=false", "lr=0.01")
    settings += (f"agg={name}", "partition=iid", "fraction=0.7", "batch_size=5")
    assert_same_either_way(make_loop, device, *UNEVEN, *settings, rows=14)


def test_frozen_features_with_slices_and_missing_images(make_loop, device):
    def strip(dataset):
        rows, cohort = dataset.manifest.rows.copy(), dataset.cohort
        rows.loc[
            cohort.rows["client"].isin(cohort.clients[:3]) | (rows.index % 4 == 0), "image"
        ] = ""
        return replace(dataset, manifest=replace(dataset.manifest, rows=rows))

    settings = (
        "clients=8",
        "data.people=40",
        "preprocess.slices=2",
        "optimizer=sgd",
        "table_lr=0.1",
    )
    assert_same_either_way(make_loop, device, *FROZEN, *settings, "momentum=0.5", edit=strip)


def test_a_loss_that_mixes_samples(make_loop):
    def worst(outputs, targets):
        return torch.nn.functional.cross_entropy(outputs, targets, reduction="none").max()

    assert_same_either_way(make_loop, *UNEVEN, "oversample=false", rows=5, loss=worst)


def test_a_users_client_hooks_are_not_stacked_unasked(make_loop):
    class Normalised(aggregators.FedProx):
        def correct(self, grads, weights, reference):
            for grad in grads.values():
                grad /= grad.norm()

    assert make_loop(*UNEVEN, aggregator=Normalised(0.1)).backend.site.stacks.capacity == 0
    assert make_loop(*UNEVEN).backend.site.stacks.capacity > stacked.FEWEST_CLIENTS


@pytest.mark.parametrize("seed", range(6))
def test_a_client_draws_the_same_batches_alone_and_among_others(seed):
    from imblearn.over_sampling import RandomOverSampler

    random = np.random.default_rng(seed)
    strata, has_image = random.choice(3, 200, p=[0.6, 0.3, 0.1]), random.random(200) < 0.7
    clients = np.split(random.permutation(200), [1, 3, 12, 45, 110])
    settings, slices = BatchSettings(8, 1 + seed % 2, oversample=True), 1 + seed % 3
    seeds = random.integers(2**62, size=6)
    together = Sampler(clients, settings, has_image, strata, slices).draw(np.arange(6), seeds)
    for i, rows in enumerate(clients):
        alone = Sampler([rows], settings, has_image, strata, slices).draw(np.array([0]), seeds[[i]])
        sizes = alone.sizes[0]
        assert together.sizes[i].tolist()[: len(sizes)] == sizes.tolist()
        assert together.sizes[i].sum() == sizes.sum()
        assert sizes.min() >= 2
        drawn, pictures, again = (
            np.concatenate([values[step, :size] for step, size in enumerate(sizes)])
            for values in (alone.rows[0], alone.pictures[0], together.pictures[i])
        )
        assert pictures.tolist() == again.tolist()
        assert set(drawn) == set(rows)
        assert set(pictures // slices) <= set(
            rows[has_image[rows]] if has_image[rows].any() else rows
        )
        if len(set(strata[rows])) > 1:
            _, balanced = RandomOverSampler().fit_resample(rows[:, None], strata[rows])
            repeats = slices * settings.local_epochs
            assert Counter(strata[drawn]) == Counter(balanced.repeat(repeats))


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_drops_each_unit_independently(rate):
    dropout = Dropout(rate, 40)
    first, second = (dropout(torch.ones(20_000, 40)) for _ in range(2))
    assert first.mean(dim=0).tolist() == pytest.approx([1] * 40, abs=0.04)
    assert (first == 0).float().mean() == pytest.approx(rate, abs=0.003)
    # Among units, between neighbouring samples, and between calls.
    correlations = torch.cat([first, first.roll(1, 0), second], dim=1).T.corrcoef()
    assert (correlations - torch.eye(120)).abs().max() < 0.04


@pytest.mark.parametrize("name", [name for name in aggregators.BY_NAME if name != "ridge"])
def test_clients_with_different_inputs(make_loop, name):
    many = ("data.people=100", "clients=12", "local_epochs=2", "fraction=0.9", f"agg={name}")
    clients = [f"client-{number:02}" for number in range(1, 13)]
    lacking = f"withhold=[image={'|'.join(clients[:4])},table={'|'.join(clients[4:8])}]"
    small = ("backbone.pool=[stem]", "view=[axial,coronal]", "backbone.table.batch_norm=true")
    assert_same_either_way(make_loop, *FROZEN, *small, *many, lacking, "oversample=false", rows=6)
