"""A finished run's network, with its classes and its table encoder."""

from dataclasses import dataclass
from pathlib import Path

import msgspec

from fedad.config import Config
from fedad.data.features import TableEncoder
from fedad.models import model_io
from fedad.models.network import Network
from fedad.models.settings import ModelSettings


@dataclass(frozen=True)
class Trained:
    network: Network
    classes: tuple[str, ...]
    encoder: TableEncoder | None


def load(folder: Path, config: Config, client: str | None = None) -> Trained:
    model = model_io.load(folder, ModelSettings.of(config), client)
    encoder = msgspec.convert(model.details["table"], TableEncoder | None)
    return Trained(model.network, tuple(model.details["classes"]), encoder)
