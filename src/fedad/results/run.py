"""Reading a run's folder."""

import os
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from fedad.errors import DataError
from fedad.files import user_path
from fedad.notes import Note

FORMAT = 1
# A job that died before its first write has no result.json, and is known by its name.
_BEGUN = {"config.yaml", "train.log"}
_RUN_NAME = re.compile(r".+-s\d+(-f\d)?-[0-9a-f]{10}")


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

    @cached_property
    def result(self) -> dict[str, Any]:
        result = self._mapping("result.json", msgspec.json.decode)
        if result.get("format") != FORMAT:
            raise DataError(
                f"{self.path / 'result.json'} has format {result.get('format')}, and this "
                f"version of fedad reads format {FORMAT}: use the version that wrote it"
            )
        return result

    @cached_property
    def config(self) -> dict[str, Any]:
        return self._mapping("config.yaml", msgspec.yaml.decode)

    @property
    def notes(self) -> list[Note]:
        """The run's notes. Anything that leaves the user's machine shows `note.public`."""
        return [Note(note.partition(": ")[0]) for note in self.result.get("notes", ())]

    @property
    def status(self) -> str:
        """finished, running (which a killed run also says), interrupted, failed or missing."""
        stored = (self.path / "result.json").exists()
        return str(self.result.get("status")) if stored else "missing"

    @cached_property
    def cohort(self) -> pd.DataFrame | None:
        text = ("image", "subject", "site", "label", "role", "client", "fingerprint")
        return self._table("cohort.csv", text)

    @cached_property
    def history(self) -> pd.DataFrame | None:
        return self._table("history.csv", ("client", "absent"))

    @cached_property
    def predictions(self) -> pd.DataFrame | None:
        text = ("subject", "label", "predicted", "image", "site", "client")
        return self._table("predictions.csv", text)

    @cached_property
    def cross_site(self) -> pd.DataFrame | None:
        return self._table("cross_site.csv", ("trained_on", "tested_on"))

    def __repr__(self) -> str:
        try:
            details = [self.status]
        except DataError:
            details = ["unreadable"]
        if details == ["finished"]:
            test = self.result["test"]
            shown = ("accuracy", "balanced_accuracy", "auc")
            details += [f"{name}={test[name]:.3f}" for name in shown if test[name] is not None]
            details += ["synthetic"] * bool(self.result.get("synthetic"))
        return f"<Run {self.path}: {', '.join(details)}>"

    def _mapping(self, name: str, decode: Any) -> dict[str, Any]:
        try:
            return decode((self.path / name).read_bytes(), type=dict[str, Any])
        except OSError as error:
            raise DataError(f"cannot read {self.path / name}: {error.strerror}") from None
        except (msgspec.DecodeError, UnicodeError) as error:
            raise DataError(f"{self.path / name} is damaged: {error}") from None

    def _table(self, name: str, text: Sequence[str]) -> pd.DataFrame | None:
        if not (self.path / name).exists():
            return None
        try:
            # Names such as "NA" and "007" must come back as they were written.
            table = pd.read_csv(
                self.path / name,
                dtype=dict.fromkeys(text, str),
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
