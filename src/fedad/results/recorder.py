"""Writing a run's folder: one process at a time, and never half a file."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd
from filelock import FileLock, Timeout

from fedad.errors import FedadError, RunError
from fedad.files import atomic
from fedad.results import schema
from fedad.results.estimates import Predictions, estimate
from fedad.results.events import Events
from fedad.results.scorers import Scorer, scorer_for
from fedad.results.scoring import client_matters, score

Facts = Mapping[str, Any]


@contextmanager
def record(
    folder: Path, config: object, cohort: pd.DataFrame | None, facts: Facts
) -> Iterator["Recorder"]:
    """Hold a run's folder, and store how the block ended. `config` is a `Config` or a dict."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # The operating system holds this lock, so it ends with the process, however that dies.
        with _lock(folder):
            for leftover in folder.rglob(".partial-*"):
                leftover.unlink()
            recorder = Recorder(folder, config, cohort, facts)
            with atomic(folder / "config.yaml") as scratch:
                scratch.write_bytes(msgspec.yaml.encode(config))
            if cohort is not None:
                write_table(folder / "cohort.csv", cohort)
            recorder._store("running")
            try:
                yield recorder
            except BaseException as error:
                # On a full disk this write fails too, and must not hide the first error.
                with suppress(OSError):
                    recorder._stop(error)
                raise
    except OSError as error:
        raise RunError(
            f"cannot write {folder}: {error}. Repeat the command to go on from the last round."
        ) from error


def _lock(folder: Path) -> Any:
    try:
        return FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise RunError(f"another process is writing {folder}") from None


class Recorder:
    """Stores a run's history and results. `record` makes one."""

    def __init__(
        self, folder: Path, config: object, cohort: pd.DataFrame | None, facts: Facts
    ) -> None:
        self.folder = folder
        self._config = msgspec.to_builtins(config)
        self._training = None if cohort is None else cohort[cohort["role"] == "train"]
        self._result = {"status": "running", **facts}
        self._events = Events(folder / "tensorboard") if find_spec("tensorboard") else None

    def history(self, rows: Sequence[Facts]) -> None:
        """Store every round so far."""
        if not rows:
            return
        columns = list(dict.fromkeys(column for row in rows for column in row))
        with (
            atomic(self.folder / "history.csv") as scratch,
            scratch.open("w", newline="", encoding="utf-8") as file,
        ):
            writer = csv.DictWriter(file, columns, lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
        if self._events:
            self._events.update(rows)

    def finish(
        self,
        predictions: pd.DataFrame,
        facts: Facts,
        cross_site: pd.DataFrame | None = None,
        validation: pd.DataFrame | None = None,
    ) -> None:
        """Score the test predictions, store the tables and mark the run as finished.

        `cross_site` has each isolated model's predictions at every client, with `trained_on`.
        """
        self._result |= facts
        scorer = scorer_for(self._result)
        if not np.isfinite(scorer.arrays(predictions)[1]).all():
            raise RunError("the model's test predictions are not finite: try a lower lr")
        by_client = client_matters(self.folder, self._config, self._result)
        self._result |= score(self._result, predictions, self._training, by_client)
        write_table(self.folder / "predictions.csv", predictions)
        if validation is not None:
            write_table(self.folder / "validation.csv", validation)
        if cross_site is not None:
            write_table(self.folder / "cross_site.csv", _cross_scores(scorer, cross_site))
        self._store("finished")

    def finish_scored(self, scores: Facts, facts: Facts) -> None:
        """Mark the run as finished, with the scores of predictions that stay at their sites."""
        self._result |= {**facts, **scores}
        self._store("finished")

    def finish_untested(self, validation: pd.DataFrame, facts: Facts) -> None:
        """Mark a run of a search as finished, with nothing but its validation predictions."""
        self._result |= facts
        write_table(self.folder / "validation.csv", validation)
        self._store("finished")

    def _stop(self, error: BaseException) -> None:
        if self._result["status"] == "finished":
            return
        if isinstance(error, Exception):
            explained = isinstance(error, FedadError)
            self._result["error"] = str(error) if explained else f"{type(error).__name__}: {error}"
        self._store("failed" if isinstance(error, Exception) else "interrupted")

    def _store(self, status: str) -> None:
        schema.write(self.folder, self._result | {"status": status})
        self._result["status"] = status


def _cross_scores(scorer: Scorer, table: pd.DataFrame) -> pd.DataFrame:
    predictions = Predictions.of(scorer, table)
    pairs = table.groupby(["trained_on", "client"], observed=True).indices
    return pd.DataFrame(
        {"trained_on": trained, "tested_on": tested, "scans": len(rows)}
        | estimate(scorer, predictions.take(rows)).overall
        for (trained, tested), rows in pairs.items()
    )


def write_table(path: Path, table: pd.DataFrame) -> None:
    with atomic(path) as scratch:
        table.to_csv(scratch, index=False, lineterminator="\n")
