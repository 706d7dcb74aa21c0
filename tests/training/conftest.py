import pytest
import torch

from fedad.config import load
from fedad.data import dataset as datasets
from fedad.training import aggregators
from fedad.training.hardware import Hardware
from fedad.training.rounds import Loop
from fedad.training.simulation import Share, Simulation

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
    def make(*overrides, edit=lambda dataset: dataset, rows=None):
        config = load(merged(*SMALL, *overrides))
        dataset = edit(datasets.load(config))
        indices = dataset.cohort.indices
        shares = {
            client: Share(indices("train", client)[:rows], indices("val", client))
            for client in dataset.cohort.clients
        }
        method, hardware = aggregators.choose(config), Hardware.choose(config)
        hardware.tune()
        simulation = Simulation(config, dataset, shares, method, hardware)
        return Loop(config, method, simulation.model, simulation)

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
