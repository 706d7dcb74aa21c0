"""What clients remember between rounds, kept where they train and never sent."""

from collections.abc import Collection
from pathlib import Path

import torch

from fedad.errors import RunError
from fedad.models import tensors
from fedad.models.tensors import Tensors, place


class ClientStates:
    """The aggregator's state for each client of a site, as it stood after one round.

    With a `folder`, each round is stored, so that the driver can resume or go back to its best.
    """

    def __init__(self, device: torch.device, folder: Path | None = None) -> None:
        self.device, self.folder = device, folder
        self.by_client: dict[str, Tensors] = {}
        self.round: int | None = 0  # None while a round is under way

    def restore(self, number: int) -> None:
        """Go to the state after round `number`."""
        if number == self.round:
            return
        self.by_client = {}
        if number:
            path = self.folder and self.folder / _file(number)
            if path is None or not path.exists():
                raise RunError(
                    f"The clients' state after round {number} is missing from {self.folder}. "
                    "Delete the run's folder to start again."
                )
            stored, details = tensors.read(path)
            for key, tensor in stored.items():
                position, _, name = key.partition("/")
                own = self.by_client.setdefault(details["clients"][int(position)], {})
                own[name] = place(tensor, self.device)
        self.round = number

    def put(self, client: str, state: Tensors) -> None:
        """Keep a copy, since `state` may be a view of the working model."""
        self.by_client[client] = {name: tensor.clone() for name, tensor in state.items()}
        self.round = None

    def commit(self, number: int, keep: Collection[int]) -> None:
        """End round `number`, and delete the files of all others but `keep`."""
        self.round = number
        if self.folder is None:
            return
        flat = {
            f"{position}/{name}": tensor
            for position, own in enumerate(self.by_client.values())
            for name, tensor in own.items()
        }
        tensors.write(self.folder / _file(number), flat, {"clients": [*self.by_client]})
        wanted = {_file(kept) for kept in (number, *keep)}
        for path in self.folder.glob("round-*"):
            if path.name not in wanted:
                path.unlink()


def _file(number: int) -> str:
    return f"round-{number:09}.safetensors"
