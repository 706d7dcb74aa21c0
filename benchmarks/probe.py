"""Time five folds of `experiment=probe` against one run of the default recipe, on the same data.

    python -m benchmarks.probe data=table data.table=FILE [key=value ...] [--repeats N]

Each command starts with an empty cache, and its time includes Python's start. Pretrained weights
are downloaded beforehand. The default recipe, which fine-tunes a ResNet-50, runs once.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from fedad.config import load
from fedad.models import weights
from fedad.results.run import Run

_PROBE = ("-m", "experiment=probe", "fold=0,1,2,3,4")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("overrides", nargs="+", help="the data, and settings for both commands")
    parser.add_argument("--repeats", type=int, default=3, help="of the probe; the median counts")
    options = parser.parse_intermixed_args(argv)
    for recipe in (["experiment=probe"], []):
        weights.identify(load([*recipe, *options.overrides]).backbone)

    print("| Command | Rounds | Seconds | CPU seconds |\n|---|--:|--:|--:|")
    probe = _row("Five folds of the probe", [*_PROBE, *options.overrides], options.repeats)
    default = _row("One default run", options.overrides, 1)
    print(f"\nThe probe takes {default / probe:.1f}x less time.")


def _row(label: str, arguments: Sequence[str], repeats: int) -> float:
    timings = [_train(arguments) for _ in range(repeats)]
    rounds, seconds, cpu = map(median, zip(*timings, strict=True))
    print(f"| {label} | {rounds:g} | {seconds:.1f} | {cpu:.1f} |", flush=True)
    return float(seconds)


def _train(arguments: Sequence[str]) -> tuple[int, float, float]:
    """The rounds of all the command's runs, its seconds and its CPU seconds."""
    with TemporaryDirectory() as scratch:
        places = [f"output_dir={scratch}/runs", f"cache_dir={scratch}/cache"]
        command = [sys.executable, "-m", "fedad", "train", *arguments, *places]
        started, before = time.perf_counter(), _children_cpu()
        done = subprocess.run(command, capture_output=True, text=True)
        seconds = time.perf_counter() - started
        if done.returncode:
            sys.exit(f"{done.stderr[-4000:]}\nFailed: {' '.join(command)}")
        runs = [Run(path.parent) for path in Path(scratch).glob("runs/*/result.json")]
        return sum(run.result["rounds"] or 0 for run in runs), seconds, _children_cpu() - before


def _children_cpu() -> float:
    times = os.times()
    return times.children_user + times.children_system


if __name__ == "__main__":
    main()
