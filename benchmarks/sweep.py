"""Time how long a sweep takes to compose and check its jobs, on a synthetic table.

    python -m benchmarks.sweep [--rows N] [key=value ...]

Each sweep has 200 jobs, and runs in a process of its own. Nothing is trained.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

SWEEPS = (
    "seed=range(10) clients=3,10 lr=0.1,0.03,0.01,0.003,0.001 agg=fedavg,fedprox",
    "seed=range(200)",
)
_FEATURES = [f"x{number}" for number in range(20)]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("overrides", nargs="*", help="axes to use in place of the usual sweeps")
    options = parser.parse_args(argv)
    print("| Axes | Jobs | Seconds | CPU seconds | Imports, besides |\n|---|---|---|---|---|")
    with TemporaryDirectory() as scratch:
        table = _write_table(Path(scratch, "table.csv"), options.rows)
        fixed = ["data=table", f"data.table={table}", "data.columns.image=null", "backbone=mlp"]
        fixed += [f"data.features={','.join(_FEATURES)}", f"cache_dir={scratch}/cache"]
        for axes in [" ".join(options.overrides)] if options.overrides else SWEEPS:
            script = "import sys; from benchmarks.sweep import measure; measure(sys.argv[1:])"
            command = [sys.executable, "-c", script, *fixed, *axes.split()]
            done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
            print(f"| `{axes}` | {done.stdout.splitlines()[-1]} |", flush=True)


def measure(overrides: list[str]) -> None:
    launched = time.perf_counter()
    from fedad import sweeps
    from fedad.config.load import load_sweep
    from fedad.data.dataset import Loader

    started, cpu = time.perf_counter(), time.process_time()
    jobs = sweeps.check(load_sweep(overrides), Loader())
    seconds = (time.perf_counter() - started, time.process_time() - cpu, started - launched)
    print(len(jobs), *(f"{value:.1f}" for value in seconds), sep=" | ")


def _write_table(path: Path, rows: int) -> Path:
    import numpy as np
    import pandas as pd

    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(rows, len(_FEATURES))).round(4), columns=_FEATURES)
    table.assign(
        subject=[f"p{number}" for number in range(rows)],
        label=rng.choice(["CN", "AD"], rows),
        site=rng.choice(list("ABCDEF"), rows),
    ).to_csv(path, index=False)
    return path


if __name__ == "__main__":
    main()
