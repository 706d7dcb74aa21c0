"""The server's part of a private run. It needs no trust: all that it does is post-processing."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from fedad.data.features import Hashed, Number, TableEncoder
from fedad.models.tensors import Tensors, prefixed
from fedad.objectives import AnyObjective
from fedad.privacy import centering, ridge, scaling
from fedad.privacy.accounting import Plan, validates_each_round
from fedad.seeds import generator
from fedad.training import requests
from fedad.training.driver import Driver, State
from fedad.training.head_start import HeadStart
from fedad.training.requests import Role
from fedad.training.ridge import Fit
from fedad.training.sums import Sums
from fedad.training.table_sums import Vocabulary

# The length of a sample's image features: alone, and as a share of the table's length. Their
# signal is spread thin, so at equal length they would take up the bound and bring mostly noise.
_IMAGE_LENGTH, _IMAGE_BESIDE_TABLE = 4.0, 0.7
_DRAWS = 200


class PrivateDriver(Driver):
    """Asks `PrivateSite`s for the releases of the `Plan`."""

    def _describe(self, objective: AnyObjective, vocabulary: Vocabulary) -> Sums:
        self.plan = Plan.of(self.recipe, objective)
        self._evaluated: tuple[Role, np.ndarray, float] = "val", np.empty(0), 0
        counted = self.backend.total(requests.Describe(objective, vocabulary), {})
        self.people = counted["people"].item()
        self.scans = round(self.people)
        # Each client's sum comes times the root of its size, and so does its noise.
        least = self.plan.releases["count"].noise_multiplier * math.sqrt(self.people)
        self._weight = max(counted["weight"].item(), least)
        return counted

    def _fit_objective(self, objective: AnyObjective, described: Sums) -> AnyObjective:
        if not objective.scaled:
            return objective
        return objective.fit_scales(*self._scales("targets", objective.scaled)[:2])

    def _fit_encoder(self, vocabulary: Vocabulary, described: Sums) -> TableEncoder:
        numeric = tuple(name for name, levels in vocabulary.items() if not levels)
        found = zip(numeric, *self._scales("table", numeric), strict=True) if numeric else ()
        numbers = {
            name: Number(name, bool(gaps), float(centre), float(spread))
            for name, centre, spread, gaps in found
        }
        features = tuple(numbers.get(name) or Hashed(name) for name in vocabulary)
        return TableEncoder(features, self.recipe.model.backbone.table.clip)

    def _standardization(self) -> Tensors:
        return centering.estimate(
            self.model.network,
            lambda step, given: self._mean(requests.Measure("features", step), given),
            self._lengths()["image"],
        )

    def _fit_ridge(self) -> Fit:
        return ridge.fit(
            self.model.network,
            self.objective,
            self.recipe,
            math.hypot(*self._lengths().values()),
            self.people,
            lambda given: self._mean(requests.Measure("products"), given),
        )

    def start(self) -> State:
        """A linear model starts at 0, since few short steps would not undo a random start."""
        state, network = super().start(), self.model.network
        if network.head.join is None and not HeadStart.of(self.recipe):
            linear = ("head.",) if network.backbone.table.hidden else ("head.", "table.")
            for name, tensor in state.weights.items():
                if name.startswith(linear):
                    tensor.zero_()
        return state

    def evaluate(self, role: Role, weights: Tensors, number: int) -> dict[str, float | None]:
        total = self.backend.total(requests.Evaluate(role, number), prefixed("weights/", weights))
        self._evaluated = role, total["sum"].cpu().numpy(), total["clients"].item()
        return self.objective.noisy_scores(self._evaluated[1])

    def facts(self) -> dict[str, Any]:
        """The plan, with the test scores as released and the deviation that noise gives each."""
        facts, (role, total, clients) = self.plan.facts(), self._evaluated
        if role != "test":
            return facts
        noise = self.plan.releases[role].noise_multiplier * math.sqrt(clients)
        draws = generator("noise of the scores").normal(total, noise, (_DRAWS, len(total)))
        spreads = pd.DataFrame(map(self.objective.noisy_scores, draws), dtype=float).std()
        scores = self.objective.noisy_scores(total)
        return facts | {"test": scores, "test_noise": spreads.dropna().to_dict()}

    def _validate(self, state: State, number: int) -> dict[str, float | None]:
        last = self.recipe.is_closed_form or number == self.settings.rounds
        if last or validates_each_round(self.recipe):
            return super()._validate(state, number)
        return dict.fromkeys(self.objective.higher_is_better)

    def _best_round(self, history: Sequence[dict[str, Any]]) -> int:
        scored = [row for row in history if row[f"val_{self.settings.select}"] is not None]
        return super()._best_round(scored) or len(history)

    def _mean(self, request: requests.Measure, given: Tensors) -> tuple[Tensor, float]:
        """The noisy mean of the training people's rows, and each value's standard error."""
        total = self.backend.total(request, given)["sum"].cpu()
        noise = self.plan.releases[request.release].noise_multiplier * math.sqrt(self.people)
        return total / self._weight, noise / self._weight

    def _scales(self, source: str, columns: tuple[str, ...]) -> tuple[np.ndarray, ...]:
        def ask(question: str, step: int, thresholds: dict[int, float]) -> tuple[np.ndarray, float]:
            named = {columns[position]: value for position, value in thresholds.items()}
            mean, error = self._mean(requests.Measure(f"{source}-{question}", step, named), {})
            return mean.numpy(), error

        return scaling.estimate(len(columns), ask)

    def _lengths(self) -> dict[str, float]:
        """The typical length of each block of a linear model's inputs."""
        lengths = {"table": math.sqrt(len(self.encoder.features))} if self.encoder else {}
        if self.model.network.trunks:
            beside = _IMAGE_BESIDE_TABLE * max(_IMAGE_LENGTH, lengths.get("table", 0))
            lengths["image"] = beside if lengths else _IMAGE_LENGTH
        return lengths
