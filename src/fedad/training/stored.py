"""The trained models in a run's folder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from fedad.config import Config
from fedad.data.features import TableEncoder
from fedad.errors import ConfigError, DataError
from fedad.models import tensors
from fedad.models.network import Network
from fedad.models.tensors import Tensors

_GLOBAL = "model.safetensors"


@dataclass(frozen=True)
class Trained:
    network: Network
    classes: tuple[str, ...]
    encoder: TableEncoder | None


def save(
    folder: Path,
    models: Mapping[str | None, Tensors],
    clients: Sequence[str],
    classes: Sequence[str],
    encoder: TableEncoder | None,
) -> None:
    """Store models by their client, None being the global one.

    Beside a global model, a client's holds only the tensors that differ. Its file is numbered,
    since a client's name is the user's text and may be no file name.
    """
    for client, weights in models.items():
        name = _GLOBAL if client is None else f"clients/{clients.index(client) + 1}.safetensors"
        details = {"classes": classes, "table": msgspec.to_builtins(encoder), "client": client}
        tensors.write(folder / name, weights, details)


def load(folder: Path, config: Config, client: str | None = None) -> Trained:
    """The global model or, where clients have their own, the named client's. On the CPU."""
    weights: Tensors = {}
    details: dict[str, Any] = {}
    if (folder / _GLOBAL).exists():
        weights, details = tensors.read(folder / _GLOBAL)
    if client is not None or not weights:
        own, details = tensors.read(_find(folder, client))
        weights |= own
    foreign = DataError(f"The model in {folder} is not the one that its config.yaml describes.")
    if "classes" not in details:
        raise foreign
    encoder = msgspec.convert(details["table"], TableEncoder | None)
    network = Network(blank(config), len(details["classes"]), encoder.width if encoder else 0)
    if _shapes(weights) != _shapes(network.state_dict()):
        raise foreign
    network.load_state_dict(weights)
    return Trained(network.eval(), tuple(details["classes"]), encoder)


def blank(config: Config) -> Config:
    """For a network that is about to be filled, so its starting weights need not be at hand."""
    frozen = config.backbone.frozen[-1] if config.backbone.frozen else "none"
    backbone = msgspec.structs.replace(config.backbone, weights="none", freeze=frozen)
    return msgspec.structs.replace(config, backbone=backbone)


def _shapes(weights: Tensors) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in weights.items()}


def _find(folder: Path, client: str | None) -> Path:
    paths = sorted((folder / "clients").glob("[0-9]*.safetensors"))
    owners = {tensors.read(path)[1]["client"]: path for path in paths}
    if client in owners:
        return owners[client]
    if owners:
        raise ConfigError(f"{folder} has a model per client: name one of {', '.join(owners)}")
    if client is None:
        raise DataError(f"{folder} holds no trained model: is it a finished run?")
    raise ConfigError(f"{folder} has one model for all clients, and none of {client}'s own")
