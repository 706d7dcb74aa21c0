"""Everything that crosses the network: a line of JSON, and then safetensors bytes.

The engine's requests (`training/requests.py`) travel as they are. Those here start and end a job.
"""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import msgspec
import torch
from msgspec import Meta, Struct
from safetensors import SafetensorError
from safetensors.torch import load, save

from fedad.deploy.job import DeployedJob
from fedad.deploy.masking import Layout, SignedKey
from fedad.models.tensors import Tensors, place
from fedad.training.requests import AnyRequest, Build, Request
from fedad.vertical.requests import ImagingRequest

Precision = Literal["fp32", "bf16", "fp16"]
Topic = Literal["labels", "categories", "hashes", "notes"]
RunName = Annotated[str, Meta(pattern=r"^\w[\w.-]*\Z")]  # becomes part of a folder's name

# Sends one message and returns the answer. It raises `PeerError` if none comes.
Channel = Callable[[bytes], bytes]
CPU = torch.device("cpu")


class PeerError(Exception):
    """The other end is silent, has failed, or has sent something unusable."""


# From the server to a site.


class Join(Request, frozen=True):
    """Accept or refuse a job. The answer is an `Offer`."""

    job: DeployedJob


class ShareKeys(Request, frozen=True):
    """Every site's key, from which each derives its masks."""

    keys: dict[str, SignedKey]


class ListNames(Request, frozen=True):
    """Put the site's names of a topic in a table that can be summed, or without a shape size it."""

    topic: Topic
    shape: tuple[int, int] | None = None


class Load(Request, frozen=True):
    """Read and split the data, and count it."""

    classes: tuple[str, ...]
    precision: Precision
    by_id: bool = False  # draw each person's role from the ID alone


class Match(Request, frozen=True):
    """Look for the site's people `among` the others', by private set intersection.

    The site asks the others with the same request. Unless `named`, it learns only a count.
    """

    among: Literal["everybody", "tested"]
    named: bool = False


class Relayed(Request, frozen=True):
    """Answer the `sealed` call of another site."""

    sender: str


class BuildBranch(Request, frozen=True):
    """For an imaging centre: get ready to train, from the weights that come with this."""

    outputs: int


class Open(Request, frozen=True):
    """Start a run's folder at the site, with the client state of the run that it `continues`."""

    run: RunName
    continues: RunName | None = None


class Score(Request, frozen=True):
    """Answer one step of `results.summed.score` on the test predictions."""

    step: str


class Save(Request, frozen=True):
    """Store the predictions and the personal model, whose part beyond a cut comes with this.

    The answer is `Saved`.
    """

    details: dict[str, Any]  # for the model's file
    facts: dict[str, Any]  # what scoring needs besides the task


class Close(Request, frozen=True):
    """The run is finished, so its client state can go."""


JobRequest = Join | ShareKeys | ListNames | Load | Open | Score | Save | Close


class Call(Struct, frozen=True, forbid_unknown_fields=True):
    """A numbered request. A site that lacks tensors of `layout` sends zeros in their place."""

    number: int
    request: AnyRequest | Build | JobRequest | Match | Relayed | BuildBranch
    layout: Layout = {}


# From a site to another, sealed: a `Match`, and what a clinic asks of an imaging centre.


class UseScans(Request, frozen=True):
    """The people, or single scans, that both parties have, in the order that numbers the scans."""

    keys: list[str]


class DescribeScans(Request, frozen=True):
    """The answer is `Scans`."""


PeerRequest = Match | UseScans | DescribeScans | ImagingRequest


# From a site to the server. Nothing else leaves a site.


class Answer(Struct, frozen=True, forbid_unknown_fields=True, tag=True):
    pass


class Offer(Answer, frozen=True):
    """Settings only, and nothing about the data."""

    precision: Precision
    device: str
    min_people: int
    key: SignedKey | None


class Masked(Answer, frozen=True):
    """With the masked `words` of the site's sums."""

    layout: Layout


class Plain(Answer, frozen=True):
    """With the site's sums in an unmasked job, or with the tensors of a step across the cut."""


class Saved(Answer, frozen=True):
    """Only an unmasked job gets the site's own test scores."""

    scores: dict[str, Any] | None = None


class Exchange(Answer, frozen=True):
    """A call of `Link`, with its tensors. Only a job with a cut has any."""

    step: Literal["begin", "learn", "forward", "backward", "step", "end", "infer"]
    wanted: tuple[str, ...] = ()


class Relay(Answer, frozen=True):
    """With a `sealed` call for another site."""

    to: str


class Scans(Answer, frozen=True):
    """Only ever sealed, for the clinic: how many scans each key has, and a hash of each scan."""

    counts: tuple[int, ...]
    fingerprints: tuple[str, ...]
    slices: int


class Failure(Answer, frozen=True):
    reason: str


Message = tuple[Answer, Tensors]


def as_tensor(content: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def as_bytes(tensor: torch.Tensor) -> bytes:
    return tensor.cpu().numpy().tobytes()


def encode(message: Struct, tensors: Tensors | None = None) -> bytes:
    plain = {name: tensor.detach().contiguous().cpu() for name, tensor in (tensors or {}).items()}
    return msgspec.json.encode(message) + b"\n" + save(plain)


def decode(frame: bytes, kind: Any, device: torch.device = CPU) -> tuple[Any, Tensors]:
    """A message of `kind`, and its tensors. A `Failure` in place of an `Answer` is raised."""
    try:
        header, _, body = frame.partition(b"\n")
        message = msgspec.json.decode(header, type=kind if kind is Call else kind | Failure)
        tensors = load(body)
    except (msgspec.DecodeError, SafetensorError, AttributeError, KeyError, TypeError) as error:
        raise PeerError(f"its message cannot be read ({error})") from None
    if isinstance(message, Failure):
        raise PeerError(message.reason)
    return message, {name: place(tensor, device) for name, tensor in tensors.items()}


def check_finite(tensors: Tensors, what: str) -> None:
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise PeerError(f"{what} is not finite in {name}. If training diverged, try a lower lr")
