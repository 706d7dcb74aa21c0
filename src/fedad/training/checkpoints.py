"""Running a loop to its end so that it can be stopped at any moment and resumed."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from fedad.console import progress, say
from fedad.models import tensors
from fedad.models.tensors import Tensors, place, prefixed, under
from fedad.training.rounds import Loop, State

History = Sequence[dict[str, Any]]


def fit(
    loop: Loop, folder: Path, record: Callable[[History], None], title: str = "Round"
) -> tuple[State, History]:
    """The state after the round with the lowest validation loss, and the history of all rounds.

    Each round is written to `folder`, and passed to `record`, while the next one trains.
    """
    device = next(iter(loop.model.state.values())).device
    if stored := sorted(folder.glob("round-*.safetensors")):
        state = _read(stored[-1], device)
        say(f"Resuming after round {state.round}.")
        record(state.history)
    else:
        state = loop.start()

    def store(snapshot: Tensors, details: dict[str, Any], best: int) -> None:
        path = _path(folder, len(details["history"]))
        tensors.write(path, snapshot, details)
        for old in set(folder.glob("round-*")) - {path, _path(folder, best)}:
            old.unlink()
        record(details["history"])

    writing: Future[None] | None = None

    def raise_failed_write() -> None:
        if writing and writing.done():
            writing.result()

    with ThreadPoolExecutor(1) as writer, progress(title, loop.config.rounds, state.round) as tick:
        while not loop.finished(state):
            state = loop.advance(state, between_clients=raise_failed_write)
            if writing:
                writing.result()
            writing = writer.submit(store, *_snapshot(state, device), state.best_round)
            tick(_describe(state.history[-1]))
        if writing:
            writing.result()

    history = state.history
    if state.best_round != state.round:
        state = _read(_path(folder, state.best_round), device)
    return state, history


def _path(folder: Path, number: int) -> Path:
    return folder / f"round-{number:09}.safetensors"


def _snapshot(state: State, device: torch.device) -> tuple[Tensors, dict[str, Any]]:
    flat = prefixed("weights/", state.weights) | prefixed("memory/", state.memory)
    for position, own in enumerate(state.kept.values()):
        flat |= prefixed(f"kept/{position}/", own)
    # Here, so that the writing thread never touches the GPU, nor starts OpenMP threads of its own:
    # once those outnumber the cores, all of them sleep between kernels.
    flat = {name: t.contiguous().to("cpu", non_blocking=True) for name, t in flat.items()}
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return flat, {"loss_scale": state.loss_scale, "kept": [*state.kept], "history": state.history}


def _read(path: Path, device: torch.device) -> State:
    stored, details = tensors.read(path)
    flat = {name: place(tensor, device) for name, tensor in stored.items()}
    return State(
        weights=under("weights/", flat),
        loss_scale=details["loss_scale"],
        memory=under("memory/", flat),
        kept={client: under(f"kept/{i}/", flat) for i, client in enumerate(details["kept"])},
        history=tuple(details["history"]),
    )


def _describe(row: dict[str, Any]) -> str:
    return (
        f"train loss {row['train_loss']:.3f}  val loss {row['val_loss']:.3f}  "
        f"val accuracy {row['val_accuracy']:.3f}"
    )
