"""A finished run's model, ready to predict on this machine."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import msgspec
import numpy as np
import torch

from fedad import plugins
from fedad.config import Config, load
from fedad.console import progress
from fedad.data.features import TableEncoder
from fedad.models import model_io
from fedad.models.network import Network
from fedad.models.settings import ModelSettings
from fedad.objectives import AnyObjective
from fedad.results.run import Run
from fedad.training.batches import Arrays, BatchLoader
from fedad.training.hardware import Hardware


@dataclass(frozen=True)
class TrainedModel:
    config: Config
    network: Network
    objective: AnyObjective
    encoder: TableEncoder | None
    hardware: Hardware

    @classmethod
    def open(
        cls,
        run: Run,
        client: str | None = None,
        device: str | None = None,
        allow: Collection[object] = (),
    ) -> Self:
        """The global model, or `client`'s own. The user's network is built only if in `allow`."""
        here = load([], {"device": device} if device else {})
        config = run.settings(device=here.device, precision="auto", cache_dir=here.cache_dir)
        plugins.require_allowed({"backbone": msgspec.to_builtins(config.backbone)}, allow)
        hardware = Hardware.choose(config)
        if hardware.name == run.result["device"]:  # then the run's own figures can be repeated
            hardware = Hardware(hardware.device, run.result["precision"])
        hardware.tune()
        stored = model_io.load(run.path, ModelSettings.of(config), client)
        objective = msgspec.convert({"task": "classification"} | stored.details, AnyObjective)
        encoder = msgspec.convert(stored.details["table"], TableEncoder | None)
        network = stored.network.run_on(hardware.device, hardware.dtype)
        return cls(config, network, objective, encoder, hardware)

    @torch.no_grad()
    def predict(self, arrays: Arrays, rows: np.ndarray | None = None) -> np.ndarray:
        """The objective's prediction for all rows or for `rows`, averaged over its slices."""
        loader = BatchLoader(arrays, self.hardware.device)
        rows = np.arange(len(arrays)) if rows is None else rows
        outputs = []
        with progress("Predicting", len(rows) * loader.slices) as advance:
            for batch in loader.inference_batches(rows):
                outputs.append(self.network(batch))
                for _ in range(len(outputs[-1])):
                    advance()
        return self.objective.pool_slices(torch.cat(outputs), len(rows))
