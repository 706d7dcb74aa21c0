"""All that a clinic can ask of an imaging centre, besides `Train` and `Evaluate` to open a round.

Scans are named by their position in the list that the two share.
"""

from collections.abc import Callable

from fedad.models.tensors import Tensors
from fedad.training.requests import Evaluate, Request, Train


class Prepare(Request, frozen=True):
    """Get ready to train on these `scans`. The scaling of their features is not sent back."""


class Forward(Request, frozen=True):
    """From `pictures` (scan * slices + slice) to the image branch's `outputs`."""


class Backward(Request, frozen=True):
    """Step along the `gradient` of the last outputs, which is multiplied by `loss_scale`.

    Each party sends the `norm` of its own gradients, so that both clip as one model would.
    """


class EndRound(Request, frozen=True):
    """Store the weights."""


ImagingRequest = Prepare | Train | Evaluate | Forward | Backward | EndRound
Ask = Callable[[ImagingRequest, Tensors], Tensors]
