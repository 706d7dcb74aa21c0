"""Everything that crosses the network: a line of JSON, and then safetensors bytes."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import msgspec
import torch
from msgspec import Meta, Struct
from safetensors import SafetensorError
from safetensors.torch import load, save

from fedad.config import Config
from fedad.data.features import Summary, TableEncoder
from fedad.models.tensors import Tensors, place

Precision = Literal["fp32", "bf16", "fp16"]
Amount = Annotated[int, Meta(ge=0, le=2**53)]
Role = Literal["val", "test"]

# Sends one message and returns the answer. It raises `Fault` if none comes.
Channel = Callable[[bytes], bytes]


class Fault(Exception):
    """The other end is silent, has failed, or has sent something unusable."""


class Message(Struct, frozen=True, forbid_unknown_fields=True, tag=True):
    pass


# From the server to a site, in the order of a job.


class Join(Message, frozen=True):
    version: str
    config: Config


class Load(Message, frozen=True):
    classes: tuple[str, ...]
    precision: Precision


class Build(Message, frozen=True):
    """With the frozen tensors. The answer has the feature sums, if the model needs them."""

    encoder: TableEncoder | None
    run: Annotated[str, Meta(pattern=r"^\w[\w.-]*\Z")]  # becomes a folder's name


class Standardize(Message, frozen=True):
    """With the head's `center` and `scale`."""


class Train(Message, frozen=True):
    """With `weights/` and `hints/` of the site's side."""

    round: int
    seed: int
    rates: dict[str, float]
    loss_scale: float


class Evaluate(Message, frozen=True):
    """With the weights of the site's side."""

    role: Role


Request = Join | Load | Build | Standardize | Train | Evaluate


# From a site to the server. Nothing else leaves a site.


class Offer(Message, frozen=True):
    labels: tuple[str, ...]  # empty if the job names the classes
    precision: Precision
    device: str


class Census(Message, frozen=True):
    people: Amount
    scans: Amount
    training: tuple[Amount, ...]  # scans per class
    withheld: tuple[Role, ...]
    summary: Summary | None
    masked: tuple[str, ...]
    # Each is one hash over many rows.
    id: str
    test_id: str
    features_id: str | None
    key: str


class Trained(Message, frozen=True):
    """With the weights of the site's side. JSON has null for a loss that is not finite."""

    steps: Amount
    loss: float | None
    loss_scale: Annotated[float, Meta(gt=0)]
    bytes_up: Amount
    bytes_down: Amount


class Counts(Message, frozen=True):
    """Only validation has a summed `loss`, and only the test an `auc`."""

    confusion: list[list[Amount]]
    loss: Annotated[float, Meta(ge=0)] | None = None
    auc: Annotated[float, Meta(ge=0, le=1)] | None = None


class Exchange(Message, frozen=True):
    """A call of `Link`, with its tensors. Only a split job has any."""

    step: Literal["learn", "forward", "backward", "apply", "infer"]
    wanted: tuple[str, ...] = ()


class Done(Message, frozen=True):
    pass


class Failure(Message, frozen=True):
    reason: str


def encode(message: Message, tensors: Tensors | None = None) -> bytes:
    plain = {name: tensor.detach().contiguous().cpu() for name, tensor in (tensors or {}).items()}
    return msgspec.json.encode(message) + b"\n" + save(plain)


def decode(frame: bytes, kind: Any, device: torch.device) -> tuple[Any, Tensors]:
    """A message of `kind`, and its tensors. A `Failure` in its place is raised as a `Fault`."""
    try:
        header, _, body = frame.partition(b"\n")
        message, tensors = msgspec.json.decode(header, type=kind | Failure), load(body)
    except (msgspec.DecodeError, SafetensorError, AttributeError, KeyError, TypeError) as error:
        raise Fault(f"its message cannot be read ({error})") from None
    if isinstance(message, Failure):
        raise Fault(message.reason)
    return message, {name: place(tensor, device) for name, tensor in tensors.items()}


def check(tensors: Tensors, like: Tensors, what: str) -> None:
    """Raise a `Fault` unless `tensors` has the names, shapes and types of `like`, and is finite."""
    if odd := sorted(tensors.keys() ^ like.keys()):
        raise Fault(f"{what} {'lacks' if odd[0] in like else 'has the unknown tensor'} {odd[0]}")
    for name, tensor in tensors.items():
        found, due = (f"{t.dtype} {list(t.shape)}" for t in (tensor, like[name]))
        if found != due:
            raise Fault(f"{what} has {name} as {found} instead of {due}")
    check_finite(tensors, what)


def check_finite(tensors: Tensors, what: str) -> None:
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise Fault(f"{what} is not finite in {name}. If training diverged, try a lower lr")
