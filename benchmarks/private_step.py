"""One private step of fedad against Opacus's, on the same network and trained layers.

    python -m benchmarks.private_step

A step is the forward pass, each person's clipping, the noise and SGD. Everybody has one scan, so
that Opacus's unit is the person too. Opacus gets its ordinary generator, while fedad's noise is
cryptographic. The inputs are random, and the frozen stages' outputs are cached for both.
"""

import argparse
import copy
import time
import warnings
from collections.abc import Callable
from statistics import median

import torch
from opacus import GradSampleModule
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from torch import nn
from torch.nn import functional

from fedad.config import load
from fedad.config.privacy import Privacy
from fedad.models.network import Network
from fedad.models.settings import ModelSettings
from fedad.models.tensors import Tensors, prefixed
from fedad.privacy import mechanism
from fedad.privacy.gradients import PersonGradients
from fedad.training.hardware import Hardware

Step = Callable[[], None]

# The settings, and the people in a step.
CASES = {
    "ResNet-50's head": (["backbone=resnet50", "backbone.freeze=stage4"], 256),
    "ResNet-18's last stage": (["backbone=resnet18", "backbone.freeze=stage3"], 32),
    "LoRA on ResNet-18's last two stages": (
        ["backbone=resnet18", "backbone.freeze=stage2", "backbone.lora=8"],
        32,
    ),
}
CLASSES, RATE = 3, 1e-6


def prepare(settings: list[str], people: int) -> tuple[Network, Tensors]:
    config = load([*settings, "privacy.epsilon=1", "backbone.weights=none"])
    network = Network(ModelSettings.of(config), CLASSES).run_on(torch.device("cpu"), torch.float32)
    network.eval()
    for parameter in network.parameters():
        if not parameter.any():
            parameter.data.normal_(std=0.01)
    batch, frozen = {"targets": torch.arange(people) % CLASSES}, config.backbone.frozen
    if frozen[-1] == "stage4":
        return network, batch | {"features": torch.rand(people, len(network.head.center))}
    images = {"image": torch.rand(people, *network.settings.sample_shape)}
    return network, batch | prefixed(
        f"{frozen[-1]}/", network.advance(network.enter(images), frozen)
    )


def sgd(network: nn.Module) -> torch.optim.SGD:
    return torch.optim.SGD([p for p in network.parameters() if p.requires_grad], lr=RATE)


def plain(network: Network, batch: Tensors) -> Step:
    optimizer = sgd(network)

    def step() -> None:
        optimizer.zero_grad()
        functional.cross_entropy(network(batch), batch["targets"]).backward()
        optimizer.step()

    return step


def ours(network: Network, batch: Tensors) -> Step:
    loss, people = nn.CrossEntropyLoss(reduction="none"), len(batch["targets"])
    gradients, optimizer = PersonGradients(network, loss, Privacy(1)), sgd(network)
    assert gradients.can_batch(lambda: {name: values[:2] for name, values in batch.items()})

    def step() -> None:
        total = gradients.zeros()
        gradients.add_together(total, batch, people)
        gradients.apply(mechanism.add_noise(total, 1.0, 1.0).div_(people))
        optimizer.step()

    return step


def opacus(network: Network, batch: Tensors, ghost: bool) -> Step:
    """With its hooks, or with its ghost clipping."""
    _freeze_batchnorm(network)
    terms = {"noise_multiplier": 1.0, "max_grad_norm": 1.0}
    terms["expected_batch_size"] = len(batch["targets"])
    loss: Callable = nn.CrossEntropyLoss()
    if ghost:
        module = GradSampleModuleFastGradientClipping(network, max_grad_norm=1.0, strict=False)
        optimizer = DPOptimizerFastGradientClipping(sgd(network), **terms)
        loss = DPLossFastGradientClipping(module, optimizer, loss)
    else:
        module = GradSampleModule(network, strict=False)
        optimizer = DPOptimizer(sgd(network), **terms)
    network.train()  # its hooks act only in training mode

    def step() -> None:
        optimizer.zero_grad()
        loss(module(batch), batch["targets"]).backward()
        optimizer.step()

    return step


def _freeze_batchnorm(network: nn.Module) -> None:
    """Opacus cannot train BatchNorm's scales, so it is spared them. fedad still trains them."""
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.requires_grad_(False).eval()
            layer.train = lambda mode=True, layer=layer: layer  # type: ignore[method-assign,misc]


def seconds(steps: list[Step], clock: Callable[[], float]) -> list[float]:
    """Each one's median. They take three turns each, so a slow spell falls on all alike."""
    times: list[list[float]] = [[] for _ in steps]
    for turn in range(1, 4):
        for step, own in zip(steps, times, strict=True):
            step()  # warms up
            while len(own) < turn or sum(own) < 0.2 * turn:
                started = clock()
                step()
                own.append(clock() - started)
    return [median(own) for own in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    clock = time.process_time if parser.parse_args().cpu_time else time.perf_counter
    warnings.simplefilter("ignore")
    Hardware(torch.device("cpu"), "fp32").tune()  # for Opacus too
    print("| Trained | People | Plain | fedad | Opacus, hooks | Opacus, ghost | Faster by |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, (settings, people) in CASES.items():
        network, batch = prepare(settings, people)
        builders = (plain, ours, lambda *a: opacus(*a, False), lambda *a: opacus(*a, True))
        times = seconds([build(copy.deepcopy(network), batch) for build in builders], clock)
        cells = " | ".join(f"{1000 * value:,.1f} ms" for value in times)
        print(f"| {name} | {people} | {cells} | {min(times[2:]) / times[1]:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
