"""A site's part of `agg=ridge`: sums over its training people, from which `ridge.py` solves."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fedad.models.network import Network
from fedad.models.tensors import Tensors
from fedad.objectives import Objective
from fedad.seeds import derive_seed
from fedad.training import requests
from fedad.training.inputs import Inputs
from fedad.training.sums import Sums, from_numbers

FOLDS = 5
_CHUNK_VALUES = 2**23


def block_widths(network: Network) -> dict[str, int]:
    """The linear model's inputs come in blocks, each with a penalty of its own.

    The table's last input says whether the person has an image, if the model reads both.
    """
    widths = {}
    if network.head.image is not None:
        widths["image"] = len(network.head.center)
    if network.table is not None:
        widths["table"] = network.table_width * network.backbone.table.pieces + len(widths)
    return widths


def fold_of(subject: str, seed: int) -> int:
    """A person's fold for choosing the penalty. It is the same at whichever site they are."""
    return derive_seed(seed, "ridge fold", subject) % FOLDS


def contribution(inputs: Tensors, targets: Tensor, weights: Tensor) -> Tensor:
    """Z, with a row [1, inputs, targets] per sample, times the root of the sample's weight.

    A person adds Z'Z over their own rows to the sums, and nothing else. The weights of their rows
    add up to 1, times their class's weight, however many scans and slices they have.
    """
    ones = weights.new_ones(len(weights), 1)
    return torch.cat([ones, *inputs.values(), targets], dim=1) * weights.sqrt()[:, None]


class _Groups:
    """Sums by group. X'X less `between`'s own product is X'X around each group's mean."""

    def __init__(self, count: int, width: int) -> None:
        self.weights = torch.zeros(count, 1, dtype=torch.float64)
        self.sums = torch.zeros(count, width, dtype=torch.float64)

    def add(self, groups: Tensor, weights: Tensor, weighted_values: Tensor) -> None:
        self.weights.index_add_(0, groups, weights)
        self.sums.index_add_(0, groups, weighted_values)

    def between(self) -> Tensor:
        """Each group's mean, times the root of its weight."""
        return self.sums / self.weights.where(self.weights > 0, 1).sqrt()


class RidgeSums:
    """Answers the ridge requests for the training `rows`. `subjects` names every row's person.

    If `sites` names every row's site, products are taken around each site's own means. Those
    means stay here.
    """

    def __init__(
        self,
        inputs: Inputs,
        network: Network,
        objective: Objective,
        subjects: np.ndarray,
        rows: np.ndarray,
        sites: np.ndarray | None = None,
    ) -> None:
        self.arrays, self.network, self.objective = inputs.arrays, network, objective
        self.targets, self.features = inputs.targets, inputs.features
        self.subjects, person, scans = np.unique(
            subjects[rows], return_inverse=True, return_counts=True
        )
        order = person.argsort(kind="stable")
        self.rows, self.person = rows[order], person[order]
        self.within_site = sites is not None
        labels = np.zeros(len(rows)) if sites is None else sites[self.rows]
        self.sites, self.site = np.unique(labels, return_inverse=True)
        self.shares = 1 / scans[self.person]  # a person's scans share a weight of 1
        strata = objective.strata(self.targets[self.rows])
        self.strata = np.zeros(len(rows), int) if strata is None else strata
        self.slices = 1 if self.features is None else self.features.shape[1]

    @torch.no_grad()
    def answer(self, request: requests.RidgeRequest, tensors: Tensors) -> Sums:
        match request:
            case requests.CountPeople():
                people = np.bincount(self.strata, self.shares, minlength=self.objective.width)
                return from_numbers({"people": people, "samples": len(self.rows) * self.slices})
            case requests.SumSketches():
                return self._sketches({name: t.cpu().double() for name, t in tensors.items()})
            case requests.SumProducts():
                return self._products(request, {n: t.cpu().double() for n, t in tensors.items()})

    def _sketches(self, directions: Tensors) -> Sums:
        total = {name: torch.zeros_like(matrix) for name, matrix in directions.items()}
        sites = {name: _Groups(len(self.sites), len(matrix)) for name, matrix in total.items()}
        for chosen, inputs in self.chunks():
            weights = self.per_sample(self.shares[chosen] / self.slices)[:, None]
            for name, matrix in directions.items():
                total[name].addmm_(inputs[name].T, inputs[name] @ matrix * weights)
                if self.within_site:
                    site = self.per_sample(self.site[chosen])
                    sites[name].add(site, weights, inputs[name] * weights)
        for name, matrix in directions.items() if self.within_site else ():
            means = sites[name].between()
            total[name].addmm_(means.T, means @ matrix, alpha=-1)
        return total

    def _products(self, request: requests.SumProducts, bases: Tensors) -> Sums:
        targets = self.objective.ridge_targets(self.targets[self.rows])
        weights = self.shares * np.array(request.stratum_weights)[self.strata] / self.slices
        folds = np.array([fold_of(name, request.seed) for name in self.subjects], int)[self.person]
        widths = block_widths(self.network) | {name: b.shape[1] for name, b in bases.items()}
        side = 1 + sum(widths.values()) + targets.shape[1]
        total = torch.zeros(FOLDS, side, side, dtype=torch.float64)
        # Each fold has its own means, or a small site's held-out people would shape the fit.
        group, groups = self.site * FOLDS + folds, _Groups(len(self.sites) * FOLDS, side - 1)
        for chosen, inputs in self.chunks():
            inputs |= {name: inputs[name] @ basis for name, basis in bases.items()}
            samples = contribution(
                inputs, self.per_sample(targets[chosen]), self.per_sample(weights[chosen])
            )
            for fold, products in enumerate(total):
                own = samples[self.per_sample(folds[chosen] == fold)]
                products.addmm_(own.T, own)
            root = samples[:, :1]
            groups.add(self.per_sample(group[chosen]), root.square(), root * samples[:, 1:])
        for fold, products in enumerate(total) if self.within_site else ():
            means = groups.between()[fold::FOLDS]
            products[1:, 1:] -= means.T @ means
        row, column = torch.triu_indices(side, side)
        return {"products": total[:, row, column]}

    def chunks(self) -> Iterator[tuple[np.ndarray, Tensors]]:
        """Whole people, a few at a time: positions in `rows`, and their samples' input blocks."""
        size = max(1, _CHUNK_VALUES // (self.slices * sum(block_widths(self.network).values())))
        starts = np.unique(np.searchsorted(self.person, self.person[::size]))
        for chosen in np.split(np.arange(len(self.rows)), starts)[1:]:
            yield chosen, self._blocks(self.rows[chosen])

    def _blocks(self, rows: np.ndarray) -> Tensors:
        """What the network's two linear layers would read, as float64."""
        head, table, blocks = self.network.head, self.network.table, {}
        has_image = self.per_sample(self.arrays.has_image[rows]).double()[:, None]
        if self.features is not None:
            features = torch.from_numpy(self.features[rows]).flatten(0, 1).double()
            blocks["image"] = head.standardized(
                features, self.per_sample(self.arrays.present[rows])
            )
        if table is not None:
            assert self.arrays.table is not None
            device = next(table.parameters()).device
            pieces = table[:-1](self.per_sample(self.arrays.table[rows]).to(device)).cpu().double()
            blocks["table"] = torch.cat([pieces, has_image], dim=1) if blocks else pieces
        return blocks

    def per_sample(self, per_scan: np.ndarray) -> Tensor:
        return torch.from_numpy(per_scan.repeat(self.slices, axis=0))
