"""A run's model, ready to predict on this machine."""

from dataclasses import dataclass

import msgspec
import numpy as np
import torch

from fedad.config import Config, load
from fedad.console import progress
from fedad.data.pixels import Pixels
from fedad.errors import DataError
from fedad.objectives import Classification
from fedad.prediction.cases import Cases
from fedad.results.run import Run
from fedad.training import trained as stored
from fedad.training.batches import Arrays, BatchLoader
from fedad.training.hardware import Hardware


@dataclass(frozen=True)
class Model:
    config: Config
    trained: stored.Trained
    hardware: Hardware
    synthetic: bool

    @classmethod
    def open(cls, run: Run, client: str | None, device: str | None) -> "Model":
        _require_finished(run)
        config = _config(run, device)
        hardware = Hardware.choose(config)
        if hardware.name == run.result["device"]:  # then the run's own figures can be repeated
            hardware = Hardware(hardware.device, run.result["precision"])
        hardware.tune()
        trained = stored.load(run.path, config, client)
        trained.network.run_on(hardware.device, hardware.dtype)
        return cls(config, trained, hardware, run.result["synthetic"])

    def arrays(self, cases: Cases, pixels: Pixels | None) -> Arrays:
        encoder = self.trained.encoder
        return Arrays(
            has_image=np.array([path is not None for path in cases.paths]),
            pictures=pixels.array if pixels else None,
            table=encoder.transform(cases.features) if encoder else None,
        )

    @torch.no_grad()
    def probabilities(self, arrays: Arrays) -> np.ndarray:
        store, rows = BatchLoader(arrays, self.hardware.device), np.arange(len(arrays))
        logits = []
        with progress("Predicting", len(rows) * store.slices) as advance:
            for batch in store.inference_batches(rows):
                logits.append(self.trained.network(batch))
                for _ in range(len(logits[-1])):
                    advance()
        return Classification(self.trained.classes).pool_slices(torch.cat(logits), len(rows))


def _require_finished(run: Run) -> None:
    if run.status == "missing":
        below = "".join(f"\n  {found.path}" for found in Run.find(run.path)[:10])
        hint = f" Name one of those in it, such as:{below}" if below else ""
        raise DataError(f"{run.path} is not a run's folder.{hint}")
    if run.status != "finished":
        raise DataError(f"{run.path} is {run.status}: repeat its `fedad train` command first.")
    if audit := run.result.get("audit"):
        raise DataError(f"{run.path} belongs to a {audit} audit, whose labels may be shuffled.")


def _config(run: Run, device: str | None) -> Config:
    """The run's settings, except those that describe the machine it was trained on."""
    here = load([f"device={device}"] if device else [])
    local = {"device": here.device, "precision": here.precision, "cache_dir": here.cache_dir}
    try:
        return msgspec.convert(run.config | local, Config)
    except msgspec.ValidationError as error:
        raise DataError(
            f"{run.path / 'config.yaml'} does not suit this version of fedad: {error}"
        ) from None
