"""Distance correlation, corrected for bias (Székely and Rizzo 2013, 2014).

The plain statistic tends to 1 as dimensions outnumber samples, even for independent data. This one
estimates its square, and is 0 on average under independence.
"""

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from fedad.results.bootstrap import FEWEST_PEOPLE

_VALUES_AT_ONCE = 2**22


def distances(samples: Tensor) -> np.ndarray:
    """Euclidean distances between all pairs of samples, of any shape and type."""
    flat = samples.flatten(1)
    products = torch.zeros(len(flat), len(flat), dtype=torch.float64)
    for part in flat.split(max(1, _VALUES_AT_ONCE // len(flat)), dim=1):
        centred = part.double() - part.double().mean(dim=0)
        products += centred @ centred.T
    squares = products.diagonal()
    return (squares[:, None] + squares - 2 * products).clamp_min(0).sqrt().numpy()


def correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Of two matrices of distances. NaN for fewer than four samples."""
    if len(first) < 4:
        return float("nan")
    a, b = _u_centred(first), _u_centred(second)
    scale = np.sqrt((a * a).sum() * (b * b).sum())
    return float((a * b).sum() / scale) if scale else 0.0


def interval(first: np.ndarray, second: np.ndarray, person: np.ndarray) -> list[float] | None:
    """95 %, by leaving out each person in turn: a bootstrap's repeats would look dependent."""
    people = np.unique(person)
    if len(people) < FEWEST_PEOPLE:
        return None
    others = (np.ix_(person != one, person != one) for one in people)
    variance = (len(people) - 1) * np.var([correlation(first[at], second[at]) for at in others])
    reach = stats.t.ppf(0.975, len(people) - 1) * np.sqrt(variance)
    return np.clip(correlation(first, second) + np.array([-reach, reach]), -1, 1).tolist()


def _u_centred(matrix: np.ndarray) -> np.ndarray:
    count, sums = len(matrix), matrix.sum(axis=0)
    centred = matrix - (sums[:, None] + sums) / (count - 2) + sums.sum() / (count - 1) / (count - 2)
    np.fill_diagonal(centred, 0)
    return centred
