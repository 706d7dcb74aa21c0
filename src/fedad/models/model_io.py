"""Saving and loading the trained models in a run's folder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedad.errors import ConfigError, DataError
from fedad.models import tensors
from fedad.models.network import Network
from fedad.models.settings import ModelSettings
from fedad.models.tensors import Tensors

_GLOBAL = "model.safetensors"


@dataclass(frozen=True)
class StoredModel:
    network: Network
    details: dict[str, Any]  # as given to `save`


def save(
    folder: Path,
    network: Network,
    models: Mapping[str | None, Tensors],
    clients: Sequence[str],
    details: Mapping[str, Any],
) -> None:
    """Store the trained tensors of each model in `models`, whose key None is the global one.

    Whatever else `load` needs is taken from `network`. Beside a global model, a client's holds
    only the tensors that differ. `details` is any JSON, such as the classes.
    """
    sizes = {"outputs": network.outputs, "table_width": network.table_width}
    for client, trained in models.items():
        # Numbered, since a client's name is the user's text and may not be a valid file name.
        name = _GLOBAL if client is None else f"clients/{clients.index(client) + 1}.safetensors"
        rest = network.state_dict() if client is None or None not in models else {}
        tensors.write(folder / name, rest | trained, {**details, **sizes, "client": client})


def load(folder: Path, settings: ModelSettings, client: str | None = None) -> StoredModel:
    """The global model or, where clients have their own, the named client's. On the CPU."""
    weights: Tensors = {}
    details: dict[str, Any] = {}
    if (folder / _GLOBAL).exists():
        weights, details = tensors.read(folder / _GLOBAL)
    if client is not None or not weights:
        own, details = tensors.read(_find(folder, client))
        weights |= own
    foreign = DataError(f"The model in {folder} is not the one that its config.yaml describes.")
    if "classes" not in details and "outputs" not in details:
        raise foreign
    if "outputs" not in details:
        details |= _sizes_of_format_1(weights, details, settings)
    network = Network(settings, details["outputs"], details["table_width"], pretrained=False)
    if _shapes(weights) != _shapes(network.state_dict()):
        raise foreign
    network.load_state_dict(weights)
    return StoredModel(network.eval(), details)


def _sizes_of_format_1(
    weights: Tensors, details: dict[str, Any], settings: ModelSettings
) -> dict[str, int]:
    pieces = settings.backbone.table.pieces
    first = weights.get("table.1.weight" if pieces > 1 else "table.0.weight")
    width = 0 if first is None else first.shape[-1] // pieces
    return {"outputs": len(details["classes"]), "table_width": width}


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
