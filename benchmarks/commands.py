"""Time fedad's other commands and its Python API, at the usual size and at ten times it.

    python -m benchmarks.commands [COMMAND ...] [key=value ...] [--scales 1 10]

The usual size is 548 synthetic pictures, 110 of them to predict or evaluate, and a sweep of 36
runs. Every figure includes Python's start. Whatever a chosen command needs is run before it, and
timed too. For `prepare` on full-size volumes, see benchmarks/prepare.py.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

_SCANS, _SEEDS = 548, 3
_DATA = ("data=table", "data.table=scans.csv", "data.features=[age,sex]")
_MODEL = ("backbone=resnet18", "backbone.weights=none", "image_size=96", "rounds=1")
_GRID = ("backbone=mlp", "rounds=10", "agg=fedavg,fedprox,fedavgm,fedadam", "clients=3,5,7")
_NEEDS = {
    "prepare": (),
    "train": ("prepare",),
    "predict": ("prepare", "train"),
    "evaluate": ("prepare", "train"),
    "cuts": ("prepare",),
    "leakage": ("prepare",),
    "privacy": ("prepare", "train"),
    "membership": ("prepare", "train"),
    "export": ("prepare", "train"),
    "test": ("prepare",),
    "sweep": (),
    "report": ("sweep",),
    "api": ("prepare", "train"),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.commands",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("words", nargs="*", metavar="COMMAND", help=f"of {', '.join(_NEEDS)}")
    parser.add_argument("--scales", nargs="+", type=float, default=[1, 10])
    options = parser.parse_intermixed_args()
    overrides = [word for word in options.words if "=" in word]
    chosen = {word for word in options.words if "=" not in word} or set(_NEEDS)
    if unknown := chosen - set(_NEEDS):
        parser.error(f"{', '.join(unknown)} is none of {', '.join(_NEEDS)}")
    chosen |= {needed for name in chosen for needed in _NEEDS[name]}

    print("| Command | Scale | Seconds | CPU seconds | Peak MiB |\n|---|---|---|---|---|")
    for scale in options.scales:
        with TemporaryDirectory() as scratch:
            folder = Path(scratch)
            _write_cohort(folder, round(_SCANS * scale))
            for name in filter(chosen.__contains__, _NEEDS):
                for label, arguments in _calls(name, folder, scale, overrides):
                    print(f"| {label} | {scale:g} | {_time(arguments, folder)} |", flush=True)


def _calls(
    name: str, folder: Path, scale: float, overrides: Sequence[str]
) -> Iterator[tuple[str, list[str]]]:
    """A label and Python's arguments for each timing of a command."""
    fedad, settings = ["-m", "fedad"], [*_DATA, *_MODEL, *overrides]
    trained = [*settings, "output_dir=trained"]
    run = next((str(path.parent) for path in folder.glob("trained/*/result.json")), "")
    match name:
        case "prepare":
            for cache in ("cold", "warm"):
                yield f"prepare, {cache} cache", [*fedad, "prepare", *settings]
        case "train":
            yield "train, one round of ResNet-18", [*fedad, "train", *trained]
        case "predict":
            yield "predict", [*fedad, "predict", run, "new"]
        case "evaluate":
            # A cache of its own, so that it decodes the pictures as `predict` did.
            new = ["data.table=new.csv", "cache_dir=evaluation-cache", "output_dir=evaluated"]
            yield "evaluate", [*fedad, "evaluate", run, *new]
        case "cuts":
            yield "cuts", [*fedad, "cuts", *_DATA, "clients=7", *overrides]
        case "leakage":
            yield "audit leakage, one round a run", [*fedad, "audit", "leakage", *settings]
        case "privacy":
            yield "audit privacy", [*fedad, "audit", "privacy", run]
        case "membership":
            yield "audit membership", [*fedad, "audit", "membership", run]
        case "export":
            yield "export", [*fedad, "export", run, "exported"]
        case "test":
            search = [*settings, "search=true", "output_dir=searched"]
            yield "train search=true", [*fedad, "train", *search]
            yield "test", [*fedad, "test", "searched"]
        case "sweep":
            seeds = f"seed=range({max(1, round(_SEEDS * scale))})"
            yield "train -m, mlp", [*fedad, "train", "-m", *_GRID, seeds, "output_dir=swept"]
        case "report":
            yield "report", [*fedad, "report", "swept"]
        case "api":
            for label, code in {
                "import fedad": "",
                "fedad.Run(...).predictions": f"fedad.Run({run!r}).predictions",
                "fedad.train(...), finished already": f"fedad.train(*{trained!r})",
                "fedad.predict(...), one scan": f"fedad.predict({run!r}, 'new/0.png')",
            }.items():
                yield label, ["-c", f"import fedad; {code}"]


def _write_cohort(folder: Path, count: int) -> None:
    """Pictures the size of an MRI slice: two a person in a table, and a fifth as many new ones."""
    random = np.random.default_rng(0)
    for kind, table, pictures in (("known", "scans", count), ("new", "new", round(count / 5))):
        (folder / kind).mkdir()
        rows = ["image,subject,label,age,sex"]
        for number in range(pictures):
            coarse = Image.fromarray(random.integers(256, size=(26, 22), dtype=np.uint8))
            coarse.resize((176, 208)).save(folder / kind / f"{number}.png", compress_level=1)
            person, age = number // 2, random.integers(55, 90)
            label, sex = ("CN", "MCI", "AD")[person % 3], "FM"[person % 2]
            rows.append(f"{kind}/{number}.png,{kind}-{person},{label},{age},{sex}")
        (folder / f"{table}.csv").write_text("\n".join(rows))
    time.sleep(2)  # the cache does not trust the times of a file that was just written


def _time(arguments: Sequence[str], folder: Path) -> str:
    log, environment = folder / "log", os.environ | {"FEDAD_CACHE": str(folder / "cache")}
    with log.open("w") as file:
        started = time.perf_counter()
        command = [sys.executable, *arguments]
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=file, stderr=file)
        _, status, used = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    if status:
        sys.exit(f"{log.read_text()[-4000:]}\nFailed: python {' '.join(arguments)}")
    return f"{seconds:.2f} | {used.ru_utime + used.ru_stime:.2f} | {used.ru_maxrss / 1024:,.0f}"


if __name__ == "__main__":
    main()
