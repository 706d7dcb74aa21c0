"""Reading a run's folder."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from fedad.config import Config, from_stored
from fedad.errors import DataError
from fedad.files import user_path
from fedad.notes import Note
from fedad.results import schema
from fedad.results.schema import Result

# A job that died before its first write has no result.json, and is known by its name.
_BEGUN = {"config.yaml", "train.log"}
_TEXT_OF_PREDICTIONS = ("subject", "label", "predicted", "image", "site", "client")
_RUN_NAME = re.compile(r".+-s\d+(-f\d+)?-[0-9a-f]{10}")


class Run:
    """One training run, as stored. Each file is read once, when first asked for.

    A table that the run has not written is None. A damaged file raises `DataError`.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = user_path(path)

    def __fspath__(self) -> str:
        return str(self.path)

    @classmethod
    def find(cls, folder: str | os.PathLike[str]) -> list["Run"]:
        """Every run in or below a folder, in the order of their paths."""
        found, seen = [], set()
        for parent, children, files in os.walk(user_path(folder), followlinks=True):
            real = Path(parent).resolve()
            if real in seen:
                children.clear()
            elif "result.json" in files or (_RUN_NAME.fullmatch(real.name) and _BEGUN & set(files)):
                found.append(cls(parent))
            seen.add(real)
            children[:] = sorted(name for name in children if not name.startswith("."))
        return found

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Run":
        """A finished run that is a result, or a `DataError` that says why this folder is not."""
        run = cls(path)
        try:
            status = run.status
        except DataError as error:
            raise DataError(f"{error}. Repeat its `fedad train` command to make it anew.") from None
        if status == "missing":
            below = "".join(f"\n  {found.path}" for found in cls.find(run.path)[:10])
            hint = f" Name one of those in it, such as:{below}" if below else ""
            raise DataError(f"{run.path} is not a run's folder: it has no result.json.{hint}")
        if status != "finished":
            raise DataError(
                f"{run.path} is not finished ({status}): repeat its `fedad train` command first."
            )
        if audit := run.result.get("audit"):
            raise DataError(
                f"{run.path} is a control run of a {audit} audit, whose labels may be shuffled."
            )
        if "evaluation" in run.result:
            raise DataError(f"{run.path} is an evaluation, and holds no model: name its run.")
        return run

    @cached_property
    def result(self) -> Result:
        """The contents of `result.json`, in today's format whichever release wrote it."""
        return schema.read(self._mapping(schema.FILE, msgspec.json.decode), self.path / schema.FILE)

    @cached_property
    def config(self) -> dict[str, Any]:
        """The contents of `config.yaml`."""
        return self._mapping("config.yaml", msgspec.yaml.decode)

    def settings(self, **changes: object) -> Config:
        """The run's `Config`, with `changes` to top-level settings such as `device`.

        Nothing is imported. Call `plugins.require_allowed` before building a model from it.
        """
        return from_stored(self.config | changes, self.path / "config.yaml")

    @property
    def notes(self) -> list[Note]:
        """The run's notes. Anything that is passed on to others shows `note.public`."""
        return [Note(**fields) for fields in self.result.get("note_details", ())]

    @property
    def code(self) -> str | None:
        """Runs that differ in this were computed by different code, and must not be pooled."""
        return self.result.get("code")

    @property
    def status(self) -> str:
        """finished, running (which a killed run also says), interrupted, failed or missing."""
        return self.result["status"] if (self.path / schema.FILE).exists() else "missing"

    @property
    def defect(self) -> str | None:
        """What is damaged or, in a finished run, gone. None if nothing is. This never raises."""
        try:
            if self.status != "finished":
                return None
            _ = self.config
        except DataError as error:
            return str(error)
        files = self.result.get("files", dict.fromkeys(self._files_of_format_1(), 0))
        for name, size in files.items():
            if not (self.path / name).is_file():
                return f"{self.path / name} is missing"
            found = (self.path / name).stat().st_size
            # A table may have had its line ends converted on the way to another computer.
            if not found or (size and found != size and not name.endswith(".csv")):
                return f"{self.path / name} is damaged"
        return None

    @property
    def complete(self) -> bool:
        """Whether the run is finished and whole, so that its command has nothing to do."""
        return self.defect is None and self.status == "finished"

    @property
    def tested(self) -> bool:
        """Whether the run has test scores. One of a search has none until `fedad test`."""
        return "test" in self.result

    @property
    def searched(self) -> bool:
        """Whether the run was trained with `search=true`. This never raises."""
        return not self.defect and self.status != "missing" and bool(self.result.get("search"))

    def validation_score(self, name: str) -> float:
        """At the best round, or NaN. For an isolated run, the mean of the clients that have it."""
        outcomes = self.result.get("loops", {}).values() or [self.result]
        values = ((outcome.get("validation") or {}).get(name) for outcome in outcomes)
        defined = [value for value in values if value is not None]
        return float(np.mean(defined)) if defined else np.nan

    def answers(self, config: Config) -> bool:
        """Whether `config`, whose folder this is, has nothing left to do."""
        return self.complete and (self.searched if config.search else self.tested)

    @property
    def model_files(self) -> list[Path]:
        return schema.model_files(self.path)

    @cached_property
    def cohort(self) -> pd.DataFrame | None:
        """A row per scan, with its role and client. Like each table, None if the run has none."""
        text = ["image", "subject", "site", "label", "role", "client", "fingerprint"]
        kinds = {}
        with suppress(DataError):  # the split stays readable beside a damaged result.json
            kinds = self.result.get("data", {}).get("covariates", {})
        return self._table("cohort.csv", text, [c for c in kinds if kinds[c] == "category"])

    @cached_property
    def inherited(self) -> pd.DataFrame | None:
        """The people who trained or selected the weights that this run started from."""
        return self._table("inherited.csv", ("subject", "fingerprint", "role"))

    @cached_property
    def history(self) -> pd.DataFrame | None:
        """A row per round."""
        return self._table("history.csv", ("client", "absent"))

    @cached_property
    def predictions(self) -> pd.DataFrame | None:
        """A row per test scan."""
        return self._predictions("predictions.csv")

    @cached_property
    def validation(self) -> pd.DataFrame | None:
        """The best round's predictions for the validation people, like `predictions`."""
        return self._predictions("validation.csv")

    @cached_property
    def cross_site(self) -> pd.DataFrame | None:
        """Of an isolated run: the scores of each client's model at each client."""
        return self._table("cross_site.csv", ("trained_on", "tested_on"))

    def __repr__(self) -> str:
        try:
            details = [self.status]
        except DataError:
            details = ["unreadable"]
        if details == ["finished"]:
            test = self.result.get("test", {})
            shown = ("accuracy", "balanced_accuracy", "auc", "mae", "c_index")
            details += [f"{name}={test[name]:.3f}" for name in shown if test.get(name) is not None]
            if not self.tested:
                details.append("not tested")
            if self.result.get("synthetic"):
                details.append("synthetic")
        return f"<Run {self.path}: {', '.join(details)}>"

    def _files_of_format_1(self) -> list[str]:
        isolated = self.config.get("setting") == "isolated"
        model = "clients/1.safetensors" if isolated else "model.safetensors"
        return [model] if self.result.get("deployed") else [model, "predictions.csv"]

    def _mapping(self, name: str, decode: Any) -> dict[str, Any]:
        try:
            return decode((self.path / name).read_bytes(), type=dict[str, Any])
        except OSError as error:
            raise DataError(f"cannot read {self.path / name}: {error.strerror}") from None
        except (msgspec.DecodeError, UnicodeError) as error:
            raise DataError(f"{self.path / name} is damaged: {error}") from None

    def _predictions(self, name: str) -> pd.DataFrame | None:
        numbers = ("label", "predicted") if self.config.get("task") == "regression" else ()
        return self._table(name, [text for text in _TEXT_OF_PREDICTIONS if text not in numbers])

    def _table(
        self, name: str, text: Sequence[str], categories: Sequence[str] = ()
    ) -> pd.DataFrame | None:
        """`text` and `categories` are read as strings, and only the latter can be NA."""
        if not (self.path / name).exists():
            return None
        try:
            # Names such as "NA" and "007" must come back as they were written.
            table = pd.read_csv(
                self.path / name,
                dtype=dict.fromkeys([*text, *categories], str),
                keep_default_na=False,
                na_values=[""],
            )
        except (OSError, ValueError) as error:
            raise DataError(f"{self.path / name} is damaged: {error}") from None
        return table.fillna(dict.fromkeys(text, ""))


def arrays(predictions: pd.DataFrame, classes: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """The class codes and probabilities in a table of predictions."""
    codes = {name: code for code, name in enumerate(classes)}
    labels = np.array([codes[label] for label in predictions["label"].tolist()], dtype=np.int64)
    columns = [predictions[f"p_{name}"].to_numpy(dtype=float) for name in classes]
    return labels, np.stack(columns, axis=1)
