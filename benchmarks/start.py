"""The time from launching `fedad train` to its first batch."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any

_SIGN = "first batch"


def measure(overrides: Sequence[str], repeats: int) -> list[float]:
    """One more launch comes first, to fill the cache."""
    return [_launch(overrides) for _ in range(1 + repeats)][1:]


def _launch(overrides: Sequence[str]) -> float:
    command = [sys.executable, "-m", "benchmarks.start", "train", *overrides]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            if line.strip() == _SIGN:
                return time.perf_counter() - started
    sys.exit("fedad train ended before its first batch.")


def _train_until_first_batch() -> None:
    from fedad.cli import main
    from fedad.training.batches import BatchLoader

    real = BatchLoader.training_batches

    def first(*args: Any) -> Any:
        next(real(*args))
        print(_SIGN, flush=True)
        os._exit(0)

    BatchLoader.training_batches = first  # type: ignore[method-assign,assignment]
    main()


if __name__ == "__main__":
    _train_until_first_batch()
