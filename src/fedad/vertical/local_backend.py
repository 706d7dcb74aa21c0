"""The backend of a vertical simulation: both parties in one process."""

from dataclasses import replace
from pathlib import Path

from fedad.data.dataset import Dataset
from fedad.models.split import SplitModel
from fedad.models.tensors import Tensors
from fedad.models.vertical import VerticalModel
from fedad.training.hardware import Hardware
from fedad.training.local_backend import LocalBackend
from fedad.training.recipe import Recipe
from fedad.training.requests import AnyRequest, Build
from fedad.training.site import ClientRows
from fedad.training.sums import Sums
from fedad.vertical.clinic import Clinic
from fedad.vertical.imaging import ImagingCentre


class VerticalBackend(LocalBackend):
    """The parties work on their own layers of one network, which ends as the whole model."""

    site: Clinic

    def __init__(
        self,
        dataset: Dataset,
        clients: dict[str, ClientRows],
        recipe: Recipe,
        hardware: Hardware,
        folder: Path,
        cache_dir: str | None,
    ) -> None:
        clinic = Clinic(replace(dataset, pixels=None), clients, recipe, hardware, folder)
        super().__init__(clinic, folder / "imaging")
        self.dataset, self.cache_dir = dataset, cache_dir

    def build(self, request: Build, model: SplitModel) -> None:
        assert isinstance(model, VerticalModel)
        site = self.site
        imaging = ImagingCentre(
            self.dataset, model, site.recipe, site.hardware, self.folder, self.cache_dir
        )
        site.connect(request, model, imaging.answer, imaging.loader.slices)

    def total(self, request: AnyRequest, tensors: Tensors) -> Sums:
        return self.site.answer(request, tensors)
