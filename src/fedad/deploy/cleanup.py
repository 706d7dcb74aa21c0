"""Ending a trial's processes and deleting its kits, even if the trial itself is killed.

A watchdog process does both once its standard input closes, which the operating system sees to.
"""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


@contextmanager
def workspace() -> Iterator[tuple[Path, Callable[[int], None]]]:
    """A temporary folder, and a function that takes the ID of a process to end with it."""
    folder = tempfile.mkdtemp(prefix="fedad-trial-")
    with subprocess.Popen(
        [sys.executable, "-P", __file__, folder],
        stdin=subprocess.PIPE,
        text=True,
        start_new_session=True,  # out of reach of a signal to the trial's process group
    ) as watchdog:
        before, tempfile.tempdir = tempfile.tempdir, folder
        try:
            yield Path(folder), lambda pid: print(pid, file=watchdog.stdin, flush=True)
        finally:
            tempfile.tempdir = before


def kill(processes: Iterable[psutil.Process]) -> None:
    """End these and their jobs' processes, which FLARE puts in sessions of their own."""
    for parent in processes:
        with suppress(psutil.NoSuchProcess):
            parent.suspend()  # so that it starts no more
            for process in (*parent.children(recursive=True), parent):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
                    while process.status() != psutil.STATUS_ZOMBIE:  # it may still write a file
                        with suppress(psutil.TimeoutExpired):
                            process.wait(0.01)


if __name__ == "__main__":
    watched = []
    for line in sys.stdin:
        with suppress(psutil.NoSuchProcess):
            watched.append(psutil.Process(int(line)))
    kill(watched)
    shutil.rmtree(sys.argv[1])
