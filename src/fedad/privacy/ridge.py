"""`agg=ridge` from one noisy Z'Z, where Z has a row [1, inputs, targets] (Dwork et al. 2014).

Cross-validation would multiply the noise, so the penalty follows from the noise's own size.
"""

import math
from collections.abc import Callable
from itertools import accumulate, product

import torch
from torch import Tensor

from fedad.models.network import Network
from fedad.models.tensors import Tensors, size_in_bytes
from fedad.objectives import Objective
from fedad.objectives.base import HeldOutMoments
from fedad.privacy.mechanism import clip_rows
from fedad.training import ridge
from fedad.training.aggregators import Ridge
from fedad.training.recipe import Recipe
from fedad.training.ridge_sums import RidgeSums, block_widths

_CONSTANT, _INPUTS, _TARGETS = 0.45, 0.7, 0.6  # each part's typical length in a row


class ClippedProducts(RidgeSums):
    """A client's part. A person's rows are clipped to length 1 and share a weight of 1."""

    @torch.no_grad()
    def exact(self, given: Tensors) -> Tensor:
        """Z'Z, packed. `given` has the inputs' typical `length`, and a basis for a wide block."""
        bases = {name: t.cpu().double() for name, t in given.items()}
        length = bases.pop("length")
        targets = self.objective.ridge_targets(self.targets[self.rows])
        widths = block_widths(self.network) | {name: b.shape[1] for name, b in bases.items()}
        side = 1 + sum(widths.values()) + targets.shape[1]
        total = torch.zeros(side, side, dtype=torch.float64)
        for chosen, inputs in self.chunks():
            inputs |= {name: inputs[name] @ basis for name, basis in bases.items()}
            own = self.per_sample(targets[chosen])
            parts = [block * _INPUTS / length for block in inputs.values()]
            rows = clip_rows(
                torch.cat([own.new_full((len(own), 1), _CONSTANT), *parts, own * _TARGETS], dim=1)
            )
            weights = self.per_sample(self.shares[chosen] / self.slices)[:, None]
            total.addmm_(rows.T, rows * weights)
        row, column = torch.triu_indices(side, side)
        # Packed so as to keep the matrix's norm, which halves the noise off the diagonal.
        return total[row, column] * torch.where(row == column, 1, math.sqrt(2))


def fit(
    network: Network,
    objective: Objective,
    recipe: Recipe,
    length: float,
    people: float,
    ask: Callable[[Tensors], tuple[Tensor, float]],
) -> ridge.Fit:
    """`ask` gives the noisy mean of `ClippedProducts.exact`, and its standard error."""
    settings, widths = recipe.aggregator, block_widths(network)
    assert isinstance(settings, Ridge)
    bases = {
        name: ridge.random_signs(width, settings.dimensions, recipe.rounds.seed)
        / math.sqrt(settings.dimensions)
        for name, width in widths.items()
        if width > settings.dimensions
    }
    widths |= dict.fromkeys(bases, settings.dimensions)
    packed, error = ask(bases | {"length": torch.tensor(length)})
    matrix, error = ridge.symmetric(packed[None])[0] / math.sqrt(2), error / math.sqrt(2)
    matrix.diagonal().mul_(math.sqrt(2))

    x, y = slice(1, 1 + sum(widths.values())), slice(1 + sum(widths.values()), None)
    weight = (matrix[0, 0] / _CONSTANT**2).clamp(0.5, 1)  # what clipping left of a person
    mean = matrix[0] / _CONSTANT / weight
    mean[x] *= _signal_share(mean[x], error / _CONSTANT / weight)
    moments = matrix / weight - mean.outer(mean)
    error /= weight.item()
    variances, axes = torch.linalg.eigh(_denoised(moments[x, x], widths, error))
    variances = variances.clamp_min(0)
    unit = (_INPUTS / length) ** 2 / people  # scikit-learn's alpha of 1, in these units
    penalty = unit * (settings.penalty or length**2)
    penalty += 1.5 * error * math.sqrt(min(widths.values()))
    slopes = axes @ (axes.T @ moments[x, y] / (variances + penalty)[:, None])

    # The fit has seen its own noise and its own people, which flatters it by a known amount.
    targets = _positive(moments[y, y])
    cross = slopes.T @ moments[x, y] - targets * (variances / (variances + penalty)).sum() / people
    cross.diagonal().sub_(error**2 * (1 / (variances + penalty)).sum())
    scores = slopes.T @ axes @ (variances[:, None] * (axes.T @ slopes))
    # Noise can make the targets explain more than all of a score's variance.
    explained = cross.square() @ (1 / (targets.diagonal() + mean[y].square()))
    scores.diagonal().clamp_(min=explained * (1.05 + 40 * error))
    held_out = HeldOutMoments(
        people,
        (mean[y] / _TARGETS).numpy(),
        *((moment / _TARGETS**2).numpy() for moment in (targets, scores, cross)),
    )
    mapping, bias = map(torch.from_numpy, objective.calibrate(held_out))
    slopes = slopes / _TARGETS @ mapping
    intercept, slopes = bias - mean[x] @ slopes, slopes * _INPUTS / length
    blocks = dict(zip(widths, slopes.split(list(widths.values())), strict=True))
    blocks |= {name: basis.double() @ blocks[name] for name, basis in bases.items()}
    traffic = size_in_bytes(bases) + 4 * len(packed)
    penalties = dict.fromkeys(widths, penalty / unit)
    return ridge.Fit(ridge.named_layers(network, blocks, intercept), penalties, traffic)


def _denoised(covariance: Tensor, widths: dict[str, int], error: float) -> Tensor:
    """Each pair of blocks, shrunk towards independent inputs as far as it is noise."""
    ends = list(accumulate(widths.values()))
    blocks = [slice(end - width, end) for end, width in zip(ends, widths.values(), strict=True)]
    independent = torch.cat(
        [covariance[b, b].diagonal().mean().expand(b.stop - b.start) for b in blocks]
    ).diag()
    rest = covariance - independent
    for rows, columns in product(blocks, blocks):
        rest[rows, columns] *= _signal_share(rest[rows, columns], error)
    return independent + rest


def _signal_share(noisy: Tensor, error: Tensor | float) -> Tensor:
    return (1 - error**2 / noisy.square().mean().clamp_min(1e-30)).clamp_min(0)


def _positive(matrix: Tensor) -> Tensor:
    values, axes = torch.linalg.eigh(matrix)
    return axes * values.clamp_min(1e-6) @ axes.T
