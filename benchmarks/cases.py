"""What is timed, and at what size on each kind of device."""

from dataclasses import dataclass

PEERS = ("ordinary", "flower", "pfl", "tuned")

# The peers build this model and no other. Random weights cost the same arithmetic as trained ones.
COMMON = (
    "backbone.weights=none",
    "backbone.freeze=stem",
    "backbone.fusion=concat",
    "backbone.table.pieces=1",
    "backbone.table.batch_norm=false",
    "image_size=224",
    "optimizer=adam",
    "patience=null",
)


@dataclass(frozen=True)
class Size:
    samples: int  # per client and round, after oversampling
    rounds: int  # timed
    warm_up: int = 1
    uneven: bool = False  # clients differ in size, and so do their last batches


@dataclass(frozen=True)
class Case:
    settings: tuple[str, ...]
    clients: int
    contenders: tuple[str, ...]
    cpu: Size
    cuda: Size


# fedad captures a CUDA graph for each shape of batch in the first round.
_PAPER = Size(148, rounds=5, warm_up=2, uneven=True)
_TABLE = Size(64, rounds=10, warm_up=3)
_MANY = Size(64, rounds=5, warm_up=2)
_TOKEN = Size(4, rounds=1)  # small batches, so that activations hide no growth

_ALL = ("fedad", "fedad-fp32", "ordinary", "flower", "tuned")
_LOOPS = ("fedad", "ordinary", "tuned")
_SMALL = ("fedad", "ordinary", "flower", "pfl")
_LORA = ("backbone=vit_small_patch14_dinov2", "backbone.lora=8")
_MLP = ("backbone=mlp", "optimizer=adam")
_VOLUMES = ("backbone=multi_input", "view=volume", "batch_size=4")

CASES = {
    "resnet50": Case(("backbone=resnet50",), 7, _ALL, Size(32, 1), _PAPER),
    "densenet169": Case(("backbone=densenet169",), 7, _ALL, Size(32, 1), _PAPER),
    "multi_input_2d": Case(("backbone=multi_input",), 7, _LOOPS, Size(32, 1), _PAPER),
    "multi_input_3d": Case(_VOLUMES, 3, _LOOPS, Size(4, 1), Size(64, 3, 2)),
    "vit_lora": Case(_LORA, 7, _LOOPS, Size(32, 1), _PAPER),
    "mlp_6": Case(_MLP, 6, _SMALL, _TABLE, _TABLE),
    "mlp_100": Case(_MLP, 100, _SMALL, _MANY, _MANY),
    "mlp_1000": Case(_MLP, 1000, _SMALL, _MANY, _MANY),
    "memory_10000": Case(_MLP, 10_000, ("fedad",), _MANY, _MANY),
    "memory_7": Case(("backbone=resnet18",), 7, ("fedad",), _TOKEN, _TOKEN),
    "memory_100": Case(("backbone=resnet18",), 100, ("fedad",), _TOKEN, _TOKEN),
}
