"""The round loop's `Federation`, with its clients on other machines."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from fedad.config import Config
from fedad.deploy import messages as m
from fedad.deploy.link import Half
from fedad.deploy.roster import Roster
from fedad.errors import RunError
from fedad.models.split import SplitModel
from fedad.models.tensors import Tensors, prefixed
from fedad.results import metrics
from fedad.training.aggregators import Aggregator
from fedad.training.hardware import Hardware
from fedad.training.messages import Task, Update
from fedad.training.server import Server


class Deployment:
    def __init__(
        self,
        config: Config,
        model: SplitModel,
        method: Aggregator,
        hardware: Hardware,
        roster: Roster,
        censuses: Mapping[str, m.Census],
    ) -> None:
        self.roster, self.censuses, self.side = roster, censuses, model.client.state
        self.sizes = {site: sum(census.training) for site, census in censuses.items()}
        self.together = config.splitfed == "v1"
        self._validated: dict[str, m.Counts] = {}
        self._round = 0

        def server() -> Server:
            own = SplitModel(copy.deepcopy(model.network), config.split, config.u_shaped)
            return Server(own, method, config, hardware)

        shared = None if self.together else server()
        self.halves = {site: Half(shared or server()) for site in censuses if model.is_split}

    def train(self, tasks: Iterable[Task]) -> Iterator[Update]:
        by_site = {task.client: task for task in tasks}
        self._round = next(iter(by_site.values())).round
        when = f"round {self._round}"
        results = self.roster.each(lambda s: self._train(by_site[s]), by_site, when, self.together)
        yield from (update for _, update in results)
        if by_site.keys() <= self.roster.lost.keys():
            raise RunError(
                f"{' '.join(self.roster.lost.values())} No other site was drawn for {when}. Once "
                "all are back, repeat the command to resume."
            )

    def validate(self, weights: Tensors, personal: dict[str, Tensors]) -> dict[str, float | None]:
        """A lost site's last counts stay in the sum.

        Without them the loss would jump, and early stopping would take that for the model's doing.
        """
        self._validated |= self.evaluate("val", weights, personal)
        confusion = np.sum([counts.confusion for counts in self._validated.values()], axis=0)
        loss = sum(counts.loss or 0.0 for counts in self._validated.values()) / confusion.sum()
        return {"loss": float(loss)} | metrics.from_confusion(confusion)

    def evaluate(
        self, role: m.Role, weights: Tensors, personal: dict[str, Tensors]
    ) -> dict[str, m.Counts]:
        """The counts of the sites that report them."""
        when = "the test" if role == "test" else f"the validation of round {self._round}"
        sites = [s for s, c in self.censuses.items() if role == "test" or role not in c.withheld]

        def work(site: str) -> m.Counts | None:
            return self._evaluate(site, role, weights | personal.get(site, {}))

        results = self.roster.each(work, sites, when, self.together)
        if found := {site: counts for site, counts in results if counts}:
            return found
        raise RunError(f"No site that remains can report on {when}. Bring the others back.")

    def _train(self, task: Task) -> Update:
        rates = self._own(task.rates)
        tensors = prefixed("weights/", self._own(task.weights))
        tensors |= prefixed("hints/", self._own(task.hints))
        if half := self.halves.get(task.client):
            half.server.begin(task)
        with self._turn(task.client, training=True):
            request = m.Train(task.round, task.seed, rates, task.loss_scale)
            report, weights = self.roster.ask(task.client, request, m.Trained, tensors)
        m.check(weights, self.side, "its update")
        if half:
            weights |= half.server.model.server.state
            m.check_finite(half.server.model.server.state, "its server half")
        if report.loss is None:
            raise m.Fault("its loss is not finite. If training diverged, try a lower lr")
        if any((t < 0).any() for name, t in weights.items() if name.endswith("running_var")):
            raise m.Fault("its update has a negative variance")
        return Update(
            client=task.client,
            weights=weights,
            steps=report.steps,
            loss=report.loss,
            loss_scale=report.loss_scale,
            bytes_up=report.bytes_up,
            bytes_down=report.bytes_down,
        )

    def _evaluate(self, site: str, role: m.Role, weights: Tensors) -> m.Counts | None:
        census = self.censuses[site]
        if half := self.halves.get(site):
            half.server.learner.load(weights)
        answer = m.Done if role in census.withheld else m.Counts
        with self._turn(site, training=False):
            counts, _ = self.roster.ask(site, m.Evaluate(role), answer, self._own(weights))
        if answer is m.Done:
            return None
        classes = len(census.training)
        square = [len(row) for row in counts.confusion] == [classes] * classes
        if not square or not 0 < np.sum(counts.confusion) <= census.scans:
            raise m.Fault("its counts do not fit its classes and scans")
        if role == "val" and counts.loss is None:
            raise m.Fault("its validation loss is not finite")
        return counts

    def _own(self, named: dict[str, Any]) -> dict[str, Any]:
        """What belongs to the sites' side of the cut."""
        return {name: value for name, value in named.items() if name in self.side}

    def _turn(self, site: str, training: bool) -> AbstractContextManager[None]:
        return self.halves[site].turn(training) if self.halves else nullcontext()
