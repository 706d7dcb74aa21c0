"""People who are enrolled at two sites, and must not train at one and be tested at the other.

Every two sites count the IDs and images that they share. If any do, all draw each person's role
from the ID alone, which needs no names, and costs no data where IDs merely collide. Then they count
again, training against test people. That finds what an ID cannot settle: given roles, a test site,
or one image under two IDs.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from msgspec.structs import replace

from fedad.console import say
from fedad.data.dataset import Dataset
from fedad.data.people import loose_id
from fedad.data.pixels import each_file
from fedad.deploy import intersection
from fedad.deploy import messages as m
from fedad.deploy.job import Refusal
from fedad.deploy.machine import Matching
from fedad.deploy.peers import Peers
from fedad.deploy.site_group import SiteGroup
from fedad.errors import DataError
from fedad.models.tensors import Tensors
from fedad.notes import Note
from fedad.training.sums import Sums, from_numbers

_BY_ID = Note(
    "Some sites have IDs or images in common, so roles were drawn from each person's ID, without "
    "stratification, so that nobody trains at one site and is tested at another."
)
_LEFT_OUT = Note("People who are tested at another site were left out of training.", important=True)


def keep_apart(sites: SiteGroup, request: m.Load, load: Callable[[m.Load], None]) -> Iterator[Note]:
    """The server's part, once the sites have answered `request`. It may `load` them anew."""
    found = sites.total(m.Match("everybody"))
    if found["off"]:
        yield Note(
            "A site has --match off, so somebody may train at one site and be tested at another.",
            important=True,
        )
    if not found["sharing"]:
        return
    load(request := replace(request, by_id=True))
    yield _BY_ID
    named = found["naming"].item() == len(sites.present)
    # In turn, since two sites that called each other would wait for ever.
    if not sites.total(m.Match("tested", named), order=sites.present)["sharing"]:
        return
    if not named:
        raise DataError(
            "Some people would train at one site and be tested at another, which has the same ID "
            "or an identical image. To leave them out of training, start every site with --match "
            "name, which lets it learn who they are. If different people merely have the same "
            "IDs, start the sites with --match images."
        )
    load(request)
    yield _LEFT_OUT


class SharedPeople:
    """A site's part. `left_out` are its subjects whom another site tests."""

    def __init__(self, peers: Peers, sites: Sequence[str], matching: Matching) -> None:
        self.peers, self.sites, self.matching = peers, list(sites), matching
        self.left_out: set[str] = set()
        self._answered: set[tuple[str, str]] = set()

    def ask(self, request: m.Match, dataset: Dataset) -> Sums:
        """The server is told whether anybody was found, and not how many."""
        self._require_consent(request)
        name, everybody = self.peers.name, request.among == "everybody"
        others = self.sites[: self.sites.index(name)] if everybody else self.sites
        own, shared = self._items(dataset, None if everybody else ("train", "val")), 0
        for site in (site for site in others if site != name):
            send = partial(self._send, site, request)
            if request.named:
                people = {subject for item in intersection.find(own, send) for subject in own[item]}
                self.left_out |= people
                shared += len(people)
            else:
                shared += intersection.count(own, send)
        if self.left_out:
            say(f"Site {name}: {Note('Left out, as another site tests them', self.left_out)}")
        elif shared:
            what = "at other sites too" if everybody else "among other sites' test people"
            say(f"Site {name}: {shared} of its IDs and images are {what}.")
        flags = {"naming": self.matching == "name", "off": self.matching == "off"}
        return from_numbers(flags | {"sharing": shared > 0})

    def answer(self, site: str, request: m.Match, question: Tensors, dataset: Dataset) -> Tensors:
        """Once for each site, since repeated counts would add up to names."""
        self._require_consent(request)
        if (site, request.among) in self._answered:
            raise Refusal(f"{site} asked twice which people they share")
        self._answered.add((site, request.among))
        own = self._items(dataset, None if request.among == "everybody" else ("test",))
        return intersection.answer(own, question, named=request.named)

    def _send(self, site: str, request: m.Match, question: Tensors) -> Tensors:
        return self.peers.call(site, request, question)[1]

    def _require_consent(self, request: m.Match) -> None:
        if request.named and (self.matching != "name" or request.among != "tested"):
            raise Refusal("naming the people that sites share needs the site's --match name")

    def _items(self, dataset: Dataset, roles: Sequence[str] | None) -> dict[str, set[str]]:
        """The IDs and image hashes of the people in these roles, each with its subjects."""
        items: dict[str, set[str]] = {}
        rows = dataset.table if roles is None else dataset.table[dataset.table["role"].isin(roles)]
        for subject, fingerprint in zip(rows["subject"], rows["fingerprint"], strict=True):
            ids = [f"id {loose_id(subject)}"] if self.matching in ("count", "name") else []
            images = each_file(fingerprint) if self.matching != "off" else ()
            for item in (*ids, *images):
                items.setdefault(item, set()).add(subject)
        return items
