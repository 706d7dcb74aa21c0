"""All that a driver can ask of a site, in the order of a run. Each answer is `Sums`."""

from typing import Literal, Protocol

from msgspec import Struct

from fedad.data.features import TableEncoder
from fedad.models.split import SplitModel
from fedad.models.tensors import Tensors
from fedad.objectives import AnyObjective
from fedad.training.sums import Sums
from fedad.training.table_sums import Vocabulary

Role = Literal["val", "test"]


class Request(Struct, frozen=True, forbid_unknown_fields=True, tag=True):
    """The plain part of a request. Tensors travel beside it."""


class Describe(Request, frozen=True):
    """Count the training scans, and sum their targets and table values."""

    objective: AnyObjective
    vocabulary: Vocabulary


class DescribeSpread(Request, frozen=True):
    """Sum the squared distances of the table's numbers from these means."""

    means: list[float]


class Build(Request, frozen=True):
    """Get ready to train. A backend supplies the model."""

    objective: AnyObjective
    encoder: TableEncoder | None


class DescribeFeatures(Request, frozen=True):
    """Sum the frozen image features of the training scans, and their squares."""


class SetConstants(Request, frozen=True):
    """Load the tensors that come with this request. Training never changes them."""


class Train(Request, frozen=True):
    """Train for one round. It comes with `weights/` and the aggregator's `broadcast/`."""

    round: int
    seeds: dict[str, int]  # the clients that were drawn, in the order of their turns
    lr_factor: float
    # A client's share of the average is its training scans over this. None: 1 / `clients` each.
    scans: int | None
    clients: int
    loss_scale: float
    keep: tuple[int, ...]  # earlier rounds whose client state may be asked for again
    partial_branches: tuple[str, ...] = ()  # those that some clients lack, each summed separately


class CountPeople(Request, frozen=True):
    """For `agg=ridge`: count the training people of each stratum, and their samples."""


class SumSketches(Request, frozen=True):
    """For `agg=ridge`: sum X'X times the random directions that come for each wide input."""


class SumProducts(Request, frozen=True):
    """For `agg=ridge`: sum X'X and X'Y by fold. It comes with a basis for each wide input."""

    seed: int
    stratum_weights: list[float]


class Measure(Request, frozen=True):
    """Under `privacy.epsilon`: a step of a noisy sum over the training people. See `privacy/`."""

    release: str
    step: int = 0
    thresholds: dict[str, float] = {}  # by column


class Evaluate(Request, frozen=True):
    """Sum the objective's statistics for the model after `round`. It comes with `weights/`."""

    role: Role
    round: int
    objective: AnyObjective | None = None  # replaces the site's, from this request on


RidgeRequest = CountPeople | SumSketches | SumProducts
SetupRequest = Describe | DescribeSpread | DescribeFeatures | SetConstants | Measure
AnyRequest = SetupRequest | Train | RidgeRequest | Evaluate


class Backend(Protocol):
    """A way to reach the sites: in this process, or across a network."""

    @property
    def clients(self) -> tuple[str, ...]:
        """The clients that have training rows, in a fixed order."""

    @property
    def lost(self) -> frozenset[str]:
        """The clients that no longer answer, and are missing from every sum."""

    def vocabulary(self) -> Vocabulary:
        """The table's columns and the names of their categories, which cannot be summed."""

    def build(self, request: Build, model: SplitModel) -> None:
        """Give each site the model, and set up the server's half if there is a cut."""

    def total(self, request: AnyRequest, tensors: Tensors) -> Sums:
        """Send a request to every site, and add up the answers."""
