"""The union of the sites' names, such as labels, without showing which site has which.

Each site adds its names to an invertible Bloom lookup table (Goodrich and Mitzenmacher, 2011).
Such tables can be summed under masks, and the names read from the sum.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Collection

import numpy as np
import torch

from fedad.errors import RunError
from fedad.training.sums import Sums

Shape = tuple[int, int]  # cells in each row of the table, and 32-bit words in a name

_ROWS, _TRIES = 3, 8
_LONGEST = 1024  # words in a name
_MOST_WORDS = 20_000_000


def tabulate(names: Collection[str], shape: Shape | None) -> Sums:
    """One site's table or, without a shape, how many names it has of each length."""
    encoded = [name.encode() + b"\1" for name in set(names)]
    if shape is None:
        lengths = [min(-(-len(name) // 4), _LONGEST) for name in encoded]
        return {"lengths": torch.tensor(np.bincount(lengths, minlength=_LONGEST + 1))}
    cells, width = shape
    table = np.zeros((_ROWS, cells, 2 + width), np.int64)
    for name in encoded:
        places, entry = _entry(name.ljust(4 * width, b"\0"), cells)
        table[range(_ROWS), places] += entry
    return {"table": torch.from_numpy(table)}


def gather(total: Callable[[Shape | None], Sums]) -> Counter[str]:
    """How many sites have each name. `total` sums the sites' `tabulate` for a shape."""
    lengths = total(None)["lengths"].long().cpu().numpy()
    if not lengths.any():
        return Counter()
    count, width = int(lengths.sum()), int(np.flatnonzero(lengths)[-1])
    if width == _LONGEST or _ROWS * count * width > _MOST_WORDS:
        raise RunError(
            "The sites' labels or categories are too many or too long. Take IDs, dates and free "
            "text out of data.features."
        )
    for attempt in range(1, 1 + _TRIES):  # now and then, a few names share all their cells
        names = _read(total((count + 16 * attempt, width))["table"].long().cpu().numpy())
        if names is not None:
            return names
    raise RunError("The sum of the sites' names cannot be read.")


def _entry(padded: bytes, cells: int) -> tuple[np.ndarray, np.ndarray]:
    """A name's cell in each row, and what it adds there: a count, a checksum and the name."""
    hashed = np.frombuffer(hashlib.sha256(b"%d:" % cells + padded).digest(), "<u4")
    return hashed[:_ROWS] % cells, np.r_[1, hashed[-1], np.frombuffer(padded, "<u4")].astype(int)


def _read(table: np.ndarray) -> Counter[str] | None:
    """Take out each name that has a cell to itself, which frees the cells of others."""
    names: Counter[str] = Counter()
    pending = np.argwhere(table[..., 0] > 0).tolist()
    while pending:
        cell = table[tuple(pending.pop())]
        if (sites := int(cell[0])) > 0:
            padded = (cell[2:] // sites).astype("<u4").tobytes()
            places, entry = _entry(padded, table.shape[1])
            if np.array_equal(cell, sites * entry):
                names[padded.rstrip(b"\0")[:-1].decode(errors="replace")] = sites
                table[range(_ROWS), places] -= sites * entry
                pending += np.c_[range(_ROWS), places].tolist()
    return None if table.any() else names
