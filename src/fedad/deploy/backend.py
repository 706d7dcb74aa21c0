"""The driver's `Backend` across a network. It carries any request without knowing its meaning."""

import copy
from pathlib import Path

from fedad.deploy.link import ServerSession
from fedad.deploy.site_group import SiteGroup
from fedad.errors import RunError
from fedad.models.split import SplitModel
from fedad.models.tensors import Tensors
from fedad.training.hardware import Hardware
from fedad.training.recipe import Recipe
from fedad.training.requests import AnyRequest, Build, Evaluate, Measure, Train
from fedad.training.server_half import ServerHalf
from fedad.training.sums import RunningSum, Sums
from fedad.training.table_sums import Vocabulary


class RemoteBackend:
    """With a cut it also runs the server's halves, whose client states go in `folder`."""

    def __init__(
        self,
        sites: SiteGroup,
        vocabulary: Vocabulary,
        recipe: Recipe,
        hardware: Hardware,
        folder: Path,
    ) -> None:
        self.sites, self.recipe, self.hardware, self.folder = sites, recipe, hardware, folder
        self.clients, self.lost = sites.job.trainers, frozenset(sites.lost)
        self.sessions: dict[str, ServerSession] = {}
        self._vocabulary, self._shared = vocabulary, recipe.cut.splitfed == "v2"

    def vocabulary(self) -> Vocabulary:
        return self._vocabulary

    def build(self, request: Build, model: SplitModel) -> None:
        self._server_side = model.server.state.keys()

        def half(position: int) -> ServerHalf:
            cut, folder = self.recipe.cut, self.folder / f"server-half-{position}"
            own = SplitModel(copy.deepcopy(model.network), cut.split, cut.u_shaped)
            return ServerHalf(own, self.recipe, request.objective, self.hardware, folder)

        shared = half(0) if self._shared else None
        for position, site in enumerate(self.sites.job.sites):
            if model.is_split and site not in self.lost:
                self.sessions[site] = ServerSession(site, shared or half(position))
        # No site needs a download. Feature sums take the whole trunk, wherever it is cut.
        network = model.network
        whole = network.backbone.standardize or not model.is_split
        frozen = network.frozen_state() if whole else network.frozen_state(model.client_stages)
        self.sites.total(request, frozen)

    def total(self, request: AnyRequest, tensors: Tensors) -> Sums:
        if not isinstance(request, Train | Evaluate):
            # The run goes on with the scaling that it began with, whoever is lost.
            step = (request.release, request.step) if isinstance(request, Measure) else ()
            return self.sites.total(request, tensors, remember=(type(request), step))
        self.sites.when = _step(request)
        if isinstance(request, Train) and self.lost.issuperset(request.seeds):
            raise RunError(
                f"{' '.join(self.sites.lost.values())} No other site was drawn for round "
                f"{request.round}. Once all are back, repeat the command to resume."
            )
        # Without a lost site's last counts, the validation loss would jump, and early stopping
        # would take that for the model's doing.
        remember = "val" if isinstance(request, Evaluate) and request.role == "val" else None
        drawn = list(request.seeds if isinstance(request, Train) else self.sites.present)
        idle = [site for site in self.sites.present if site not in drawn]
        if not self.sessions:
            return self.sites.total(request, tensors, remember=remember, idle=idle)

        halves = list(dict.fromkeys(session.half for session in self.sessions.values()))
        for half in halves:
            half.open(request, tensors)
        total = self.sites.total(
            request,
            {n: t for n, t in tensors.items() if n.partition("/")[2] not in self._server_side},
            turn=lambda site: self.sessions[site].turn(request),
            order=drawn + idle if self._shared else None,
            remember=remember,
            idle=idle,
        )
        if self._shared:
            return halves[0].close() | total
        beyond_cut = RunningSum()
        for half in halves:
            beyond_cut.add(half.close())
        return beyond_cut.result() | total

    def personal_tensors(self) -> dict[str, Tensors]:
        """The part of each site's personal model that lies beyond the cut."""
        return {site: one.half.learner.personal(site) for site, one in self.sessions.items()}


def _step(request: Train | Evaluate) -> str:
    if isinstance(request, Train):
        return f"round {request.round}"
    return "the test" if request.role == "test" else f"the validation of round {request.round}"
