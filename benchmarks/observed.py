"""fedad's own pipeline, with counters and stopwatches attached from outside."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks import workload
from benchmarks.records import Job, Outcome, Round
from fedad import pipeline
from fedad.config import load
from fedad.models import tensors
from fedad.results.recorder import Recorder
from fedad.training import driver
from fedad.training.augment import Augmenter
from fedad.training.batches import BatchLoader
from fedad.training.client import Client
from fedad.training.codec import ActivationCodec
from fedad.training.driver import Driver
from fedad.training.learner import Learner
from fedad.training.sampler import Sampler

# No function here calls another.
_PARTS: dict[str, list[tuple[object, str]]] = {
    "splitting": [(ActivationCodec, "pack"), (ActivationCodec, "unpack")],
    "aggregation": [(Learner, "begin"), (Learner, "end"), (driver, "combine")],
    "augmentation": [(Augmenter, "__call__")],
    "checkpoints": [(tensors, "write"), (Recorder, "history")],
}


def run(job: Job) -> Outcome:
    watcher = _Watcher()
    with TemporaryDirectory(dir=job.folder) as runs, ExitStack() as patches:

        def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
            real = getattr(owner, name)
            setattr(owner, name, lambda *args, **kwargs: wrapper(real, *args, **kwargs))
            patches.callback(setattr, owner, name, real)

        wrap(Driver, "advance", watcher.advance)
        wrap(Sampler, "draw", watcher.draw)
        wrap(Client, "train", watcher.turn)
        wrap(BatchLoader, "inference_batches", watcher.inference_batches)
        if job.settings["device"] == "cpu":  # a host's stopwatch can't see inside a CUDA graph
            for part, functions in _PARTS.items():
                for owner, name in functions:
                    wrap(owner, name, watcher.stopwatch(part))

        config = load([*job.overrides, f"rounds={job.warm_up + job.rounds}", f"output_dir={runs}"])
        finished = pipeline.run(config, workload.cohort(job, config))
        return Outcome(watcher.rounds, watcher.parameters, finished.result["precision"])


class _Watcher:
    def __init__(self) -> None:
        self.rounds: list[Round] = []
        self.now = Round()
        self.parameters = 0

    def advance(self, real: Callable[..., Any], loop: Driver, *args: Any, **kwargs: Any) -> Any:
        if self.rounds:  # the gap goes to copying a checkpoint and waiting for the one before
            self._spend("checkpoints", time.perf_counter() - self.rounds[-1].ended)
        state = real(loop, *args, **kwargs)
        self.now.ended = time.perf_counter()
        self.rounds.append(self.now)
        self.now = Round()
        self.parameters = self.parameters or sum(p.numel() for p in loop.model.parameters.values())
        return state

    def draw(self, real: Callable[..., Any], *args: Any) -> Any:
        drawn = real(*args)
        self.now.steps += int((drawn.sizes > 0).sum())
        self.now.samples += int(drawn.sizes.sum())
        return drawn

    def turn(self, real: Callable[..., Any], *args: Any) -> Any:
        started = time.perf_counter()
        result = real(*args)
        self.now.turns.append(time.perf_counter() - started)
        return result

    def inference_batches(self, real: Callable[..., Any], *args: Any) -> Iterator[Any]:
        for batch in real(*args):
            yield batch
            self.now.evaluated += len(batch["person"])

    def stopwatch(self, part: str) -> Callable[..., Any]:
        # Checkpoints are written beside the next round, which loses only the CPU time they take.
        clock = time.thread_time if part == "checkpoints" else time.perf_counter

        def timed(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            started = clock()
            result = real(*args, **kwargs)
            self._spend(part, clock() - started)
            return result

        return timed

    def _spend(self, part: str, seconds: float) -> None:
        self.now.parts[part] = self.now.parts.get(part, 0) + seconds
