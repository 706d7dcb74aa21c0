"""Saving and loading the trained models in a run's folder."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fedad.errors import ConfigError, DataError, FedadError
from fedad.models import tensors, weights
from fedad.models.network import Network
from fedad.models.settings import ModelSettings
from fedad.models.tensors import Tensors
from fedad.models.vertical import party_tensors

_GLOBAL = "model.safetensors"
_BRANCHES = ("image-branch.safetensors", "table-branch.safetensors")
_INLINE_BYTES = 100_000  # a frozen stem is too small to be worth a reference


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
    self_contained: bool = False,
) -> None:
    """Store the trained tensors of each model in `models`, whose key None is the global one.

    Beside a global model, a client's holds only the tensors that differ. `details` is any JSON,
    such as the classes. Unless `self_contained`, large frozen layers are only referred to.
    """
    frozen = _frozen_layers(network)
    details = {**details, "outputs": network.outputs, "table_width": network.table_width}
    if self_contained or tensors.size_in_bytes(frozen) <= _INLINE_BYTES:
        frozen = {}
    else:
        details["frozen"] = _refer_to(frozen, network, folder)
    rest = {name: tensor for name, tensor in tensors.of(network).items() if name not in frozen}
    for client, trained in models.items():
        name = _GLOBAL if client is None else _client_file(client, clients)
        whole = rest | trained if client is None or None not in models else trained
        tensors.write(folder / name, whole, details | {"client": client})


def save_personal(
    folder: Path,
    network: Network,
    client: str,
    own: Tensors,
    clients: Sequence[str],
    details: Mapping[str, Any],
) -> None:
    """Store a client's file as `save` would beside a self-contained global model."""
    sizes = {"outputs": network.outputs, "table_width": network.table_width}
    tensors.write(
        folder / _client_file(client, clients), own, {**details, **sizes, "client": client}
    )


def save_branch(
    folder: Path, network: Network, details: Mapping[str, Any], *, clinic: bool
) -> None:
    """Store one vertical party's layers. `load` joins the two files, if both are in one run."""
    sizes = {"outputs": network.outputs, "table_width": network.table_width} if clinic else {}
    own = party_tensors(tensors.of(network), clinic=clinic)
    tensors.write(folder / _BRANCHES[clinic], own, {**details, **sizes})


def load(folder: Path, settings: ModelSettings, client: str | None = None) -> StoredModel:
    """The global model or, where clients have their own, the named client's. On the CPU.

    This imports the user's network, if `settings` name one: check that it is allowed first.
    """
    stored: Tensors = {}
    details: dict[str, Any] = {}
    if (folder / _GLOBAL).exists():
        stored, details = tensors.read(folder / _GLOBAL)
    elif all((folder / name).exists() for name in _BRANCHES):
        (image, _), (rest, details) = (tensors.read(folder / name) for name in _BRANCHES)
        stored = image | rest
    if client is not None or not stored:
        own, details = tensors.read(_find(folder, client))
        stored |= own
    foreign = DataError(f"The model in {folder} is not the one that its config.yaml describes.")
    if "classes" not in details and "outputs" not in details:
        raise foreign
    if "outputs" not in details:
        details |= _sizes_of_format_1(stored, details, settings)
    network, frozen = _with_frozen_layers(folder, settings, details)
    stored = frozen | stored
    if _shapes(stored) != _shapes(tensors.of(network)):
        raise foreign
    network.load_state_dict(stored, strict=False)  # a shared tensor is stored under one name
    return StoredModel(network.eval(), details)


def owners(folder: Path) -> list[str]:
    """The clients that have a model of their own in `folder`, in the run's order."""
    files = sorted(_client_files(folder), key=lambda path: int(path.stem))
    return [tensors.read(path)[1]["client"] for path in files]


def copy_whole(folder: Path, settings: ModelSettings, target: Path) -> None:
    """Copy a run's model files to the folder `target`, with the frozen layers in them."""
    has_global = (folder / _GLOBAL).exists()
    for path in [*folder.glob(_GLOBAL), *_client_files(folder)] or [_find(folder, None)]:
        stored, details = tensors.read(path)
        if details.get("client") is None or not has_global:
            stored = tensors.of(load(folder, settings, details.get("client")).network)
        details.pop("frozen", None)
        tensors.write(target / path.relative_to(folder), stored, details)


def _frozen_layers(network: Network) -> Tensors:
    return {name: t for name, t in network.frozen_state().items() if ".network." in name}


def _refer_to(frozen: Tensors, network: Network, folder: Path) -> dict[str, Any]:
    """Published weights go by name and hash. Of any others, runs in one folder share a copy."""
    if network.published.keys() == network.trunks.keys():
        return {"hub": {key: asdict(file.pinned()) for key, file in network.published.items()}}
    digest = tensors.digest(frozen)
    try:
        weights.resolve({"copy": digest}, folder)
    except DataError:  # missing or damaged
        tensors.write(weights.shared_path(folder, digest), frozen, {})
    return {"copy": digest}


def _with_frozen_layers(
    folder: Path, settings: ModelSettings, details: dict[str, Any]
) -> tuple[Network, Tensors]:
    """The network, and the frozen tensors that the model's file refers to."""
    build = partial(Network, settings, details["outputs"], details["table_width"])
    reference = details.get("frozen", {})
    try:
        frozen, published = weights.resolve(reference, folder)
    except DataError:
        # The run was moved without the shared copy, but its starting weights may be unchanged.
        for pretrained in (True, False) if "copy" in reference else ():
            with suppress(FedadError):
                frozen = _frozen_layers(network := build(pretrained))
                if tensors.digest(frozen) == reference["copy"]:
                    return network, frozen
        raise
    network = build(published)
    return network, _frozen_layers(network) if published else frozen


def _sizes_of_format_1(
    stored: Tensors, details: dict[str, Any], settings: ModelSettings
) -> dict[str, int]:
    pieces = settings.backbone.table.pieces
    first = stored.get("table.1.weight" if pieces > 1 else "table.0.weight")
    width = 0 if first is None else first.shape[-1] // pieces
    return {"outputs": len(details["classes"]), "table_width": width}


def _shapes(named: Tensors) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in named.items()}


def _client_file(client: str, clients: Sequence[str]) -> str:
    """Numbered, since a client's name is the user's text and may not be a valid file name."""
    return f"clients/{clients.index(client) + 1}.safetensors"


def _client_files(folder: Path) -> list[Path]:
    return sorted((folder / "clients").glob("[0-9]*.safetensors"))


def _find(folder: Path, client: str | None) -> Path:
    owners = {tensors.read(path)[1]["client"]: path for path in _client_files(folder)}
    if client in owners:
        return owners[client]
    if owners:
        raise ConfigError(f"{folder} has a model per client: name one of {', '.join(owners)}")
    if client is None:
        raise DataError(
            f"{folder} holds no trained model: is it a finished run? A deployed vertical run needs "
            f"the parties' {' and '.join(_BRANCHES)} copied into it."
        )
    raise ConfigError(
        f"{folder} has one model for all clients, and none of {client}'s own. A deployed site "
        "keeps its own in RUN-at-SITE/clients: copy that folder here."
    )
