"""Named arrays with remarks on how they were made, as the cache stores them."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from fedad.files import atomic


@dataclass(frozen=True)
class Record:
    arrays: dict[str, np.ndarray]
    notes: tuple[str, ...]

    def save(self, path: Path, scratch_folder: Path) -> None:
        arrays = {name: np.ascontiguousarray(array) for name, array in self.arrays.items()}
        with atomic(path, scratch_folder) as scratch:
            scratch.write_bytes(safetensors.numpy.save(arrays, {"notes": json.dumps(self.notes)}))


def stored_notes(path: Path) -> tuple[str, ...] | None:
    """A record's notes, without reading its arrays. None if it is absent or cut short."""
    try:
        with safe_open(path, "numpy") as file:
            return tuple(json.loads(file.metadata()["notes"]))
    except (OSError, SafetensorError):
        return None
