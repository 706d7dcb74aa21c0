"""Messages and progress: a bar on a terminal, plain lines anywhere else."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console

# Markup is off because messages quote users' file names and labels.
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)

_SECONDS_BETWEEN_LINES = 5.0


def say(message: str) -> None:
    console.print(message)


@contextmanager
def progress(task: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yield `advance(note="")`, to be called after each of the `total - done` remaining steps."""
    if not console.is_terminal:
        yield _lines(task, total, done)
        return

    from rich import progress as bars
    from rich.table import Column

    rest = Column(ratio=1, no_wrap=True)
    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(bar_width=10),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
        # On a narrow terminal the note gives way, rather than the time left.
        bars.TextColumn("left  {task.fields[note]}", markup=False, table_column=rest),
    )
    with bars.Progress(
        *columns,
        console=console,
        expand=True,
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=3600,
    ) as bar:
        handle = bar.add_task(task, total=total, completed=done, note="")
        bar.advance(handle, 0)
        yield lambda note="": bar.update(handle, advance=1, note=note)


def _lines(task: str, total: int, first: int) -> Callable[..., None]:
    started = printed = time.monotonic()
    done = first

    def advance(note: str = "") -> None:
        nonlocal done, printed
        done += 1
        now = time.monotonic()
        if note or now - printed >= _SECONDS_BETWEEN_LINES:
            printed = now
            left = timedelta(seconds=round((now - started) / (done - first) * (total - done)))
            say("  ".join(filter(None, [f"{task} {done}/{total}", note, f"{left} left"])))

    return advance
