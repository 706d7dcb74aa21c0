"""From what the contenders did to ratios and tables."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from statistics import median

from msgspec import Struct

from benchmarks.records import Job, Machine, Outcome


class Work(Struct, frozen=True):
    samples: int
    steps: int
    evaluated: int
    parameters: int


class Ratio(Struct):
    """How many times as long as fedad a contender takes."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.2f}x ({self.low:.2f} to {self.high:.2f})"


class Figures(Struct):
    """One contender's timed rounds in one case."""

    precision: str
    seconds: list[float]
    turns: list[float]  # each client's share of the first timed round's training
    parts: dict[str, float]  # shares of the time
    matrix_share: float
    memory: int
    gpu_memory: int
    ratios: dict[str, Ratio] = {}


class Comparison(Struct):
    work: Work
    contenders: dict[str, Figures]


def compare(job: Job, outcomes: dict[str, list[Outcome]], machine: Machine) -> Comparison:
    works = {
        (name, Work(done.samples, done.steps, done.evaluated, outcome.parameters))
        for name, repeats in outcomes.items()
        for outcome in repeats
        for done in outcome.rounds[job.warm_up :]
    }
    work, *others = {work for _, work in works}
    if others:
        lines = sorted(f"  {name}: {work}" for name, work in works)
        raise SystemExit("\n".join(["The contenders did different work:", *lines]))
    contenders = {name: _figures(job, repeats, machine) for name, repeats in outcomes.items()}
    bases = {name: contenders[name] for name in ("fedad", "fedad-fp32") if name in contenders}
    for name, figures in contenders.items():
        figures.ratios = {key: _ratio(figures, base) for key, base in bases.items() if key != name}
    return Comparison(work, contenders)


def _figures(job: Job, repeats: Sequence[Outcome], machine: Machine) -> Figures:
    pairs = [pair for outcome in repeats for pair in pairwise(outcome.rounds[job.warm_up - 1 :])]
    seconds = [after.ended - before.ended for before, after in pairs]
    parts: Counter[str] = Counter()
    for _, done in pairs:
        parts.update(done.parts)
    turns, precision = pairs[0][1].turns, repeats[0].precision
    return Figures(
        precision=precision,
        seconds=seconds,
        turns=[turn / sum(turns) for turn in turns],
        parts={part: spent / sum(seconds) for part, spent in sorted(parts.items())},
        matrix_share=job.flops / median(seconds) / machine.matrix_rates[precision],
        memory=max(outcome.memory for outcome in repeats),
        gpu_memory=max(outcome.gpu_memory for outcome in repeats),
    )


def _ratio(peer: Figures, base: Figures) -> Ratio:
    value = median(peer.seconds) / median(base.seconds)
    if len(base.seconds) > 1:
        spread = [theirs / ours for theirs in peer.seconds for ours in base.seconds]
    else:  # clients that train together have no turns
        spread = [value * a / b for a, b in zip(peer.turns, base.turns, strict=False)] or [value]
    return Ratio(value, min(spread), max(spread))


def describe(name: str, job: Job, comparison: Comparison) -> str:
    work, contenders = comparison.work, comparison.contenders
    timed = len(contenders["fedad"].seconds)
    bases = [base for base in ("fedad", "fedad-fp32") if base in contenders]
    on_gpu = job.settings["device"] == "cuda"
    header = ["Contender", "Precision", "Seconds a round", *(f"Against {base}" for base in bases)]
    header += ["Of matrix rate", "Peak MiB", *["GPU MiB"] * on_gpu]
    rows = [
        [
            contender,
            figures.precision,
            spread(figures.seconds),
            *(str(figures.ratios.get(base, "")) for base in bases),
            f"{figures.matrix_share:.1%}",
            f"{figures.memory / 2**20:,.0f}",
            *[f"{figures.gpu_memory / 2**20:,.0f}"] * on_gpu,
        ]
        for contender, figures in contenders.items()
    ]
    lines = [
        f"## {name}\n",
        f"Each round, for all contenders: {len(job.samples)} clients, {work.samples:,} synthetic "
        f"samples in {work.steps:,} steps, {work.evaluated:,} scans validated, "
        f"{work.parameters:,} trainable parameters.",
        f"Rounds timed: {timed}. Warm-up rounds excluded: {job.warm_up}"
        + (", in which a peer trains one client per process." if job.short_warm_up else "."),
        "Figures are medians, with the extremes over "
        + ("the rounds.\n" if timed > 1 else "the clients' turns.\n"),
        table(header, rows),
    ]
    flowers = [contender for contender in contenders if contender.startswith("flower")]
    if len(flowers) > 1:
        best = min(flowers, key=lambda flower: median(contenders[flower].seconds))
        lines.append(f"\nFlower's best setting is the one to compare with: {best}.")
    parts = contenders["fedad"].parts
    if on_gpu:
        lines.append(
            f"\nWaiting for checkpoints takes {parts['checkpoints']:.1%} of fedad's round."
        )
    else:
        shares = ", ".join(f"{part} {share:.1%}" for part, share in parts.items())
        lines.append(f"\nOf fedad's round: {shares}; together {sum(parts.values()):.1%}.")
    return "\n".join(lines)


def spread(seconds: Sequence[float]) -> str:
    extremes = f" ({min(seconds):.3g} to {max(seconds):.3g})" if len(seconds) > 1 else ""
    return f"{median(seconds):.3g}{extremes}"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = (header, ["-" * width for width in widths], *rows)
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
