from dataclasses import replace

import pytest
import torch

from fedad.config import load
from fedad.data import dataset as datasets
from fedad.objectives import Classification
from fedad.training.driver import Driver
from fedad.training.hardware import Hardware
from fedad.training.local_backend import LocalBackend
from fedad.training.recipe import Recipe
from fedad.training.site import ClientRows, Site

SMALL = (
    "backbone=resnet18",
    "backbone.weights=none",
    "data.people=24",
    "image_size=32",
    "clients=2",
    "batch_size=16",
    "rounds=2",
    "device=cpu",
    "precision=fp32",
)


def merged(*overrides):
    return list({override.partition("=")[0]: override for override in overrides}.values())


@pytest.fixture
def small(tmp_path):
    """The overrides of a run that takes a moment."""
    return lambda *overrides: merged(*SMALL, f"output_dir={tmp_path}", *overrides)


@pytest.fixture(scope="session")
def make_loop():
    def make(*overrides, edit=lambda dataset: dataset, rows=None, **parts):
        config = load(merged(*SMALL, *overrides))
        dataset = edit(datasets.load(config))
        indices = dataset.cohort.indices
        clients = {
            client: ClientRows(indices("train", client)[:rows], indices("val", client))
            for client in dataset.cohort.clients
        }
        recipe, hardware = replace(Recipe.of(config), **parts), Hardware.choose(config)
        hardware.tune()
        backend = LocalBackend(Site(dataset, clients, recipe, hardware, cache_dir=config.cache_dir))
        return Driver(recipe, Classification(dataset.manifest.classes), backend, hardware)

    return make


@pytest.fixture(scope="session")
def train(make_loop):
    """The state after all the rounds, with no run folder."""

    def run(*overrides, **options):
        loop = make_loop(*overrides, **options)
        state = loop.start()
        while not loop.finished(state):
            state = loop.advance(state)
        return state

    return run


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    return f"device={request.param}"
