from pathlib import Path

import pytest
import torch

from fedad.config import load
from fedad.models.network import Network
from fedad.models.settings import ModelSettings


@pytest.fixture(autouse=True)
def own_networks(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)


@pytest.fixture(scope="session")
def build():
    """A network by timm's name or by its import path, with random weights unless told."""

    def network(name, *overrides, outputs=2):
        own = name.startswith(("own_networks.", "monai."))
        chosen = f"backbone._target_={name}" if own else f"backbone={name}"
        given = {text.partition("=")[0] for text in overrides}
        usual = {"backbone.weights": "none", "backbone.dropout": 0, "image_size": 64}
        config = load([chosen, *overrides], {k: v for k, v in usual.items() if k not in given})
        built = Network(ModelSettings.of(config), outputs, table_width=3)
        return built.run_on(torch.device("cpu"), torch.float32)

    return network
