"""The sites of a job as the server reaches them, and what becomes of one that is lost."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import torch

from fedad.console import say
from fedad.deploy.messages import Channel, Fault, Message, decode, encode
from fedad.errors import RunError
from fedad.models.tensors import Tensors

Result = TypeVar("Result")


class Roster:
    def __init__(self, channels: Mapping[str, Channel], quorum: int, device: torch.device) -> None:
        self.channels, self.quorum, self.device = channels, quorum, device
        self.names = tuple(channels)
        self.lost: dict[str, str] = {}

    def ask(
        self, site: str, request: Message, answer: Any, tensors: Tensors | None = None
    ) -> tuple[Any, Tensors]:
        return decode(self.channels[site](encode(request, tensors)), answer, self.device)

    def everyone(self, work: Callable[[str], Result]) -> dict[str, Result]:
        """Every site's result. A run is defined by all its sites, so none may miss its start."""
        results, faults = {}, []
        for site, result in _started(work, self.names, together=True):
            try:
                results[site] = result()
            except Fault as fault:
                faults.append(f"{site}: {fault}")
        if faults:
            raise RunError("\n  ".join(["These sites cannot take part:", *faults]))
        return results

    def each(
        self, work: Callable[[str], Result], sites: Iterable[str], when: str, together: bool
    ) -> Iterator[tuple[str, Result]]:
        """The results of the sites that remain, in the order of `sites`."""
        present = [site for site in sites if site not in self.lost]
        for site, result in _started(work, present, together):
            try:
                value = result()
            except Fault as fault:
                self._lose(site, f"Site {site} was lost in {when}: {fault}.")
            else:
                yield site, value

    def _lose(self, site: str, account: str) -> None:
        self.lost[site] = account
        left = len(self.names) - len(self.lost)
        if left < self.quorum:
            raise RunError(
                f"{' '.join(self.lost.values())} The run needs {self.quorum} of its "
                f"{len(self.names)} sites (--quorum). Once all are back, repeat the command to "
                "resume from the last finished round."
            )
        say(f"{account} Going on with {left} of {len(self.names)} sites.")


def _started(
    work: Callable[[str], Result], sites: Iterable[str], together: bool
) -> list[tuple[str, Callable[[], Result]]]:
    """For each site, a call that gives its result."""
    sites = list(sites)
    if not together or not sites:
        return [(site, partial(work, site)) for site in sites]
    pool = ThreadPoolExecutor(len(sites))
    futures = [pool.submit(work, site) for site in sites]
    pool.shutdown(wait=False)  # a run that stops must not wait for the slowest site
    return [(site, future.result) for site, future in zip(sites, futures, strict=True)]
