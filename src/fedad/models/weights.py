"""Finding a network's starting weights, and filling it with them."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from torch import nn

from fedad.config.backbone import Backbone
from fedad.errors import ConfigError, DataError
from fedad.files import file_hash
from fedad.models import lora, tensors
from fedad.models.tensors import Tensors

SHARED = ".pretrained"  # beside the runs: one copy of the frozen layers that they have in common
_HUB_FILE = "model.safetensors"  # never a pickle, which could run code
_ALTERNATIVES = (
    "Use backbone.weights=FILE for a .safetensors file with timm's or torchvision's names, "
    "or backbone.weights=none to start from random weights."
)


@dataclass(frozen=True)
class HubFile:
    repository: str
    sha256: str | None = None  # what it must contain, if a stored model refers to it

    def fetch(self) -> Path:
        """The file in the local cache, downloaded first if it is not there."""
        cached = try_to_load_from_cache(self.repository, _HUB_FILE)
        try:
            path = Path(
                cached if isinstance(cached, str) else hf_hub_download(self.repository, _HUB_FILE)
            )
        except Exception as error:  # the hub passes on its HTTP library's errors: no common base
            raise DataError(
                f"{self.repository} could not be downloaded from huggingface.co "
                f"({type(error).__name__})."
            ) from None
        if self.sha256 and file_hash(path) != self.sha256:
            raise DataError(f"{self.repository} has changed since then.")
        return path

    def pinned(self) -> "HubFile":
        return replace(self, sha256=file_hash(self.fetch()))


@dataclass(frozen=True)
class Start:
    """One trunk's starting values. With neither kind it keeps its own initialisation."""

    checkpoint: Tensors | None = None  # a whole network under its own names
    trained: Tensors = field(default_factory=dict)  # from a fedad model, laid over the checkpoint
    origin: str = ""
    hub: HubFile | None = None  # the checkpoint's file, if it can be downloaded again

    def unfit(self, name: str, reason: str) -> ConfigError:
        return ConfigError(
            f"backbone.weights: {self.origin} does not fit {name}: {reason}. {_ALTERNATIVES}"
        )


def identify(backbone: Backbone) -> str | None:
    """Name the starting weights wherever they lie. Weights that cannot be had are refused."""
    if not backbone.networks:
        return None
    if backbone.weights == "none":
        return "none"
    if backbone.weights == "imagenet":
        return " + ".join(_published(name).repository for name in backbone.networks)
    return f"sha256:{file_hash(_file(backbone.weights))}"


def starts(backbone: Backbone) -> dict[str, Start]:
    """What `backbone.weights` means for each trunk."""
    if backbone.weights == "none" or not backbone.networks:
        return {}
    if backbone.weights == "imagenet":
        return {key: from_hub(_published(name)) for key, name in backbone.trunks.items()}
    path = _file(backbone.weights)
    stored, details = tensors.read(path)
    if not any(name.startswith("images.") for name in stored) and "frozen" not in details:
        return {key: Start(stored, origin=str(path)) for key in backbone.trunks}
    # A client's file lies one folder deeper, and beside a global model holds only what differs.
    folder = path.resolve().parent
    folder = folder if details.get("client") is None else folder.parent
    if details.get("client") is not None and (folder / "model.safetensors").exists():
        shared, details = tensors.read(folder / "model.safetensors")
        stored = shared | stored
    frozen, hubs = resolve(details.get("frozen", {}), folder)
    found = {}
    for key in backbone.trunks:
        base = hubs.get(key, Start())
        trained = tensors.under(f"images.{key}.", frozen | stored)
        found[key] = Start(base.checkpoint, trained, str(path), base.hub)
        if base.checkpoint is None and not trained:
            raise found[key].unfit(key, "it is a fedad model of another network")
    return found


def resolve(reference: dict[str, Any], run: Path) -> tuple[Tensors, dict[str, Start]]:
    """The frozen layers that a model in the folder `run` refers to: copied, and published."""
    try:
        if "copy" in reference:
            return _shared_copy(reference["copy"], run), {}
        hubs = reference.get("hub", {})
        return {}, {
            key: from_hub(HubFile(file["repository"], file["sha256"])) for key, file in hubs.items()
        }
    except DataError as error:
        raise DataError(
            f"The model in {run} holds only its trained layers, and needs the frozen ones that it "
            f"was trained with. {error} Where the run still opens, `fedad export RUN DIR` makes a "
            "copy that needs nothing else."
        ) from None


def from_hub(file: HubFile) -> Start:
    return Start(tensors.read(file.fetch())[0], origin=file.repository, hub=file)


def require_whole(network: nn.Module, given: Tensors, start: Start, name: str) -> None:
    """Refuse a file that would leave a layer random, or that is of a deeper network."""
    state = network.state_dict()
    classifier = getattr(network, "pretrained_cfg", {}).get("classifier") or ()
    heads = [classifier] if isinstance(classifier, str) else classifier
    layers = {key.partition(".")[0] for key in state} - {head.partition(".")[0] for head in heads}
    unfit = [k for k, t in tensors.of(network).items() if t.is_floating_point() and k not in given]
    unfit += [key for key in given if key not in state and key.partition(".")[0] in layers]
    if unfit:
        raise start.unfit(name, f"{len(unfit)} tensors are missing or extra, first {unfit[0]}")


@torch.no_grad()
def overlay(network: nn.Module, given: Tensors, start: Start, name: str) -> None:
    """Copy `given` into a network without adapters. Its own adapters, if any, are merged."""
    plain, updates = lora.separate(given)
    state = network.state_dict()
    for key, tensor in (plain | updates).items():
        if key not in state or state[key].shape != tensor.shape:
            raise start.unfit(name, f"it has no {key} of the shape {tuple(tensor.shape)}")
    for key, tensor in plain.items():
        if not key.endswith("num_batches_tracked"):
            state[key].copy_(tensor)
    for key, update in updates.items():
        state[key].add_(update)


def shared_path(run: Path, digest: str) -> Path:
    return run.resolve().parent / SHARED / f"{digest}.safetensors"


def _shared_copy(digest: str, run: Path) -> Tensors:
    path = shared_path(run, digest)
    if not re.fullmatch(r"[0-9a-f]{64}", digest) or not path.is_file():
        raise DataError(f"They were in {SHARED}/{path.name} beside the run's folder.")
    frozen, _ = tensors.read(path)
    if tensors.digest(frozen) != digest:
        raise DataError(f"{path} has changed since then.")
    return frozen


def _file(weights: str) -> Path:
    if not Path(weights).is_file():
        raise ConfigError(f"backbone.weights is imagenet, none or a file: {weights} is no file")
    return Path(weights)


def _published(name: str) -> HubFile:
    """A timm model's pretrained weights, once it is certain that they can be had."""
    from fedad.models import timm_models

    described = timm_models.describe(name)
    if not described.hf_hub_id:
        raise ConfigError(
            f"backbone.weights=imagenet: timm has none for {name} on huggingface.co. "
            f"{_ALTERNATIVES}"
        )
    file = HubFile(described.hf_hub_id)
    try:
        file.fetch()
    except DataError as error:
        others = "" if timm_models.is_sequential(name) else f" {timm_models.other_tags(name)}"
        raise ConfigError(f"backbone.weights=imagenet: {error}{others} {_ALTERNATIVES}") from None
    return file
