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
from numpy.typing import ArrayLike

from fedad.errors import FedadError, RunError
from fedad.files import atomic
from fedad.results import metrics, schema
from fedad.results.events import Events
from fedad.results.run import arrays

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
            recorder = Recorder(folder, facts)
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
    def __init__(self, folder: Path, facts: Facts) -> None:
        self.folder = folder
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
        self, predictions: pd.DataFrame, facts: Facts, cross_site: pd.DataFrame | None = None
    ) -> None:
        """Score the test predictions and mark the run as finished."""
        self._result |= facts
        classes = self._result["classes"]
        labels, probabilities = arrays(predictions, classes)
        if not np.isfinite(probabilities).all():
            raise RunError("the model's test predictions are not finite: try a lower lr")
        subjects = pd.factorize(predictions["subject"], sort=True)[0]

        def assess(rows: np.ndarray | slice) -> dict[str, Any]:
            return {
                "people": len(np.unique(subjects[rows])),
                "scans": len(labels[rows]),
                "test": metrics.scores(labels[rows], probabilities[rows]),
                "intervals": metrics.intervals(labels[rows], probabilities[rows], subjects[rows]),
            }

        scored = assess(slice(None))
        for column in ("client", "site"):
            if places := _places(predictions, column):
                scored[f"{column}s"] = {name: assess(rows) for name, rows in places.items()}
        write_table(self.folder / "predictions.csv", predictions)
        if cross_site is not None:
            write_table(self.folder / "cross_site.csv", _cross_scores(cross_site, classes))
        self._finish(scored, metrics.confusion(labels, probabilities))

    def finish_counts(
        self, confusions: Mapping[str, ArrayLike], aucs: Mapping[str, float | None], facts: Facts
    ) -> None:
        """Finish from each site's counts. Without rows there is no interval and no pooled AUC."""
        self._result |= facts

        def assess(matrix: ArrayLike, auc: float | None) -> dict[str, Any]:
            test = metrics.from_confusion(matrix) | {"auc": auc}
            scans = int(np.sum(matrix))
            return {"people": None, "scans": scans, "test": test, "intervals": dict.fromkeys(test)}

        sites = {name: assess(matrix, aucs[name]) for name, matrix in confusions.items()}
        pooled = np.sum([np.asarray(matrix) for matrix in confusions.values()], axis=0)
        self._finish(assess(pooled, None) | {"clients": sites, "sites": sites}, pooled)

    def _finish(self, scored: Facts, confusion: np.ndarray) -> None:
        majority = list(self._result["classes"]).index(self._result["majority"])
        self._result |= {
            **scored,
            "baseline": metrics.baseline(confusion.sum(axis=1), majority),
            "confusion": confusion.tolist(),
        }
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


def _places(predictions: pd.DataFrame, column: str) -> dict[str, np.ndarray]:
    """The positions of each client's or site's rows."""
    found = predictions.groupby(column, observed=True).indices
    return {str(name): rows for name, rows in found.items() if name != ""}


def _cross_scores(predictions: pd.DataFrame, classes: Sequence[str]) -> pd.DataFrame:
    labels, probabilities = arrays(predictions, classes)
    pairs = predictions.groupby(["trained_on", "client"], observed=True).indices
    return pd.DataFrame(
        {"trained_on": trained, "tested_on": tested, "scans": len(rows)}
        | metrics.scores(labels[rows], probabilities[rows])
        for (trained, tested), rows in pairs.items()
    )


def write_table(path: Path, table: pd.DataFrame) -> None:
    with atomic(path) as scratch:
        table.to_csv(scratch, index=False, lineterminator="\n")
