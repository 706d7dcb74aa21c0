"""Private set intersection (Meadows, 1986), by OpenMined's library on an elliptic curve.

The site that asks learns which of its items the other has too, or only how many. The other learns
nothing. Each list is padded to a power of two, so that its length says little.
"""

import secrets
from collections.abc import Callable, Collection

import private_set_intersection.python as psi

from fedad.deploy.messages import as_bytes, as_tensor
from fedad.models.tensors import Tensors

Send = Callable[[Tensors], Tensors]  # to the other site's `answer`
_SHORTEST = 64


def find(items: Collection[str], send: Send) -> set[str]:
    """The items that the other site has too."""
    client, padded = psi.client.CreateWithNewKey(True), _padded(items)
    return {padded[index] for index in client.GetIntersection(*_ask(client, padded, send))}


def count(items: Collection[str], send: Send) -> int:
    """How many of the items the other site has too."""
    client = psi.client.CreateWithNewKey(False)
    return client.GetIntersectionSize(*_ask(client, _padded(items), send))


def answer(items: Collection[str], question: Tensors, *, named: bool) -> Tensors:
    """The other end of `find` if `named`, and else of `count`."""
    server = psi.server.CreateWithNewKey(named)
    request = psi.Request.FromString(as_bytes(question["request"]))
    # Unlike a Bloom filter, the raw form has no false matches, so its first two numbers are unused.
    setup = server.CreateSetupMessage(0.0, 0, _padded(items), psi.DataStructure.RAW)
    parts = {"setup": setup, "response": server.ProcessRequest(request)}
    return {name: as_tensor(part.SerializeToString()) for name, part in parts.items()}


def _ask(client: psi.client, items: list[str], send: Send) -> tuple[psi.ServerSetup, psi.Response]:
    reply = send({"request": as_tensor(client.CreateRequest(items).SerializeToString())})
    return (
        psi.ServerSetup.FromString(as_bytes(reply["setup"])),
        psi.Response.FromString(as_bytes(reply["response"])),
    )


def _padded(items: Collection[str]) -> list[str]:
    own = list(set(items))
    length = max(_SHORTEST, 1 << (len(own) - 1).bit_length())
    return own + [secrets.token_hex() for _ in range(length - len(own))]
