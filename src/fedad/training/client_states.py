"""What clients remember between rounds, kept where they train and never sent."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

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
            for position, (name, clients) in enumerate(details["stacks"]):
                for client, tensor in zip(clients, stored[str(position)], strict=True):
                    self.by_client.setdefault(client, {})[name] = place(tensor, self.device)
        self.round = number

    def put(self, clients: Sequence[str], stacked: Tensors) -> None:
        """Keep copies of these clients' states, which lie along the first axis of `stacked`."""
        unbind_copy: Any = torch.unbind_copy  # PyTorch's stub says that it returns None
        copies = {name: unbind_copy(tensor) for name, tensor in stacked.items()}
        for position, client in enumerate(clients):
            self.by_client[client] = {name: own[position] for name, own in copies.items()}
        self.round = None

    def commit(self, number: int, keep: Collection[int]) -> None:
        """End round `number`, and delete the files of all others but `keep`."""
        self.round = number
        if self.folder is None:
            return
        # Stacked, since a tensor per client would take longer to write than to train.
        alike = defaultdict(list)
        for client, own in self.by_client.items():
            for name, tensor in own.items():
                alike[name, tensor.shape, tensor.dtype].append(client)
        stacks = [(name, clients) for (name, *_), clients in alike.items()]
        flat = {
            str(position): torch.stack([self.by_client[client][name] for client in clients])
            for position, (name, clients) in enumerate(stacks)
        }
        tensors.write(self.folder / _file(number), flat, {"stacks": stacks})
        wanted = {_file(kept) for kept in (number, *keep)}
        for path in self.folder.glob("round-*"):
            if path.name not in wanted:
                path.unlink()


def _file(number: int) -> str:
    return f"round-{number:09}.safetensors"
