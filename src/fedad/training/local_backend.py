"""The backend of a simulation: the driver, one site and the server half in one process."""

from pathlib import Path

from fedad.models.split import SplitModel
from fedad.models.tensors import Tensors
from fedad.training.requests import AnyRequest, Build, Evaluate, Train
from fedad.training.server_half import ServerHalf
from fedad.training.site import Site
from fedad.training.sums import Sums
from fedad.training.table_sums import Vocabulary


class LocalBackend:
    """All three work on one model. `folder` holds the client states of the server half."""

    lost: frozenset[str] = frozenset()

    def __init__(self, site: Site, folder: Path | None = None) -> None:
        self.site, self.folder = site, folder
        self.clients = tuple(site.trainers)

    def vocabulary(self) -> Vocabulary:
        return self.site.vocabulary()

    def build(self, request: Build, model: SplitModel) -> None:
        site = self.site
        self.server = ServerHalf(model, site.recipe, request.objective, site.hardware, self.folder)
        site.build(request, model, self.server)

    def total(self, request: AnyRequest, tensors: Tensors) -> Sums:
        if not isinstance(request, Train | Evaluate) or not self.site.model.is_split:
            return self.site.answer(request, tensors)
        self.server.open(request, tensors)
        answer = self.site.answer(request, tensors)
        return self.server.close() | answer

    def personal_models(self) -> dict[str, Tensors]:
        """The tensors that each client used in place of the global ones, when last evaluated."""
        learners = self.site.learner, self.server.learner
        models = {c: learners[0].personal(c) | learners[1].personal(c) for c in self.clients}
        return {client: own for client, own in models.items() if own}
