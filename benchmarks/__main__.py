"""Time fedad and its peers on the same work, one after another, each in a process of its own.

    python -m benchmarks [CASE ...] [key=value ...] [options]

A round lasts from the end of one validation to the end of the next. The peers get the same
key=value settings as fedad, and the benchmark stops if their work differs. It needs Linux.
Flower needs the `bench` extra, and `unshare` and `ip`, which confine it to the loopback.
"""

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec

from benchmarks import figures, processes, start
from benchmarks.cases import CASES, COMMON, PEERS
from benchmarks.records import Job, Machine, Outcome

_START = "start"
_START_LAUNCHES = 3


def main(argv: list[str] | None = None) -> None:
    options = _parse(argv)
    results: dict[str, Any] = {"command": sys.argv[1:] if argv is None else argv}
    sections: list[str] = []

    def publish(text: str) -> None:
        """Case by case, so that a run that is cut short keeps what it has measured."""
        print(text, end="\n\n", flush=True)
        sections.append(text)
        if options.output:
            options.output.mkdir(parents=True, exist_ok=True)
            (options.output / "benchmark.md").write_text("\n\n".join(sections) + "\n")
            encoded = msgspec.json.format(msgspec.json.encode(results))
            (options.output / "benchmark.json").write_bytes(encoded)

    with TemporaryDirectory() as scratch:
        if jobs := {name: _job(name, options, scratch) for name in options.cases if name in CASES}:
            returns = tuple[Machine, dict[str, Job]]
            machine, jobs = processes.call("benchmarks.workload:prepare", returns, jobs=jobs)
            results["machine"] = machine
            rates = [f"{r / 1e9:,.0f} GFLOP/s in {p}" for p, r in machine.matrix_rates.items()]
            publish(f"{machine.description}. Matrix rate: {', '.join(rates)}.")
        for name, job in jobs.items():
            results[name] = figures.compare(job, _race(name, job, options), machine)
            publish(figures.describe(name, job, results[name]))
        if _START in options.cases:
            weights = ["backbone.weights=none", "backbone.freeze=stem"] * options.random_weights
            overrides = [*weights, f"device={options.device}", *options.overrides]
            folders = [f"cache_dir={scratch}/cache", f"output_dir={scratch}/runs"]
            results[_START] = start.measure([*overrides, *folders], _START_LAUNCHES)
            publish(
                f"## start\n\nFrom launching `fedad train {' '.join(overrides)}` to its first "
                f"batch, with a warm cache: {figures.spread(results[_START])} s."
            )


def _job(name: str, options: argparse.Namespace, scratch: str) -> Job:
    case = CASES[name]
    size = getattr(case, options.device)
    clients = options.clients or case.clients
    uneven = size.uneven if options.uneven is None else options.uneven
    half = round(size.samples * options.scale / 2)
    samples = [2 * max(2, half + uneven * (client % 7 - 3)) for client in range(clients)]
    folder = Path(scratch, name)
    folder.mkdir()
    overrides = [*case.settings, *COMMON, f"clients={clients}", f"device={options.device}"]
    overrides += [f"cache_dir={scratch}/cache"]
    merged = {item.partition("=")[0]: item for item in (*overrides, *options.overrides)}
    rounds, warm_up = options.rounds or size.rounds, options.warm_up or size.warm_up
    return Job(str(folder), list(merged.values()), samples, rounds, warm_up)


def _race(name: str, job: Job, options: argparse.Namespace) -> dict[str, list[Outcome]]:
    others = CASES[name].contenders[1:] if options.peers is None else options.peers
    in_fp32 = [item for item in job.overrides if not item.startswith("precision=")]
    fp32_job = msgspec.structs.replace(job, overrides=[*in_fp32, "precision=fp32"])
    entries: dict[str, dict[str, Any]] = {}
    for contender in ("fedad", *(other for other in others if other not in options.without)):
        if contender.startswith("fedad"):
            own = job if contender == "fedad" else fp32_job
            entries[contender] = {"function": "benchmarks.observed:run", "job": own}
        elif contender == "flower":
            for cpus in options.flower_cpus:
                entry = {"function": "benchmarks.peers.flower:run", "job": job, "cpus": cpus}
                entries[f"flower, CPUs per client: {cpus}"] = entry | {"sealed": True}
        elif contender == "pfl":
            entries[contender] = {"function": "benchmarks.peers.pfl:run", "job": job}
        else:
            entry = {"function": "benchmarks.peers.loop:run", "job": job}
            entries[contender] = entry | {"tuned": contender == "tuned"}

    outcomes: dict[str, list[Outcome]] = {contender: [] for contender in entries}
    for _ in range(options.repeats):
        for contender, entry in entries.items():
            print(f"{name}: {contender}", file=sys.stderr, flush=True)
            outcomes[contender].append(processes.call(returns=Outcome, **entry))
    return outcomes


def _parse(argv: list[str] | None) -> argparse.Namespace:
    known = [*CASES, _START]
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, others = parser.add_argument, ["fedad-fp32", *PEERS]
    add("words", nargs="*", metavar="CASE", help=f"all by default: {', '.join(known)}")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="cuda also uses larger cohorts")
    add("--peers", nargs="*", choices=others, help="in place of each case's own")
    add("--without", nargs="+", choices=others, default=[], help="leave these out")
    add("--flower-cpus", nargs="+", type=_count, default=[1, 2], help="settings to try")
    add("--scale", type=float, default=1, help="multiplies each client's samples")
    add("--clients", type=_count)
    add("--uneven", action=argparse.BooleanOptionalAction, help="clients of different sizes")
    add("--rounds", type=_count, help="timed rounds in each process")
    add("--warm-up", type=_count, help="untimed rounds before them")
    add("--repeats", type=_count, default=1, help="turns that each contender gets")
    add("--random-weights", action="store_true", help="for start too, which then needs no download")
    add("--output", type=Path, help="a folder for benchmark.md and benchmark.json")
    options = parser.parse_intermixed_args(argv)
    options.overrides = [word for word in options.words if "=" in word]
    options.cases = [word for word in options.words if "=" not in word] or known
    if unknown := set(options.cases) - set(known):
        parser.error(f"{', '.join(unknown)} is no case. Choose from {', '.join(known)}.")
    usual = {peer for name in options.cases if name in CASES for peer in CASES[name].contenders}
    wanted = set(usual if options.peers is None else options.peers) - set(options.without)
    for peer, package in (("flower", "flwr"), ("pfl", "pfl")):
        if peer in wanted and not find_spec(package):
            parser.error(f"{package} is missing: install fedad[bench], or pass --without {peer}.")
    return options


def _count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


if __name__ == "__main__":
    main()
