"""The server's part of `agg=ridge`: a linear model in closed form, from the sum of X'X and X'Y.

Those sums are the same however the people are divided, so the fit is the pooled one (Fanì et al.
2024). They come per fold, which is all that cross-validation and calibration need.
"""

from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from fedad.errors import ConfigError
from fedad.models.network import Network
from fedad.models.tensors import Tensors, size_in_bytes
from fedad.objectives import Objective
from fedad.objectives.base import HeldOutMoments
from fedad.seeds import generator
from fedad.training import requests
from fedad.training.aggregators import Ridge
from fedad.training.recipe import Recipe
from fedad.training.requests import Backend
from fedad.training.ridge_sums import block_widths

MOST_INPUTS = 2**18
_MOST_BASIS_VALUES = 2**25
_SPARE_DIRECTIONS = 10  # beyond the number of samples, so that a basis spans them all with ease
# The penalties tried, as multiples of a block's summed squares. The search starts at 1.
_STRENGTHS = tuple(10 ** (power / 2) for power in range(4, -11, -1))


@dataclass(frozen=True)
class Fit:
    weights: Tensors  # the network's linear layers, calibrated
    penalties: dict[str, float]  # for each block, as scikit-learn's alpha
    traffic: int  # bytes to and from one client


def check_size(network: Network) -> None:
    for name, width in block_widths(network).items():
        if width > MOST_INPUTS:
            remedy = "backbone.grid or backbone.pool" if name == "image" else "data.features"
            raise ConfigError(
                f"agg=ridge would read {width:,} {name} values a scan, and the limit is "
                f"{MOST_INPUTS:,}. Reduce {remedy}."
            )


def fit(network: Network, objective: Objective, recipe: Recipe, backend: Backend) -> Fit:
    """Ask the sites for their sums, and solve for the head and the table's layer."""
    settings, seed, traffic = recipe.aggregator, recipe.rounds.seed, 0
    assert isinstance(settings, Ridge)

    def total(request: requests.RidgeRequest, tensors: Tensors) -> Tensors:
        nonlocal traffic
        answer = {name: t.cpu() for name, t in backend.total(request, tensors).items()}
        traffic += size_in_bytes(tensors) + size_in_bytes(answer)
        return answer

    counts, widths = total(requests.CountPeople(), {}), block_widths(network)
    most = min(settings.dimensions, round(counts["samples"].item()) + _SPARE_DIRECTIONS)
    directions = {
        name: random_signs(width, min(most, _MOST_BASIS_VALUES // width), seed)
        for name, width in widths.items()
        if width > settings.dimensions
    }
    # A randomised range finder (Halko et al. 2011). With as many directions as samples it spans
    # them all and loses nothing. With fewer it keeps about the leading principal components.
    sketches = total(requests.SumSketches(), directions) if directions else {}
    bases = {name: torch.linalg.qr(sketches.pop(name)).Q.float() for name in directions}
    widths |= {name: basis.shape[1] for name, basis in bases.items()}

    balance = _stratum_weights(counts["people"].numpy(), recipe.batches.oversample)
    products = total(requests.SumProducts(seed, balance), bases)["products"]
    problem = Problem(symmetric(products), widths, centered=settings.within_site)
    fixed = settings.penalty
    penalties = dict.fromkeys(widths, fixed) if fixed else problem.choose_penalties()
    slopes, intercept = problem.calibrated(penalties, objective)
    blocks = dict(zip(widths, slopes.split(list(widths.values())), strict=True))
    blocks |= {name: basis.double() @ blocks[name] for name, basis in bases.items()}
    return Fit(named_layers(network, blocks, intercept), penalties, traffic)


@dataclass(frozen=True)
class _Moments:
    """Some people's total weight, and the mean and covariance of their [inputs, targets]."""

    weight: float
    mean: Tensor
    covariance: Tensor

    @classmethod
    def of(cls, products: Tensor, centered: bool) -> "_Moments":
        scaled = products / products[0, 0]
        mean, squares = scaled[0, 1:], scaled[1:, 1:]
        return cls(products[0, 0].item(), mean, squares if centered else squares - mean.outer(mean))


class Problem:
    """Weighted ridge regression with a free intercept, from Z'Z for each fold.

    Z has the columns [1, inputs, targets], and `widths` gives the blocks of the inputs. If
    `centered`, the products of inputs and targets are already taken around their means.
    """

    def __init__(self, products: Tensor, widths: dict[str, int], centered: bool = False) -> None:
        self.widths, width = widths, sum(widths.values())
        self.x, self.y = slice(width), slice(width, None)
        everybody, folds = products.sum(dim=0), [fold for fold in products if fold[0, 0] > 0]
        moments = partial(_Moments.of, centered=centered)
        self.all = moments(everybody)
        pairs = ((moments(everybody - fold), moments(fold)) for fold in folds)
        self.folds = list(pairs) if len(folds) > 1 else []

    def slopes(self, moments: _Moments, penalties: dict[str, float]) -> Tensor:
        """Shaped (inputs, targets). A fold's penalty shrinks with its share of the people."""
        diagonal = np.repeat([penalties[name] for name in self.widths], list(self.widths.values()))
        matrix = moments.covariance[self.x, self.x].clone()
        matrix.diagonal().add_(torch.from_numpy(diagonal / self.all.weight))
        factor, failed = torch.linalg.cholesky_ex(matrix)
        if failed:
            raise ConfigError("agg.penalty is too small for these inputs: raise it, or use null")
        return torch.cholesky_solve(moments.covariance[self.x, self.y], factor)

    def held_out(self, penalties: dict[str, float]) -> HeldOutMoments:
        """How each fold's scores, under the model of the other folds, go with its targets.

        Scores leave out the intercept. It falls when a fold's own mean rises, which would make
        even a useless model look reliably wrong.
        """
        x, y = self.x, self.y
        spread = torch.zeros_like(self.all.covariance[y, y])
        cross, mean = torch.zeros_like(spread), torch.zeros_like(spread[0])
        for rest, fold in self.folds:
            slopes, share = self.slopes(rest, penalties), fold.weight / self.all.weight
            score, target = (fold.mean - rest.mean)[x] @ slopes, (fold.mean - self.all.mean)[y]
            spread += share * (slopes.T @ fold.covariance[x, x] @ slopes + score.outer(score))
            cross += share * (slopes.T @ fold.covariance[x, y] + score.outer(target))
            mean += share * score
        return HeldOutMoments(
            people=self.all.weight,
            target_mean=self.all.mean[y].numpy(),
            target_covariance=self.all.covariance[y, y].numpy(),
            score_covariance=(spread - mean.outer(mean)).numpy(),
            cross_covariance=cross.numpy(),
        )

    def choose_penalties(self) -> dict[str, float]:
        """The least held-out squared error, by changing one block's penalty at a time."""
        variances = self.all.covariance.diagonal()[self.x].split(list(self.widths.values()))
        # The floor serves a block that is constant.
        units = [max(v.sum().item(), 1e-3) * self.all.weight for v in variances]

        def penalties(strengths: tuple[float, ...]) -> dict[str, float]:
            return {name: s * u for name, s, u in zip(self.widths, strengths, units, strict=True)}

        @cache
        def error(strengths: tuple[float, ...]) -> float:
            moments = self.held_out(penalties(strengths))
            change = np.trace(moments.score_covariance - 2 * moments.cross_covariance)
            # Rounded, so that the order of summation never settles a tie.
            return round(change / max(np.trace(moments.target_covariance), 1e-6), 9)

        best = (1.0,) * len(units)
        for block in [*range(len(units))] * 2:
            best = min(((*best[:block], s, *best[block + 1 :]) for s in _STRENGTHS), key=error)
        return penalties(best)

    def calibrated(
        self, penalties: dict[str, float], objective: Objective
    ) -> tuple[Tensor, Tensor]:
        """The slopes and the intercept that give the head's outputs, fitted on everybody."""
        matrix, bias = map(torch.from_numpy, objective.calibrate(self.held_out(penalties)))
        slopes = self.slopes(self.all, penalties) @ matrix
        return slopes, bias - self.all.mean[self.x] @ slopes


def _stratum_weights(people: np.ndarray, balance: bool) -> list[float]:
    """With `balance`, every stratum that occurs weighs the same, and the total stays."""
    each = people.sum() / np.count_nonzero(people)
    return [float(each / count) if balance and count else 1.0 for count in people]


def random_signs(rows: int, columns: int, seed: int) -> Tensor:
    bits = generator(seed, "ridge directions").integers(2, size=(rows, columns), dtype=np.int8)
    return torch.from_numpy(2 * bits - 1)


def symmetric(triangles: Tensor) -> Tensor:
    side = int((2 * triangles.shape[1]) ** 0.5)
    row, column = torch.triu_indices(side, side)
    full = triangles.new_zeros(len(triangles), side, side)
    full[:, row, column] = full[:, column, row] = triangles
    return full


def named_layers(network: Network, blocks: Tensors, intercept: Tensor) -> Tensors:
    """The fit under the network's names. The image's bias counts only for those who have one."""
    layers = {}
    if network.table is not None:
        slopes, name = blocks["table"], f"table.{len(network.table) - 1}"
        if "image" in blocks:
            layers["head.image.1.bias"], slopes = slopes[-1], slopes[:-1]
        layers |= {f"{name}.weight": slopes.T, f"{name}.bias": intercept}
    if "image" in blocks:
        names = [n for n, _ in network.named_parameters() if n.startswith("head.image.1.weight")]
        weights = dict(zip(names, blocks["image"].T.chunk(len(names), dim=1), strict=True))
        layers = weights | {"head.image.1.bias": intercept} | layers
    like = next(network.head.parameters() if network.table is None else network.table.parameters())
    return {name: tensor.to(like).contiguous() for name, tensor in layers.items()}
