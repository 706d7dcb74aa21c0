"""Calls from one site to another. The server relays them, and can neither read nor forge them."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from fedad.deploy import messages as m
from fedad.deploy.kit import certified_name
from fedad.deploy.masking import Masker
from fedad.models.tensors import Tensors


class Peers:
    """One site's calls to the others, and its answers to theirs, under AES-256-GCM.

    The keys come from the secrets that `masker` agreed on. A call's nonce is its number, which is
    not sent, so calls cannot be repeated or reordered either.
    """

    def __init__(self, name: str, masker: Masker | None, server: m.Channel) -> None:
        self.name, self.masker, self.server = name, masker, server
        self._made: Counter[str] = Counter()
        self._answered: Counter[str] = Counter()
        self._last: dict[str, tuple[bytes, Tensors]] = {}

    def call(
        self,
        site: str,
        request: m.PeerRequest,
        tensors: Tensors | None = None,
        answer: type = m.Plain,
        device: torch.device = m.CPU,
    ) -> tuple[Any, Tensors]:
        """The `answer` of `site`, with its tensors on `device`."""
        nonce = self._next_nonce(self._made, site)
        frame = m.encode(request, tensors)
        sealed = self._cipher(site, f"call from {self.name}").encrypt(nonce, frame, None)
        reply = self.server(m.encode(m.Relay(site), {"sealed": m.as_tensor(sealed)}))
        sealed = m.as_bytes(m.decode(reply, m.Plain)[1]["sealed"])
        return m.decode(self._open(site, f"answer from {site}", nonce, sealed), answer, device)

    def serve(self, site: str, tensors: Tensors, answer: Callable[[bytes], bytes]) -> Tensors:
        """The sealed `answer` to a call from `site`. One that was sent twice is answered once."""
        sealed = m.as_bytes(tensors["sealed"])
        if site not in self._last or self._last[site][0] != sealed:
            nonce = self._next_nonce(self._answered, site)
            frame = answer(self._open(site, f"call from {site}", nonce, sealed))
            reply = self._cipher(site, f"answer from {self.name}").encrypt(nonce, frame, None)
            self._last[site] = sealed, {"sealed": m.as_tensor(reply)}
        return self._last[site][1]

    def _next_nonce(self, counts: Counter[str], site: str) -> bytes:
        counts[site] += 1
        return counts[site].to_bytes(12)

    def _cipher(self, site: str, purpose: str) -> AESGCM:
        if self.masker is None:
            raise m.PeerError("this job has no other site")
        return AESGCM(self.masker.key_with(certified_name(site), purpose))

    def _open(self, site: str, purpose: str, nonce: bytes, sealed: bytes) -> bytes:
        try:
            return self._cipher(site, purpose).decrypt(nonce, sealed, None)
        except InvalidTag:
            raise m.PeerError(f"a message from {site} was altered, or is not the next") from None
