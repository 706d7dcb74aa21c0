"""Running a driver to its end so that it can be stopped at any moment and resumed."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from fedad.console import progress, say
from fedad.models import tensors
from fedad.models.tensors import Tensors, place, prefixed, under
from fedad.training.driver import Driver, State

History = Sequence[dict[str, Any]]


def fit(
    driver: Driver, folder: Path, record: Callable[[History], None], title: str = "Round"
) -> tuple[State, History]:
    """The state after the best round by the validation measure, and the history of all rounds.

    Each round is written to `folder`, and passed to `record`, while the next one trains.
    """
    device = next(iter(driver.model.state.values())).device
    if stored := sorted(folder.glob("round-*.safetensors")):
        state = _read(stored[-1], device)
        say(f"Resuming after round {state.round}.")
        record(state.history)
    else:
        state = driver.start()

    def store(snapshot: Tensors, details: dict[str, Any]) -> None:
        path = _path(folder, len(details["history"]))
        tensors.write(path, snapshot, details)
        for old in set(folder.glob("round-*")) - {path, _path(folder, details["best_round"])}:
            old.unlink()
        record(details["history"])

    writing: Future[None] | None = None
    rounds = driver.settings.rounds
    with ThreadPoolExecutor(1) as writer, progress(title, rounds, state.round) as tick:
        while not driver.finished(state):
            state = driver.advance(state)
            if writing:
                writing.result()
            writing = writer.submit(store, *_snapshot(state, device))
            tick(_describe(state.history[-1], driver.objective.headline))
        if writing:
            writing.result()

    history = state.history
    if state.best_round != state.round:
        state = _read(_path(folder, state.best_round), device)
    return state, history


def _path(folder: Path, number: int) -> Path:
    return folder / f"round-{number:09}.safetensors"


def _snapshot(state: State, device: torch.device) -> tuple[Tensors, dict[str, Any]]:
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
