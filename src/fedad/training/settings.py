"""The settings that each part of the engine reads. `config.part(...)` fills them by name."""

from msgspec import Struct


class RoundSettings(Struct, frozen=True):
    rounds: int
    schedule: str = "constant"
    patience: int | None = None
    select: str = "loss"
    fraction: float = 1.0
    weighting: str = "size"
    seed: int = 0


class OptimizerSettings(Struct, frozen=True):
    optimizer: str
    lr: float
    table_lr: float | None = None
    momentum: float = 0.0
    weight_decay: float = 0.0
    clip: float | None = None


class BatchSettings(Struct, frozen=True):
    batch_size: int
    local_epochs: int = 1
    oversample: bool = False


class CutSettings(Struct, frozen=True):
    split: str = "none"
    splitfed: str = "v1"
    u_shaped: bool = False
    quantize: bool = False
