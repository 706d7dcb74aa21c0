"""Running a driver to its end so that it can be stopped at any moment and resumed."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from fedad.console import progress, say
from fedad.models import tensors
from fedad.models.tensors import Tensors, place, prefixed, under
from fedad.training.driver import Driver, State

History = Sequence[dict[str, Any]]
Snapshot = tuple[Tensors, dict[str, Any]]

SECONDS_BETWEEN_WRITES = 1.0


def fit(
    driver: Driver, folder: Path, record: Callable[[History], None], title: str = "Round"
) -> tuple[State, History]:
    """The state after the best round by the validation measure, and the history of all rounds.

    Rounds are written to `folder`, and passed to `record`, while the next one trains.
    """
    device = next(driver.model.network.parameters()).device
    if stored := sorted(folder.glob("round-*.safetensors")):
        state = _read(stored[-1], device)
        say(f"Resuming after round {state.round}.")
        record(state.history)
    else:
        state = driver.start()

    with (
        closing(_Writer(folder, record, state)) as writer,
        progress(title, driver.settings.rounds, state.round) as tick,
    ):
        while not driver.finished(state):
            driver.checkpointed = writer.rounds
            state = driver.advance(state)
            writer.add(state, device)
            tick(_describe(state.history[-1], driver.objective.headline))

    history = state.history
    if state.best_round != state.round:
        state = _read(path_of(folder, state.best_round), device)
    return state, history


class _Writer:
    """Stores the latest and the best round on another thread.

    Quick rounds are stored only now and then, and on closing. So Ctrl-C loses only the round
    under way, and a killed process a second's worth.
    """

    def __init__(self, folder: Path, record: Callable[[History], None], resumed: State) -> None:
        self.folder, self.record = folder, record
        self.thread = ThreadPoolExecutor(1)
        self.writing: Future[None] | None = None
        self.waiting: dict[int, Snapshot] = {}
        self.last_write = time.monotonic()
        # The latest and best round of the last two writes, of which one is surely complete.
        self.rounds: tuple[int, ...] = (resumed.round, resumed.best_round)

    def add(self, state: State, device: torch.device) -> None:
        best = {number: own for number, own in self.waiting.items() if number == state.best_round}
        self.waiting = best | {state.round: _snapshot(state, device)}
        if time.monotonic() - self.last_write >= SECONDS_BETWEEN_WRITES:
            self._flush()

    def close(self) -> None:
        with self.thread:
            self._flush()
            if self.writing:
                self.writing.result()

    def _flush(self) -> None:
        if self.writing:
            self.writing.result()
        if waiting := self.waiting:
            latest = max(waiting)
            self.rounds = (*self.rounds[-2:], latest, waiting[latest][1]["best_round"])
            self.writing = self.thread.submit(self._write, waiting, self.rounds[-2:])
        self.waiting, self.last_write = {}, time.monotonic()

    def _write(self, snapshots: dict[int, Snapshot], keep: tuple[int, ...]) -> None:
        for number, (snapshot, details) in snapshots.items():
            tensors.write(path_of(self.folder, number), snapshot, details)
        for old in set(self.folder.glob("round-*")) - {path_of(self.folder, n) for n in keep}:
            old.unlink()
        self.record(details["history"])


def path_of(folder: Path, number: int) -> Path:
    return folder / f"round-{number:09}.safetensors"


def _snapshot(state: State, device: torch.device) -> Snapshot:
    """A copy of the state, which an aggregator may change in place while it is being written."""
    flat = prefixed("weights/", state.weights) | prefixed("server/", state.server_state)
    # Here, so that the writing thread never touches the GPU, nor starts OpenMP threads of its own:
    # once those outnumber the cores, all of them sleep between kernels.
    layout = torch.contiguous_format
    flat = {
        name: tensor.to("cpu", non_blocking=True, copy=True, memory_format=layout)
        for name, tensor in flat.items()
    }
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    details = {name: getattr(state, name) for name in ("loss_scale", "best_round", "history")}
    return flat, details


def _read(path: Path, device: torch.device) -> State:
    stored, details = tensors.read(path)
    flat = {name: place(tensor, device) for name, tensor in stored.items()}
    return State(
        weights=under("weights/", flat),
        loss_scale=details["loss_scale"],
        server_state=under("server/", flat),
        history=tuple(details["history"]),
        best_round=details["best_round"],
    )


def _describe(row: dict[str, Any], headline: str) -> str:
    shown = ("train_loss", "val_loss", f"val_{headline}")
    return "  ".join(f"{n.replace('_', ' ')} {row[n]:.3f}" for n in shown if row[n] is not None)
