"""Named tensors: the form of every batch, message, update and stored model."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from fedad.errors import DataError
from fedad.files import atomic

Tensors = dict[str, Tensor]

FORMAT = 1
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def place(tensor: Tensor, device: torch.device | str) -> Tensor:
    """A copy on `device`, in the memory layout that convolutions are fastest with."""
    layout = _CHANNELS_LAST.get(tensor.ndim, torch.contiguous_format)
    return torch.empty_like(tensor, device=device, memory_format=layout).copy_(tensor)


def of(module: nn.Module) -> Tensors:
    """A module's parameters and persistent buffers, as live views. A shared one appears once."""
    named = dict(module.named_parameters()) | dict(module.named_buffers())
    return {name: tensor for name, tensor in module.state_dict().items() if name in named}


def digest(tensors: Tensors) -> str:
    """The SHA-256 of the names, shapes and values, whatever their device and memory layout."""
    summary = hashlib.sha256()
    for name in sorted(tensors):
        values = tensors[name].detach().cpu()
        summary.update(f"{name} {values.dtype} {tuple(values.shape)}".encode())
        summary.update(values.flatten().contiguous().view(torch.uint8).numpy().data)
    return summary.hexdigest()


def size_in_bytes(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def prefixed(prefix: str, tensors: Tensors) -> Tensors:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Tensors) -> Tensors:
    """The inverse of `prefixed`."""
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def write(path: Path, tensors: Tensors, details: dict[str, Any]) -> None:
    plain = {name: tensor.detach().contiguous().cpu() for name, tensor in tensors.items()}
    with atomic(path) as scratch:
        try:
            save_file(plain, scratch, {"fedad": json.dumps({"format": FORMAT, **details})})
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from error


def read(path: Path) -> tuple[Tensors, dict[str, Any]]:
    """The tensors and details that `write` stored. Others' files have no details."""
    try:
        with safe_open(path, "pt") as file:
            details = json.loads((file.metadata() or {}).get("fedad", "{}"))
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
    except (OSError, SafetensorError) as error:
        raise DataError(f"{path} is not a readable .safetensors file: {error}") from None
    if details.get("format", FORMAT) != FORMAT:
        raise DataError(f"{path} has format {details['format']}; this fedad reads format {FORMAT}")
    return tensors, details
