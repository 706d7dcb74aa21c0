"""A site that answers only with noisy sums, and only with those of the run's `Plan`."""

import math
from collections.abc import Callable
from functools import cached_property

import msgspec
import numpy as np
import pandas as pd
import torch
from msgspec.structs import replace
from torch import Tensor

from fedad.data.features import TableEncoder
from fedad.errors import ConfigError, DataError, RunError
from fedad.models import tensors as named_tensors
from fedad.models.split import SplitModel
from fedad.models.tensors import Tensors
from fedad.privacy import centering, mechanism, scaling
from fedad.privacy.accounting import Plan, steps_per_round, validates_each_round
from fedad.privacy.client import PersonRows, PrivateClient
from fedad.privacy.journal import Journal
from fedad.privacy.ridge import ClippedProducts
from fedad.seeds import digest
from fedad.training import requests
from fedad.training.server_half import Link
from fedad.training.site import Site
from fedad.training.sums import Sums, from_numbers
from fedad.training.table_sums import Vocabulary

TEXT = ("",)  # a text column's entry in the vocabulary, which names no category


class PrivateSite(Site):
    """Each client adds all the noise that its own people need, so it relies on no other party."""

    plan: Plan

    @cached_property
    def journal(self) -> Journal:
        assert self.folder is not None
        return Journal(self.folder / "released")

    def vocabulary(self) -> Vocabulary:
        return column_kinds(self.dataset.manifest.features)

    def build(self, request: requests.Build, model: SplitModel, link: Link) -> None:
        if self.hardware.device.type == "cuda":  # TF32 rounds by the size of the batch
            torch.backends.cudnn.allow_tf32 = False
        if request.encoder:
            _require_same_kinds(self.dataset.manifest.features, request.encoder)
        model.network.eval()  # before the features are computed: BatchNorm must not mix people
        if self.recipe.model.backbone.target:
            _require_separate_samples(model)
        super().build(request, model, link)
        self.private_client = PrivateClient(self.client, self.recipe)
        self.people = {
            n: PersonRows(rows, self.dataset.person) for n, rows in self.trainers.items()
        }

    def answer(self, request: requests.AnyRequest, tensors: Tensors) -> Sums:
        def once(name: str, step: int, asked: object, answer: Callable[[], Sums]) -> Sums:
            self.plan.release(name, step)
            key = digest(msgspec.to_builtins(asked), named_tensors.digest(tensors))
            stored = self.journal.once(name, step, key, answer)
            return {name: tensor.to(self.hardware.device) for name, tensor in stored.items()}

        match request:
            case requests.Describe():
                self.objective = request.objective
                self.plan = Plan.of(self.recipe, request.objective)
                # Every other release needs this one, so a resumed run keeps its plan and its roles.
                terms = self.plan, self.dataset.key
                return self._counted(once("count", 0, terms, self._count)["counts"])
            case requests.Measure():
                step = request.step
                return once(request.release, step, request, lambda: self._measure(request, tensors))
            case requests.SetConstants():
                return super().answer(request, tensors)
            case requests.Train():
                steps, first_kept = steps_per_round(self.recipe), min(request.keep, default=0)
                self.plan.release("gradients", (request.round - 1) * steps)
                # A repeated round is not computed again, so its clients' states must still be here.
                keeping = replace(request, keep=tuple(range(first_kept, request.round)))
                self.journal.forget("gradients", first_kept)
                asked = replace(request, keep=())
                return once(
                    "gradients", request.round - 1, asked, lambda: self._train(keeping, tensors)
                )
            case requests.Evaluate():
                self._predict(request, tensors)  # which the site keeps, whatever it sends
                each_round = request.role == "val" and validates_each_round(self.recipe)
                step = request.round - 1 if each_round else 0
                return once(request.role, step, request, lambda: self._scored(request.role))
        raise RunError(f"A private site does not answer {type(request).__name__}.")

    def _noisy(self, release: str, exact: Tensor) -> Tensor:
        noise = self.plan.releases[release].noise_multiplier
        return mechanism.add_noise(exact, 1.0, noise).double()

    def _count(self) -> Tensors:
        """Each client's noisy number of training people. Only sums of them are sent."""
        people = (len(np.unique(self.dataset.person[rows])) for rows in self.trainers.values())
        counts = [self._noisy("count", torch.tensor([float(count)])) for count in people]
        return {"counts": torch.cat([torch.empty(0, dtype=torch.float64), *counts])}

    def _counted(self, noisy: Tensor) -> Sums:
        """The noise is the same at every client, so larger ones count more in `Measure`."""
        sizes = noisy.clamp_min(max(1.0, self.plan.releases["count"].noise_multiplier))
        self.sizes = dict(zip(self.trainers, sizes.tolist(), strict=True))
        return {"people": sizes.sum(), "weight": (sizes.sqrt() * noisy).sum()}

    def _measure(self, request: requests.Measure, given: Tensors) -> Sums:
        everybody = self.trainers or {"": np.empty(0, int)}
        parts = (
            math.sqrt(self.sizes.get(name, 0))
            * self._noisy(request.release, self._exact(request, given, rows))
            for name, rows in everybody.items()
        )
        return {"sum": sum(parts, torch.zeros((), dtype=torch.float64))}

    def _exact(self, request: requests.Measure, given: Tensors, rows: np.ndarray) -> Tensor:
        """A client's sum before noise, which one person moves by at most 1."""
        source, _, question = request.release.partition("-")
        person = self.dataset.person
        shares = mechanism.row_shares(person[rows])
        if source == "products":
            network = self.model.network
            return ClippedProducts(self.inputs, network, self.objective, person, rows).exact(given)
        if source == "features":
            return self._feature_sum(rows, shares, given)
        if source == "table":
            table = self.dataset.manifest.features.reindex(columns=list(request.thresholds))
            values = table.iloc[rows].to_numpy(float, na_value=np.nan)
        elif source == "targets":
            objective = self.objective
            values = objective.numbers(objective.targets(self.dataset.manifest)[rows])
            values = values[:, [objective.scaled.index(name) for name in request.thresholds]]
        else:
            raise RunError(f"A private site does not measure {request.release}.")
        if question == "kinds":
            found = scaling.kind_rows(values)
        else:
            found = scaling.search_rows(values, np.array([*request.thresholds.values()]))
        return mechanism.sum_over_people(torch.from_numpy(found), shares)

    def _feature_sum(self, rows: np.ndarray, shares: np.ndarray, given: Tensors) -> Tensor:
        center, scale = given["center"].cpu(), given["scale"].cpu()
        total = torch.zeros(len(center) + 1, dtype=torch.float64)
        pictured = np.flatnonzero(self.inputs.arrays.has_image[rows])
        if (features := self.inputs.features) is None:
            return total
        slices = features.shape[1]
        for some in np.array_split(pictured, len(pictured) * features[0].size // 2**22 + 1):
            samples = torch.from_numpy(features[rows[some]]).flatten(0, 1)
            weights = shares[some].repeat(slices) / slices
            present = torch.from_numpy(self.inputs.arrays.present[rows[some]].repeat(slices, 0))
            found = centering.rows(samples, present, center, scale)
            total += mechanism.sum_over_people(found, weights)
        return total

    def _train(self, request: requests.Train, tensors: Tensors) -> Sums:
        """No loss is sent. The counts follow from the settings and the noisy sizes."""
        learner, steps = self.learner, steps_per_round(self.recipe)
        learner.open(request, tensors)
        self.model.network.eval()  # BatchNorm uses its stored statistics, and keeps them
        names = [name for name in request.seeds if name in self.trainers]
        shares, traffic = 0.0, len(names) * learner.bytes_received(self.model.server)
        for name in names:
            learner.begin(name)
            for _ in range(steps):
                self.private_client.step(
                    self.people[name], self.plan.releases["gradients"], self.sizes[name]
                )
            for key in learner.side.state.keys() - learner.side.parameters.keys():
                learner.side.state[key].copy_(learner.weights[key])  # whatever a network noted
            share = self.sizes[name] / request.scans if request.scans else 1 / request.clients
            shares, traffic = shares + share, traffic + learner.end(steps, share)
        counts = {"clients": len(names), "loss_scale_drop": len(names), "share": shares}
        bytes_sent = {"bytes_model": traffic, "bytes_cut_up": 0, "bytes_cut_down": 0}
        return learner.close() | from_numbers(counts | bytes_sent)

    def _scored(self, role: requests.Role) -> Sums:
        """Every client adds noise, even one with nobody in this role."""
        rows, predictions = self._predictions[role]
        with np.errstate(all="ignore"):
            found = self.objective.bounded_statistics(predictions, self.inputs.targets[rows])
        shares = mechanism.row_shares(self.dataset.person[rows])
        ends = np.cumsum([len(getattr(own, role)) for own in self.clients.values()])[:-1]
        parts = (
            self._noisy(role, mechanism.sum_over_people(torch.from_numpy(own), weights))
            for own, weights in zip(np.split(found, ends), np.split(shares, ends), strict=True)
        )
        noises = from_numbers({"clients": len(self.clients)})
        return {"sum": torch.stack(list(parts)).sum(dim=0)} | noises


def column_kinds(table: pd.DataFrame) -> Vocabulary:
    """Which columns hold numbers and which text. That much is public."""
    return {n: () if pd.api.types.is_numeric_dtype(own) else TEXT for n, own in table.items()}


def _require_same_kinds(table: pd.DataFrame, encoder: TableEncoder) -> None:
    numeric = table.select_dtypes("number").dropna(axis=1, how="all").columns
    if odd := sorted(set(numeric) & set(encoder.columns) - set(encoder.numeric)):
        raise DataError(f"The feature '{odd[0]}' holds numbers at one client and text at another")


@torch.no_grad()
def _require_separate_samples(model: SplitModel) -> None:
    """Frozen features and predictions are computed in batches of several people."""
    network = model.network
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(3, *network.settings.sample_shape, generator=generator)
    images[2] = images[2] ** 4
    images = images.to(network.head.center.device)
    first, again = (network.image_signals({"image": images[[0, n]]})["features"][0] for n in (1, 2))
    if (first - again).norm() > 1e-4 * first.norm():
        raise ConfigError(
            "privacy.epsilon cannot cover this network: even in evaluation mode, one image's "
            "output depends on the others in its batch, or on chance. Replace its batch "
            "statistics with GroupNorm or LayerNorm."
        )
