"""The batched sum of clipped gradients, against one backward pass for each person."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from fedad.config import load
from fedad.config.privacy import Privacy
from fedad.models.network import Network
from fedad.models.settings import ModelSettings
from fedad.privacy import layer_gradients
from fedad.privacy.gradients import PersonGradients
from fedad.privacy.layer_gradients import Factored, flatten

BASE = ["privacy.epsilon=1", "backbone.weights=none", "image_size=32"]
RESNET = ["backbone=resnet10t"]


def loss(outputs, targets):
    return functional.cross_entropy(outputs, targets, reduction="none")


def prepared(settings, samples):
    network = Network(ModelSettings.of(load([*BASE, *settings])), 3, 4).eval()
    for parameter in network.parameters():
        if not parameter.any():
            parameter.data.normal_(std=0.05)
    batch = {
        "image": torch.rand(samples, *network.settings.sample_shape),
        "table": torch.randn(samples, 4),
        "targets": torch.arange(samples) % 3,
    }
    return PersonGradients(network, loss, Privacy(1, clip=0.01, trunk_scale=0.5)), batch


def by_hand(gradients, batch, people):
    total, network = 0, gradients.network
    for own in torch.arange(len(batch["targets"])).chunk(people):
        part = {name: values[own] for name, values in batch.items()}
        network.zero_grad()
        loss(network(part), part["targets"]).mean().backward()
        found = [(n, p.grad) for n, p in network.named_parameters() if p.requires_grad]
        flat = torch.cat([flatten(g) * (0.5 if n.startswith("images") else 1) for n, g in found])
        total = total + flat * min(1, 0.00999 / flat.double().norm())
    return total


@pytest.mark.parametrize(
    "settings",
    [
        RESNET,
        [*RESNET, "backbone.lora=2", "backbone.both_polarities=true", "view=[axial,coronal]"],
        [
            *("backbone=multi_input", "backbone.networks=[resnet10t]", "backbone.freeze=stage4"),
            *("backbone.fusion=concat", "backbone.table.hidden=[5]"),
        ],
        ["backbone=test_vit", "backbone.lora=2"],
    ],
)
def test_both_ways_equal_a_backward_pass_per_person(settings):
    gradients, batch = prepared(settings, samples=6)
    assert gradients.can_batch(lambda: {name: values[:2] for name, values in batch.items()})
    together, alone = gradients.zeros(), gradients.zeros()
    gradients.add_together(together, batch, people=3)
    for first in range(0, 6, 2):
        singles = [{n: t[i : i + 1] for n, t in batch.items()} for i in (first, first + 1)]
        gradients.add_alone(alone, singles, samples=2)
    expected = by_hand(gradients, batch, people=3)
    for found in (together, alone):
        assert (found - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 1e38])
def test_a_person_whose_gradient_is_not_finite_adds_nothing(bad):
    gradients, batch = prepared([*RESNET, "backbone.freeze=stage3"], samples=3)
    batch["image"][2] = bad
    found = gradients.zeros()
    gradients.add_together(found, batch, people=3)
    expected = by_hand(gradients, {name: values[:2] for name, values in batch.items()}, people=2)
    assert (found - expected).norm() < 2e-3 * expected.norm()


def test_a_network_that_mixes_or_has_unknown_layers_is_not_batched():
    gradients, batch = prepared([*RESNET, "backbone.lora=1"], samples=2)
    trunk = gradients.network.trunks["resnet10t"].network
    trunk.layer4.register_forward_hook(lambda layer, inputs, output: output + output.flip(0))
    assert not gradients.can_batch(lambda: batch)
    gradients, batch = prepared(["backbone=test_vit"], samples=2)  # whose tokens train
    assert not gradients.can_batch(lambda: batch)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv3d(2, 3, 3, stride=2, padding=1), (2, 5, 6, 7)),
        (nn.Conv2d(8, 16, (3, 2), dilation=2, padding=(2, 0)), (8, 2, 3)),
        (nn.GroupNorm(2, 4), (4, 3, 3)),
        (nn.LayerNorm(4), (3, 4)),
    ],
)
def test_each_kind_of_layer(layer, shape):
    inputs = torch.randn(4, *shape)
    outputs = torch.randn_like(layer(inputs))
    for parameter, found in layer_gradients.of_layer(layer, inputs, outputs, people=2, views=1):
        own = [
            torch.autograd.grad(layer(inputs[p]), parameter, outputs[p])[0]
            for p in ([0, 1], [2, 3])
        ]
        expected = torch.stack([flatten(gradient) for gradient in own])
        close = {"rtol": 1e-4, "atol": 1e-4}
        torch.testing.assert_close(found.squared_norms(), expected.square().sum(dim=1), **close)
        torch.testing.assert_close(
            found.weighted_sum(torch.ones(2), True), expected.sum(0), **close
        )


def test_rounding_never_hides_what_remains_of_scans_that_nearly_cancel():
    first, gradient = 1e6 * torch.randn(50, 1, 64), torch.randn(50, 1, 8)
    inputs = torch.cat([first, first + 10], dim=1)
    outputs = torch.cat([gradient, -gradient], dim=1)
    exact = (outputs.double().mT @ inputs.double()).square().sum(dim=(1, 2))
    assert (Factored(inputs, outputs).squared_norms() >= exact).all()
