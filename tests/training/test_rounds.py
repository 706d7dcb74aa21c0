import copy
import gc
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from fedad.config import load
from fedad.errors import ConfigError, RunError
from fedad.training import batches
from fedad.training.aggregator import Aggregator
from fedad.training.driver import client_seeds
from fedad.training.optimizer import learning_rates, lr_factor
from fedad.training.recipe import Recipe
from fedad.training.settings import BatchSettings

METHODS = ["fedavg", "fedavgm", "fedprox", "fednova", "fedyogi", "fedadam", "scaffold", "fedbn"]


@pytest.mark.parametrize(
    "backbone", ["resnet18", "resnet50", "densenet169", "hybrid", "multi_input", "mlp"]
)
def test_every_aggregator_trains_every_backbone_split_and_unsplit(make_loop, backbone):
    for split in ("none",) if backbone == "mlp" else ("none", "stage2"):
        for name in METHODS:
            loop = make_loop(
                *(f"backbone={backbone}", f"split={split}", f"agg={name}", "oversample=false"),
                *("fraction=0.5", "lr=1e-4", "weight_decay=0"),
                rows=6,
            )
            start = loop.start()
            state = loop.advance(start)
            for side in (loop.model.client, loop.model.server):
                for key in list(side.parameters)[-1:]:
                    assert not torch.equal(state.weights[key], start.weights[key]), (name, key)
            assert {k: t.dtype for k, t in state.weights.items()} == {
                k: t.dtype for k, t in start.weights.items()
            }


@pytest.mark.parametrize("method", [("agg=fedprox", "agg.mu=0"), ("agg=fedavgm", "agg.beta=0")])
def test_neutral_settings_equal_fedavg(train, device, method):
    common = (device, "batch_size=4")
    expected = train(*common, rows=6).weights
    assert_close(train(*common, *method, rows=6).weights, expected, rtol=0, atol=0)


def test_fedavgm_keeps_variances_positive(make_loop):
    loop = make_loop("agg=fedavgm", "agg.server_lr=10", "batch_size=2", rows=4)
    state = loop.start()
    for _ in range(8):
        state = loop.advance(state)
        assert all(t.min() > 0 for k, t in state.weights.items() if k.endswith("running_var"))
    assert all(math.isfinite(row["val_loss"]) for row in state.history)


def test_statistics_reach_the_global_model_and_frozen_stages_never_change(make_loop):
    loop = make_loop("backbone.freeze=stem", rows=4)
    before = {k: t.clone() for k, t in loop.model.network.state_dict().items()}
    state = loop.advance(loop.start())
    after, stem = loop.model.network.state_dict(), "images.resnet18.network."
    for name in ("conv1.weight", "bn1.weight", "bn1.running_mean"):
        assert torch.equal(after[stem + name], before[stem + name])
    for name in ("layer1.0.bn1.running_mean", "layer4.0.bn1.running_var"):
        assert not torch.equal(state.weights[stem + name], before[stem + name])


def test_statistics_are_those_of_the_round_and_not_of_the_starting_weights(make_loop):
    settings = ("backbone=mlp", "optimizer=adam", "backbone.table.batch_norm=true", "clients=1")
    loop = make_loop(*settings, rows=5)
    seen = []
    loop.model.network.table[1].register_forward_pre_hook(lambda _, x: seen.append(x[0].detach()))
    start = loop.start()
    start.weights["table.1.running_mean"].fill_(3.0)
    weights = loop.advance(start).weights
    assert_close(weights["table.1.running_mean"], seen[0].mean(0), atol=1e-5, rtol=0)
    assert_close(weights["table.1.running_var"], seen[0].var(0), atol=1e-5, rtol=0)


def test_fedbn_clients_start_from_their_own_norms(make_loop):
    loop = make_loop("agg=fedbn", rows=4)
    first, name = loop.advance(loop.start()), "images.resnet18.network.layer3.0.bn2.weight"
    own, client = loop.backend.personal_models(), loop.backend.site.client
    starts, train = [], client.train
    client.train = lambda *given: starts.append(loop.model.state[name].clone()) or train(*given)
    loop.advance(first)
    assert_close(starts, [own[client][name] for client in loop.backend.clients], rtol=0, atol=0)
    assert not torch.equal(*starts)


@pytest.mark.parametrize("rows", [1, 5])
def test_a_lone_sample_trains(train, device, rows):
    state = train(device, "batch_size=4", "oversample=false", "rounds=1", rows=rows)
    assert math.isfinite(state.history[0]["train_loss"])


def test_the_same_seed_gives_the_same_model_whatever_ran_before(train, device):
    first = train(device, "batch_size=2", rows=6)
    torch.manual_seed(123)
    assert_close(train(device, "batch_size=2", rows=6).weights, first.weights, rtol=0, atol=0)
    assert train(device, "seed=1", rows=6).history[0]["val_loss"] != first.history[0]["val_loss"]


def test_memory_mapped_pictures_train_the_same_model(train, device, monkeypatch):
    resident = train(device, "preprocess.slices=2", rows=4)
    monkeypatch.setattr(batches, "_resident_limit", lambda device: 0)
    mapped = train(device, "preprocess.slices=2", rows=4)
    assert_close(mapped.weights, resident.weights, rtol=0, atol=0)


def test_live_tensors_do_not_grow_with_rounds_or_clients(make_loop):
    def alive():
        gc.collect()
        return sum(type(o) is torch.Tensor for o in gc.get_objects())

    counts = []
    for clients in (2, 12):
        loop = make_loop("backbone=mlp", f"clients={clients}", "agg=fedavgm")
        state, client = loop.start(), loop.backend.site.client
        loop.backend.site.stacks.capacity = 0  # as for a large model
        train, turns = client.train, []

        def counted(*arguments, train=train, turns=turns, clients=clients):
            # As the last client of rounds 2 and 6 begins, when the others' updates would be held.
            turns.append(None)
            if len(turns) in (2 * clients, 6 * clients):
                counts.append(alive())
            return train(*arguments)

        client.train = counted
        for _ in range(6):
            state = loop.advance(state)
        del loop, state, client, train, counted
    assert len(counts) == 4
    assert len(set(counts)) == 1


def test_a_fraction_of_the_clients_trains_each_round(make_loop):
    loop = make_loop("backbone=mlp", "clients=5", "fraction=0.4")
    site, chosen = loop.backend.site, {}
    train = site.client.train

    def spy(*arguments):
        number = site.learner.request.round
        chosen[number] = chosen.get(number, frozenset()) | {site.learner.client}
        return train(*arguments)

    site.client.train = spy
    state = loop.start()
    for _ in range(6):
        state = loop.advance(state)
    assert {len(clients) for clients in chosen.values()} == {2}
    assert len(set(chosen.values())) > 1


def test_patience_counts_rounds_since_the_best(make_loop):
    loop = make_loop("backbone=mlp", "rounds=20", "patience=2")
    losses = iter([0.9, 1.0, 0.5, 0.5, 0.7, 0.1])
    loop.evaluate = lambda *_: {"loss": next(losses)}
    state = loop.start()
    while not loop.finished(state):
        state = loop.advance(state)
    assert (state.round, state.best_round) == (5, 3)


def test_a_diverged_loss_fails_clearly(train):
    with pytest.raises(RunError, match=r"diverged.*round \d"):
        train("backbone=mlp", "optimizer=sgd", "lr=1e9", "clip=null", "local_epochs=9", "rounds=5")


@pytest.mark.parametrize("u_shaped", [False, True])
def test_fp16_overflow_skips_the_step_on_both_sides(make_loop, device, u_shaped):
    settings = (device, "precision=fp16", f"u_shaped={u_shaped}", "clients=1", "oversample=false")
    loop = make_loop(*settings, rows=2)
    start = replace(loop.start(), loss_scale=2.0**24)
    state = loop.advance(start)
    assert state.loss_scale == 2.0**23
    assert all(torch.equal(state.weights[k], start.weights[k]) for k in loop.model.parameters)


def test_fp16_with_a_scaled_loss_takes_the_step_of_fp32(make_loop, device):
    def step(precision):
        loop = make_loop(
            *(device, f"precision={precision}", "optimizer=sgd", "lr=0.01", "clip=null"),
            *("clients=1", "oversample=false", "image_size=64"),
            rows=4,
        )
        start = loop.start()
        weights = loop.advance(start).weights
        sides = (loop.model.client.parameters, loop.model.server.parameters)
        return [torch.cat([(weights[k] - start.weights[k]).flatten() for k in s]) for s in sides]

    for half, full in zip(step("fp16"), step("fp32"), strict=True):
        assert (half - full).norm() < 0.15 * full.norm()


def test_batches_are_balanced_and_come_from_the_clients_own_rows():
    labels = np.array([0] * 9 + [1] * 2 + [2] * 5)
    table, person = np.arange(16.0)[:, None], np.arange(16) // 2
    arrays = batches.Arrays(
        np.zeros(16, bool), table=table, targets=labels, person=person, strata=labels
    )
    store = batches.BatchLoader(arrays, torch.device("cpu"))
    drawn = list(store.training_batches(np.arange(11), BatchSettings(4, oversample=True), seed=0))
    assert torch.cat([b["targets"] for b in drawn]).bincount().tolist() == [9, 9]
    assert set(torch.cat([b["table"] for b in drawn]).flatten().tolist()) == set(range(11))
    assert all(torch.equal(b["person"], b["table"].flatten().long() // 2) for b in drawn)


def test_the_one_cycle_schedule_is_pytorchs():
    settings = Recipe.of(load(["lr=1", "table_lr=2"])).optimizer
    optimizer = torch.optim.SGD([torch.zeros(1)])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.0, total_steps=2000)
    for step in range(2000):
        if step % 200 == 100:
            factor = lr_factor("onecycle", step // 200 + 1, 10)
            rates = learning_rates(settings, ["head.w", "table.w"], factor)
            assert rates["head.w"] == pytest.approx(schedule.get_last_lr()[0], abs=3e-3)
            assert rates["table.w"] == 2 * rates["head.w"]
        optimizer.step()
        schedule.step()


@pytest.mark.parametrize("data", [[], ["data=covid_cxr", "data.root=."]])
@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_lr_reaches_a_model_that_is_only_a_table_branch(data, optimizer):
    config = load([*data, "backbone=mlp", f"optimizer={optimizer}", "lr=0.123"])
    assert set(learning_rates(Recipe.of(config).optimizer, ["head.w", "table.w"]).values()) == {
        0.123
    }


def test_the_cosine_schedule_is_pytorchs():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    for number in range(1, 11):
        assert lr_factor("cosine", number, 10) == pytest.approx(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()


@pytest.mark.parametrize(("kind", "momentum"), [("AdamW", 0), ("SGD", 0.9)])
def test_each_round_starts_a_fresh_optimizer_of_pytorchs(make_loop, kind, momentum):
    loop = make_loop(
        *("backbone=mlp", "clients=1", f"optimizer={kind.lower()}", f"momentum={momentum}"),
        *("lr=0.01", "weight_decay=0.1", "clip=null", "batch_size=4", "schedule=cosine"),
    )
    site, network = loop.backend.site, copy.deepcopy(loop.model.network)
    (rows,) = site.clients.values()
    for number, lr in ((1, 0.01), (2, 0.005)):
        options = {"momentum": momentum} if momentum else {}
        optimizer = getattr(torch.optim, kind)(
            network.parameters(), lr, weight_decay=0.1, **options
        )
        seed = client_seeds(0, number, 1)[0]
        for batch in site.client.loader.training_batches(rows.train, loop.recipe.batches, seed):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(network(batch), batch["targets"]).backward()
            optimizer.step()
    weights = loop.advance(loop.advance(loop.start())).weights
    assert_close(weights, dict(network.named_parameters()), rtol=1e-4, atol=1e-5)


def test_select_names_the_measure_that_picks_the_round(make_loop):
    for select, best in (("loss", 1), ("auc", 3)):
        loop = make_loop("backbone=mlp", "rounds=4", f"select={select}")
        scores = iter([(0.5, 0.6), (0.9, 0.8), (0.8, 0.8), (0.6, 0.7)])
        loop.evaluate = lambda *_, s=scores: dict(zip(("loss", "auc"), next(s), strict=True))
        state = loop.start()
        while not loop.finished(state):
            state = loop.advance(state)
        assert state.best_round == best


def test_a_new_method_needs_only_a_subclass(make_loop):
    class Stubborn(Aggregator):
        def server_update(self, mean, context):
            return context.weights, {}

    loop = make_loop("backbone=mlp", aggregator=Stubborn())
    start = loop.start()
    assert_close(loop.advance(start).weights, start.weights)


def test_a_method_that_forgets_a_parameter_is_told_which(make_loop):
    class Forgetful(Aggregator):
        def server_update(self, mean, context):
            return {name: t for name, t in mean.items() if name != "table.0.bias"}, {}

    loop = make_loop("backbone=mlp", "optimizer=adam", aggregator=Forgetful())
    with pytest.raises(ConfigError, match=r"Forgetful.*table\.0\.bias"):
        loop.advance(loop.start())


@pytest.mark.parametrize("split", ["none", "stage2"])
def test_the_users_loss_is_the_one_that_trains(make_loop, split):
    loop = make_loop(f"split={split}", "weight_decay=0", rows=4, loss=lambda x, y: 0 * x.sum() + 7)
    start = loop.start()
    state = loop.advance(start)
    assert state.history[0]["train_loss"] == 7
    assert all(torch.equal(state.weights[k], start.weights[k]) for k in loop.model.parameters)


def test_training_leaves_the_global_generator_as_it_was(make_loop):
    loop, before = make_loop("backbone=mlp"), torch.get_rng_state()
    loop.advance(loop.start())
    assert torch.equal(torch.get_rng_state(), before)
