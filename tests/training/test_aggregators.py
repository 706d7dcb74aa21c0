"""Two clients with shares 1/4 and 3/4, two weights, one variance and one counter."""

from dataclasses import dataclass, field, replace

import pytest
import torch

from fedad.config import load
from fedad.errors import ConfigError
from fedad.models.split import Side
from fedad.models.tensors import prefixed
from fedad.training import aggregators as methods
from fedad.training import sums
from fedad.training.aggregator import ClientContext, ServerContext
from fedad.training.driver import combine
from fedad.training.hardware import Hardware
from fedad.training.learner import Learner
from fedad.training.recipe import Recipe
from fedad.training.requests import Train
from fedad.training.settings import OptimizerSettings


def model(w, variance=1.0, count=0):
    return {"w": torch.tensor(w), "var": torch.tensor([variance]), "count": torch.tensor(count)}


@dataclass(frozen=True)
class Trained:
    client: str
    share: float
    weights: dict
    steps: int


@dataclass(frozen=True)
class Between:
    weights: dict
    server_state: dict = field(default_factory=dict)
    client_states: dict = field(default_factory=dict)


START = Between(model([1.0, 2.0]))
A = Trained("a", 0.25, model([5.0, 2.0], 0.2, 2), steps=2)
B = Trained("b", 0.75, model([1.0, -2.0], 0.6, 6), steps=4)
# Their mean is [2, -1], a change of [1, -3].


def after(method, now, *clients):
    """A round of the real learner and server, in which local training ends at given weights."""
    side = Side({}, {"w": torch.zeros(2, requires_grad=True)}, model([0.0, 0.0]))
    settings, hardware = OptimizerSettings("sgd", 0.5), Hardware(torch.device("cpu"), "fp32")
    learner = Learner(side, frozenset({"var", "count"}), method, settings, hardware)
    learner.states.by_client = dict(now.client_states)
    context = ServerContext({"w": now.weights["w"]}, now.server_state)
    request = Train(1, {"a": 0, "b": 0}, 1.0, None, 2, 1.0, ())
    sent = prefixed("weights/", now.weights) | prefixed("broadcast/", method.broadcast(context))
    learner.open(request, sent)
    for client in clients:
        learner.begin(client.client)
        for name, tensor in client.weights.items():
            side.state[name].copy_(tensor)
        learner.end(client.steps, client.share)
    total = learner.close() | sums.from_numbers({"share": sum(c.share for c in clients)})
    return Between(*combine(method, context, total, now.weights), learner.states.by_client)


def near(tensor, values):
    assert tensor.tolist() == pytest.approx(values, rel=1e-5)


def test_fedavg_weights_by_share():
    near(after(methods.FedAvg(), START, A, B).weights["w"], [2, -1])


def test_shares_are_renormalised_over_the_clients_present():
    near(after(methods.FedAvg(), START, A).weights["w"], [5, 2])


def test_fedavgm_over_two_rounds():
    method = methods.FedAvgM(beta=0.9, server_lr=1.0)
    first = after(method, START, A, B)
    near(first.weights["w"], [1.1, 1.7])
    # The change is [0.9, -2.7], so v = 0.9 * [0.1, -0.3] + 0.1 * [0.9, -2.7].
    near(after(method, first, A, B).weights["w"], [1.28, 1.16])


def test_fedavgm_is_undamped_at_the_matching_server_rate():
    near(after(methods.FedAvgM(beta=0.9, server_lr=10.0), START, A, B).weights["w"], [2, -1])


def test_fedprox_adds_the_gradient_of_its_penalty():
    grads = {"w": torch.tensor([1.0, 1.0])}
    methods.FedProx(mu=0.1).correct(grads, A.weights, START.weights)
    near(grads["w"], [1.4, 1.0])


def test_fedadam_over_two_rounds():
    method = methods.FedAdam(server_lr=1.0, beta1=0.5, beta2=0.5, tau=1.0)
    first = after(method, START, A, B)  # m = [0.5, -1.5], v = [1, 5]
    near(first.weights["w"], [1.25, 2 - 1.5 / (5**0.5 + 1)])
    still = replace(A, weights=first.weights)  # m and v halve
    moves = [0.25 / (0.5**0.5 + 1), -0.75 / (2.5**0.5 + 1)]
    near(after(method, first, still).weights["w"] - first.weights["w"], moves)


def test_fedyogi_over_two_rounds():
    method = methods.FedYogi(server_lr=1.0, beta1=0.5, beta2=0.5, tau=2.0)
    first = after(method, START, A, B)  # v = 4 - 0.5 * 1 and 4 + 0.5 * 9
    moves = [0.5 / (3.5**0.5 + 2), -1.5 / (8.5**0.5 + 2)]
    near(first.weights["w"] - START.weights["w"], moves)
    still = replace(A, weights=first.weights)  # m halves and v stays
    near(after(method, first, still).weights["w"] - first.weights["w"], [m / 2 for m in moves])


def test_fednova_normalises_by_steps():
    # 3.5 steps of 1/4 * [2, 0] + 3/4 * [0, -1].
    near(after(methods.FedNova(), START, A, B).weights["w"], [2.75, -0.625])


def test_scaffold_over_a_full_and_a_partial_round():
    method = methods.Scaffold(server_lr=0.5)
    first = after(method, START, A, B)
    near(first.weights["w"], [1.5, 0.5])
    near(first.client_states["a"]["w"], [-4, 0])
    near(first.client_states["b"]["w"], [0, 2])
    near(first.server_state["w"], [-1, 1.5])
    context = ClientContext(first.weights, {"w": 0.5}, first.server_state, first.client_states["a"])
    near(method.reference(context)["w"], [3, 1.5])

    second = after(method, first, A)  # c_a = [-3.5, -1.5] - [3, 1.5]
    near(second.client_states["a"]["w"], [-6.5, -3])
    near(second.client_states["b"]["w"], [0, 2])
    near(second.server_state["w"], [-1.625, 0.75])


def test_fedbn_leaves_each_client_its_own_norms():
    method = methods.FedBN()
    first = after(method, START, A, B)
    near(first.weights["w"], [2, -1])
    assert set(method.personal(first.client_states["a"])) == {"var", "count"}
    near(first.client_states["a"]["var"], [0.2])
    near(first.client_states["b"]["var"], [0.6])


@pytest.mark.parametrize(
    "name", ["fedavg", "fedavgm", "fedprox", "fednova", "fedyogi", "fedadam", "scaffold", "fedbn"]
)
def test_statistics_are_plainly_averaged_and_types_are_kept(name):
    method = Recipe.of(load([f"agg={name}"])).aggregator
    now = START
    for _ in range(20):
        now = after(method, now, A, B)
    near(now.weights["var"], [0.5])
    assert now.weights["count"].dtype == torch.int64
    assert now.weights["count"] == 5
    near(START.weights["w"], [1, 2])


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        (["agg=fednova", "optimizer=adam"], "optimizer=sgd"),
        (["agg=scaffold", "optimizer=adam"], "optimizer=sgd"),
        (["agg=fednova", "momentum=0.9"], "momentum=0"),
        (["agg=scaffold", "clip=1"], "clip=null"),
        (["agg=fedavgm", "agg.beta=1"], "agg.beta"),
    ],
)
def test_mismatches_are_refused(overrides, key):
    with pytest.raises(ConfigError, match=key):
        Recipe.of(load(overrides))
