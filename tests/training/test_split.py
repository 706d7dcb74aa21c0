import copy
from itertools import pairwise

import pytest
import torch
from torch.testing import assert_close

from fedad.config import STAGES
from fedad.models.tensors import size_in_bytes
from fedad.training.codec import ActivationCodec
from fedad.training.driver import client_seeds


def same(one, other):
    assert_close(one.weights, other.weights, rtol=0, atol=0)
    assert [r["val_loss"] for r in one.history] == [r["val_loss"] for r in other.history]


@pytest.mark.parametrize(
    "backbone", ["resnet18", "resnet50", "densenet169", "hybrid", "multi_input"]
)
def test_split_equals_unsplit_at_every_cut(train, device, backbone):
    common = (device, f"backbone={backbone}", "clip=null", "rounds=1", "batch_size=2")
    common += ("oversample=false", "agg=fedprox", "fraction=0.5")
    whole = train(*common, "split=none", rows=4)
    for cut in STAGES:
        same(train(*common, f"split={cut}", rows=4), whole)


@pytest.mark.parametrize(
    "variant",
    [
        ("split=stage1", "u_shaped=true"),
        ("split=stage4", "u_shaped=true"),
        ("split=stage3", "backbone.pool=[stage2,stage3,stage4]", "backbone.both_polarities=true"),
        ("split=stem", "backbone.freeze=stage1"),
        ("split=stage2", "backbone.freeze=stage4", "u_shaped=true"),
        ("split=stage2", "agg=scaffold"),
        ("split=stage2", "precision=bf16"),
    ],
    ids=" ".join,
)
def test_variants_equal_unsplit_too(train, device, variant):
    common = (device, "backbone=multi_input", "clip=null", *variant)
    same(train(*common, rows=4), train(*common, "split=none", "u_shaped=false", rows=4))


@pytest.mark.parametrize(
    ("split", "kind"), [("none", "SGD"), ("stage2", "SGD"), ("stage2", "Adam")]
)
def test_a_round_equals_a_plain_pytorch_loop(make_loop, split, kind):
    """The proximal term is in the loss, and each side clips its own gradients."""
    lr = {"SGD": 0.01, "Adam": 1e-4}[kind]
    loop = make_loop(
        *("clients=1", "agg=fedprox", "agg.mu=50", "augment.enabled=false", "backbone.dropout=0"),
        *(f"split={split}", "batch_size=4", f"optimizer={kind.lower()}", f"lr={lr}"),
        *("weight_decay=0.01", "image_size=64", "oversample=false"),
        rows=8,
    )
    site, start = loop.backend.site, loop.start()
    network = copy.deepcopy(loop.model.network)
    named = dict(network.named_parameters())
    sides = [[named[k] for k in side.parameters] for side in (loop.model.client, loop.model.server)]
    optimizer = getattr(torch.optim, kind)(network.parameters(), lr=lr, weight_decay=0.01)
    (share,) = site.clients.values()
    store, seed = site.client.loader, client_seeds(0, 1, 1)[0]
    for batch in store.training_batches(share.train, loop.recipe.batches, seed):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(network(batch), batch["targets"])
        penalty = sum((named[k] - start.weights[k]).square().sum() for k in named)
        (loss + 50 / 2 * penalty).backward()
        for side in filter(None, sides):
            torch.nn.utils.clip_grad_norm_(side, 1.0)
        optimizer.step()

    weights = loop.advance(start).weights
    error = sum((weights[k] - named[k]).square().sum() for k in named).sqrt()
    moved = sum((start.weights[k] - named[k]).square().sum() for k in named).sqrt()
    assert error < 1e-3 * moved


def crossings(loop):
    """Every tensor that reaches the server half in a round."""
    server, seen = loop.backend.server, []

    def spy(method):
        def call(packet, *rest):
            seen.append((dict(packet), rest))
            return method(packet, *rest)

        return call

    for name in ("learn", "forward", "backward", "infer"):
        setattr(server, name, spy(getattr(server, name)))
    return seen, loop.advance(loop.start())


def test_only_activations_and_labels_go_up_and_their_bytes_are_counted(make_loop):
    loop = make_loop("backbone=multi_input", "clients=1", "oversample=false", rows=6)
    seen, state = crossings(loop)
    assert {name for packet, _ in seen for name in packet} == {"resnet18", "embedding"}
    assert not any(t.requires_grad and t.grad_fn for packet, _ in seen for t in packet.values())
    (row,) = state.history
    activations = 6 * (128 * 4 * 4 + 10) * 4
    assert (row["bytes_cut_up"], row["bytes_cut_down"]) == (activations + 6 * 8, activations)
    assert row["bytes_model"] == 2 * size_in_bytes(loop.model.client.state)
    assert row["bytes_sent"] == 2 * activations + 6 * 8 + row["bytes_model"]


def test_u_shaped_keeps_labels_and_the_table_at_the_client(make_loop):
    seen, _ = crossings(make_loop("backbone=multi_input", "u_shaped=true", rows=4))
    assert {name for packet, _ in seen for name in packet} == {"resnet18", "features"}
    extras = [value for _, rest in seen for value in rest if isinstance(value, torch.Tensor)]
    assert extras
    assert all(value.ndim == 0 for value in extras)  # the loss scale


def test_no_gradient_comes_back_to_a_frozen_client(train):
    (row,) = train("split=stem", "backbone.freeze=stem", "rounds=1", rows=4).history
    assert row["bytes_cut_down"] == row["bytes_model"] == 0


@pytest.mark.parametrize("seed", range(5))
def test_quantisation_is_within_half_a_step_of_each_sample(seed):
    random = torch.Generator().manual_seed(seed)
    maps = torch.randn(3, 4, 5, 5, generator=random)
    maps *= torch.tensor([1e-6, 1.0, 0.0]).view(3, 1, 1, 1)
    wire = ActivationCodec(quantize=True, dtype=torch.float32)
    packet = wire.pack({"maps": maps})
    assert size_in_bytes(packet) == maps.numel() + 3 * 8
    for restored, sample in zip(wire.unpack(packet)["maps"], maps, strict=True):
        assert (restored - sample).abs().max() <= (sample.max() - sample.min()) / 509


def test_quantised_training_sends_a_quarter_and_stays_close(train, device):
    plain, small = (train(device, f"quantize={q}", "rounds=1").history[0] for q in (False, True))
    assert small["bytes_cut_up"] == pytest.approx(plain["bytes_cut_up"] / 4, rel=0.02)
    assert small["train_loss"] == pytest.approx(plain["train_loss"], rel=0.05)


def test_v2_passes_one_server_half_on_in_a_seeded_order(make_loop):
    loop = make_loop("splitfed=v2", "clients=3", rows=4)
    site, name = loop.backend.site, "head.image.1.weight"
    train_client, turns = site.client.train, []

    def spy(*arguments):
        before = loop.model.state[name].clone()
        update = train_client(*arguments)
        turns.append((site.learner.client, before, loop.model.state[name].clone()))
        return update

    site.client.train = spy
    state = loop.start()
    for _ in range(3):
        state = loop.advance(state)
    for (_, _, left), (_, found, _) in pairwise(turns):
        assert torch.equal(left, found)
    assert torch.equal(state.weights[name], turns[-1][2])
    orders = [[client for client, _, _ in turns[i : i + 3]] for i in (0, 3, 6)]
    assert all(sorted(order) == list(site.clients) for order in orders)
    assert len(set(map(tuple, orders))) > 1
    loop.advance(loop.start())
    assert [client for client, _, _ in turns[9:]] == orders[0]


def test_v2_equals_v1_for_one_client_only(train, device):
    v1, v2 = (train(device, "clients=1", f"splitfed={v}", rows=4) for v in ("v1", "v2"))
    same(v1, v2)
    v1, v2 = (train(device, f"splitfed={v}", rows=4) for v in ("v1", "v2"))
    assert v1.history[-1]["val_loss"] != v2.history[-1]["val_loss"]
