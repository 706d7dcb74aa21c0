"""The sites of a job as the server reaches them: one request to all, and one sum back."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import count
from typing import Any, TypeVar

import torch

from fedad.deploy import messages as m
from fedad.deploy import name_union
from fedad.deploy.job import DeployedJob
from fedad.deploy.masking import Layout, MaskedSum, MaskingError, layout_of
from fedad.errors import RunError
from fedad.models.tensors import Tensors, place
from fedad.training.requests import Request
from fedad.training.sums import RunningSum, Sums

Result = TypeVar("Result")
Turn = Callable[[str], AbstractContextManager[object]]  # surrounds the call to a site


class SitesLost(RunError):
    """Some sites gave no usable answer, so the request has no sum."""

    def __init__(self, explanations: dict[str, str], message: str) -> None:
        super().__init__(message)
        self.explanations = explanations


class SiteGroup:
    """`when` names the step of the run, for messages. It is None until training has begun."""

    def __init__(
        self, job: DeployedJob, channels: Mapping[str, m.Channel], device: torch.device
    ) -> None:
        self.job, self.channels, self.device = job, channels, device
        self.lost: dict[str, str] = {}  # with the explanation of each loss
        self.when: str | None = None
        self._numbers = count()
        self._failed_calls: dict[str, tuple[str, str]] = {}  # by caller: who failed, and why
        self._layouts: dict[type, Layout] = {}
        self._last_answers: dict[Hashable, dict[str, Sums]] = {}

    @property
    def present(self) -> list[str]:
        return [site for site in self.job.sites if site not in self.lost]

    def ask(
        self,
        request: Request,
        answer: Any,
        tensors: Mapping[str, Tensors] | None = None,
        sites: Sequence[str] = (),
    ) -> dict[str, Any]:
        """Each site's own `answer`, to a request that comes with `tensors` for each site."""
        call = m.Call(next(self._numbers), request)  # type: ignore[arg-type]

        def work(site: str) -> Any:
            frame = m.encode(call, (tensors or {}).get(site))
            return m.decode(self.channels[site](frame), answer)[0]

        return dict(self._each(work, sites or self.present))

    def tell_imaging(self, request: Request, tensors: Tensors | None = None) -> None:
        """Have the imaging centre carry out a request, if the job has one."""
        if site := self.job.imaging:
            self.ask(request, m.Plain | m.Saved, {site: tensors or {}}, [site])

    def relay(self, sender: str, frame: bytes) -> bytes:
        """Pass a sealed call on to another site. If that one fails, it gets the blame."""
        culprit = sender
        try:
            relay, sealed = m.decode(frame, m.Relay)
            if relay.to == sender or not {sender, relay.to} <= set(self.job.members):
                raise m.PeerError("it called no other site of this job")
            culprit, call = relay.to, m.Call(next(self._numbers), m.Relayed(sender))
            return m.encode(*m.decode(self.channels[culprit](m.encode(call, sealed)), m.Plain))
        except m.PeerError as error:
            self._failed_calls[sender] = culprit, str(error)
            return m.encode(m.Failure(f"{culprit}: {error}"))

    def names(self, topic: m.Topic) -> Counter[str]:
        """How many sites have each name of a topic."""
        return name_union.gather(lambda shape: self.total(m.ListNames(topic, shape)))

    def total(
        self,
        request: Request,
        tensors: Tensors | None = None,
        *,
        turn: Turn = nullcontext,
        order: Sequence[str] | None = None,
        remember: Hashable = None,
        idle: Collection[str] = (),
    ) -> Sums:
        """The sum of the sites' answers.

        Args:
            order: Call these sites one after another, rather than all at once.
            remember: Under this key, a site's last answer stands in for it once it is lost.
            idle: The sites whose answers may lack tensors, since they have nothing to do.
        """
        number, kind = next(self._numbers), m.Masked if self.job.masked else m.Plain

        def answers(sites: Sequence[str], layout: Layout) -> Iterator[tuple[str, Any]]:
            frame = m.encode(m.Call(number, request, layout), tensors)  # type: ignore[arg-type]

            def work(site: str) -> tuple[Any, Tensors]:
                with turn(site):
                    answer = m.decode(self.channels[site](frame), kind)
                m.check_finite({} if self.job.masked else answer[1], "its answer")
                return answer

            return self._each(work, sites, together=order is None)

        sites = list(order or self.present)
        if self.job.masked:
            total = self._masked_sum(sites, answers)
        else:
            own = {site: answer[1] for site, answer in answers(sites, {})}
            total = self._plain_sum(type(request), own, remember, idle)
        return {name: place(tensor, self.device) for name, tensor in total.items()}

    def _masked_sum(
        self, sites: list[str], answers: Callable[[list[str], Layout], Iterator[tuple[str, Any]]]
    ) -> Sums:
        """A test site goes last: it trains nothing, so it must be told the shape of its zeros."""
        trainers, running = self.job.trainers, MaskedSum()
        for group in ([s for s in sites if s in trainers], [s for s in sites if s not in trainers]):
            for site, (header, sent) in answers(group, running.layout) if group else ():
                try:
                    running.add(header.layout, sent.get("words", torch.empty(0)))
                except MaskingError as error:
                    raise self._loss({site: str(error)}) from None
        return running.result()

    def _plain_sum(
        self, kind: type, answers: dict[str, Sums], remember: Hashable, idle: Collection[str]
    ) -> Sums:
        """Where answers differ in form, most sites are right, and in a tie the last request's."""
        layouts = {site: layout_of(answer) for site, answer in answers.items() if site not in idle}
        if candidates := list(layouts.values()):
            earlier = self._layouts.get(kind)
            due = max(candidates, key=lambda one: (candidates.count(one), one == earlier))
            if odd := {s: _difference(own, due) for s, own in layouts.items() if own != due}:
                raise self._loss(odd)
            self._layouts[kind] = due
        if remember is not None and self.job.quorum < len(self.job.sites):
            answers = self._last_answers[remember] = self._last_answers.get(remember, {}) | answers
        total = RunningSum()
        for site in self.job.sites:
            total.add(answers.get(site, {}))
        return total.result()

    def _each(
        self, work: Callable[[str], Result], sites: Sequence[str], together: bool = True
    ) -> Iterator[tuple[str, Result]]:
        """The sites' results in their order. It ends by raising `SitesLost` if any has none."""
        pending: dict[str, Callable[[], Result]] = {site: partial(work, site) for site in sites}
        if together:
            pool = ThreadPoolExecutor(len(sites))
            pending = {site: pool.submit(call).result for site, call in pending.items()}
            pool.shutdown(wait=False)  # a run that stops must not wait for the slowest site
        reasons: dict[str, str] = {}
        for site in sites:
            try:
                yield site, pending.pop(site)()
            except m.PeerError as error:
                reasons.update([self._failed_calls.pop(site, (site, str(error)))])
                if self.when and len(self.present) - len(reasons) < self.job.quorum:
                    break
        if reasons:
            raise self._loss(reasons)

    def _loss(self, reasons: dict[str, str]) -> RunError:
        if self.when is None:  # a run is defined by all its sites, so none may miss its start
            lines = (f"{site}: {reason}" for site, reason in reasons.items())
            return RunError("\n  ".join(["These sites cannot take part:", *lines]))
        explanations = {
            s: f"Site {s} was lost in {self.when}: {why}." for s, why in reasons.items()
        }
        return SitesLost(
            explanations,
            f"{' '.join((self.lost | explanations).values())} Once all sites are back, repeat the "
            "command to resume from the last round that they all finished.",
        )


def _difference(found: Layout, due: Layout) -> str:
    name = min(name for name in found.keys() | due.keys() if found.get(name) != due.get(name))
    if name not in found or name not in due:
        return f"its answer {'lacks' if name in due else 'has the unknown tensor'} {name}"
    shown = [f"{dtype} {list(shape)}" for dtype, shape in (found[name], due[name])]
    return f"its answer has {name} as {shown[0]} instead of {shown[1]}"
