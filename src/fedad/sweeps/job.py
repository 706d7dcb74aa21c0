"""One job of a sweep: a run with a log of its own, whose failure is a result and not an error."""

import gc
import io
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from filelock import FileLock

from fedad import pipeline
from fedad.config.load import Point
from fedad.console import console
from fedad.data.dataset import Loader
from fedad.errors import FedadError, RunError
from fedad.results.run import Run


@dataclass(frozen=True)
class Job:
    point: Point
    folder: Path

    @property
    def name(self) -> str:
        return self.point.name or self.folder.name

    @property
    def log(self) -> Path:
        return self.folder / "train.log"

    @property
    def done(self) -> bool:
        return Run(self.folder).answers(self.point.config)

    def run(self, loader: Loader, echo: bool) -> str | None:
        """Train, and return what went wrong, if anything."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            # A job that is launched again waits here for a copy that is still running.
            with FileLock(self.folder / ".job.lock"), _logged(self.log, echo):
                config = self.point.config
                if pipeline.locate(config, loader) != self.folder:
                    raise RunError(
                        "The job's data, weights or code differ from those that the sweep checked."
                    )
                pipeline.run(config, loader.load(config))
        except Exception as error:
            return _summary(error)
        finally:
            # A model in a reference cycle would otherwise still be there when the next is built.
            gc.collect()
        return None


class _Copies(io.TextIOBase):
    """Not a terminal, so progress comes as lines, which suit a log."""

    def __init__(self, *streams: TextIO) -> None:
        self._streams = streams

    def write(self, text: str) -> int:
        for stream in self._streams:
            stream.write(text)
            stream.flush()
        return len(text)

    def fileno(self) -> int:
        """The console asks for this to stop cleanly when a pipe closes, as after `| head`."""
        return self._streams[-1].fileno()


@contextmanager
def _logged(path: Path, echo: bool) -> Iterator[None]:
    with (
        path.open("a", encoding="utf-8") as log,
        redirect_stdout(_Copies(log, sys.stdout) if echo else _Copies(log)),
    ):
        # In a notebook the console would bypass standard output, and so the log.
        in_notebook, console.is_jupyter = console.is_jupyter, False
        try:
            yield
        except Exception as error:
            print(error if isinstance(error, FedadError) else traceback.format_exc(), file=log)
            raise
        finally:
            console.is_jupyter = in_notebook


def _summary(error: Exception) -> str:
    return str(error) if isinstance(error, FedadError) else f"{type(error).__name__}: {error}"
