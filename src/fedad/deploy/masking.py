"""Secure aggregation by pairwise masks (Bonawitz et al., CCS 2017), without dropout recovery.

Every two sites agree on a secret for the job. From it both derive the same random numbers for each
message, which one adds to its values and the other subtracts. A masked message is uniformly random,
and the masks cancel only in the sum over all the sites.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric import padding, rsa, x25519
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_private_key

from fedad.errors import RunError

Layout = dict[str, tuple[str, tuple[int, ...]]]  # each tensor's type and shape

_PSS = padding.PSS(padding.MGF1(SHA256()), padding.PSS.DIGEST_LENGTH)
_BLOCK = 2**15  # words masked at a time, so that they stay in the processor's cache
_LONGEST_VECTOR = 2**16  # beyond this, a vector is stored as compactly as a matrix
_DIGIT = 32  # bits in a digit of a number that is wider than 64 bits


class MaskingError(RunError):
    """Masking cannot go on safely. The message quotes no data, so a site may send it."""


class FixedPoint(NamedTuple):
    """A value x is stored as the integer x * 2**fraction, modulo 2**bits."""

    bits: int
    fraction: int


_INTEGER, _WEIGHT = FixedPoint(64, 0), FixedPoint(64, 48)
_WIDE, _EXACT = FixedPoint(128, 64), FixedPoint(2112, 1074)  # the latter holds any float64


@dataclass(frozen=True)
class Identity:
    """A kit's private key and certificate, and the consortium's root certificate."""

    key: rsa.RSAPrivateKey
    certificate: x509.Certificate
    root: x509.Certificate

    @classmethod
    def from_pem(cls, key: bytes, certificate: bytes, root: bytes) -> "Identity":
        private = load_pem_private_key(key, None)
        assert isinstance(private, rsa.RSAPrivateKey)  # FLARE makes no other kind
        return cls(private, *map(x509.load_pem_x509_certificate, (certificate, root)))


class SignedKey(msgspec.Struct, frozen=True):
    """A site's public key for one job, signed with its kit."""

    key: bytes
    signature: bytes
    certificate: bytes


class Masker:
    """One site's masks for one job. Its key is new each time, and is never stored.

    `sites` are the names in the certificates of all who are summed, `name` included. `job` is
    whatever they must all have been told alike.
    """

    def __init__(self, name: str, sites: frozenset[str], identity: Identity, job: bytes) -> None:
        if name not in sites or len(sites) < 2:
            raise MaskingError("masking takes this site and at least one other")
        self._name, self._sites, self._root = name, sites, identity.root
        self._terms = msgspec.json.encode(["fedad masks 1", sorted(sites), job])
        self._private = x25519.X25519PrivateKey.generate()
        self._secrets: dict[str, bytes] = {}
        self._last = -1
        public = self._private.public_key().public_bytes_raw()
        self.signed_key = SignedKey(
            public,
            identity.key.sign(self._terms + public, _PSS, SHA256()),
            identity.certificate.public_bytes(Encoding.DER),
        )

    def agree(self, keys: Mapping[str, SignedKey]) -> None:
        """Take every site's key, as the server relays them."""
        if keys.keys() != self._sites:
            raise MaskingError(
                f"it is summed with exactly {', '.join(sorted(self._sites))}, and was given keys "
                f"of {', '.join(sorted(keys))}"
            )
        self._secrets = {
            site: self._private.exchange(self._verified(site, keys[site]))
            for site in self._sites - {self._name}
        }

    def key_with(self, site: str, purpose: str) -> bytes:
        """A key for this job that only this site and `site` know, and that makes no mask."""
        if site not in self._secrets:
            raise MaskingError(f"it has agreed on no key with {site}")
        return HKDF(SHA256(), 32, self._terms, purpose.encode()).derive(self._secrets[site])

    def _verified(self, site: str, signed: SignedKey) -> x25519.X25519PublicKey:
        with suppress(InvalidSignature, ValueError, TypeError):
            certificate = x509.load_der_x509_certificate(signed.certificate)
            certificate.verify_directly_issued_by(self._root)
            names = certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
            signer, now = certificate.public_key(), datetime.now(UTC)
            if (
                [name.value for name in names] == [site]
                and now <= certificate.not_valid_after_utc
                and isinstance(signer, rsa.RSAPublicKey)
            ):
                signer.verify(signed.signature, self._terms + signed.key, _PSS, SHA256())
                return x25519.X25519PublicKey.from_public_bytes(signed.key)
        raise MaskingError(f"the key given for {site} was not signed by that kit for this job")

    def mask(
        self, number: int, question: bytes, tensors: Mapping[str, torch.Tensor]
    ) -> torch.Tensor:
        """The masked values of `tensors`, as 64-bit words.

        `number` must rise from message to message. The masks depend on it and on `question`, so
        they do not cancel between sites that were asked different things.
        """
        if not self._secrets:
            raise MaskingError("it was asked for values before the keys were agreed")
        if number <= self._last:
            raise MaskingError(f"message {number} was asked for again, and no mask is used twice")
        self._last = number
        layout = layout_of(tensors)
        context = msgspec.json.encode([number, question, layout])
        streams = []
        for site, secret in self._secrets.items():
            key = HKDF(SHA256(), 32, self._terms, context).derive(secret)
            cipher = Cipher(algorithms.AES256(key), modes.CTR(bytes(16))).encryptor()
            streams.append((np.add if site < self._name else np.subtract, cipher))
        zeros, noise = memoryview(bytes(8 * _BLOCK)), np.empty(_BLOCK + 2, "<u8")

        def add_masks(values: np.ndarray, kind: str) -> None:
            for start in range(0, len(values), _BLOCK):
                block = values[start : start + _BLOCK]
                for combine, cipher in streams:
                    size = len(block) * np.dtype(kind).itemsize
                    cipher.update_into(zeros[:size], noise.data.cast("B"))
                    combine(block, noise.view(kind)[: len(block)], out=block)

        words = np.zeros(_length(layout), "<u8")
        add_masks(words[-1:], "<u8")  # a zero, by which the server sees that the masks cancelled
        for names, form, part in _sections(layout, words):
            values = [_checked(name, tensors[name], form, len(self._sites)) for name in names]
            if form.bits == 64:
                scaled = np.rint(values[0] * 2.0**form.fraction) if form.fraction else values[0]
                part.view("<i8")[:] = scaled
                add_masks(part, "<u8")
            else:
                digits = _digits(np.concatenate(values), form)
                add_masks(digits.reshape(-1), "<u4")
                part.view("<u4")[:] = _carried(digits).reshape(-1)
        return torch.from_numpy(words.view("<i8"))


class MaskedSum:
    """The server's running sum of masked messages. The first one sets the `layout`."""

    def __init__(self) -> None:
        self.layout: Layout = {}
        self._words = np.zeros(0, "<u8")

    def add(self, layout: Layout, message: torch.Tensor) -> None:
        """Add what `Masker.mask` gave for tensors of this `layout_of`."""
        if message.dtype != torch.int64 or message.shape != (_length(layout),):
            raise MaskingError("its masked message has the wrong length")
        words = message.numpy().view("<u8")
        if not len(self._words):
            self.layout, self._words = layout, words.copy()
            return
        if layout != self.layout:
            raise MaskingError("its message has other tensors than the other sites'")
        self._words[-1:] += words[-1:]
        pairs = zip(_sections(layout, self._words), _sections(layout, words), strict=True)
        for (_, form, total), (_, _, part) in pairs:
            if form.bits == 64:
                total += part
            else:
                digits = _as_digits(total, form) + _as_digits(part, form)
                total.view("<u4")[:] = _carried(digits).reshape(-1)

    def result(self) -> dict[str, torch.Tensor]:
        """The sum, once every site's message has been added."""
        if self._words[-1]:
            raise MaskingError(
                "The masks do not cancel: a site is missing from the sum, or the sites were not "
                "sent the same request."
            )
        tensors = {}
        for names, form, part in _sections(self.layout, self._words):
            if form.bits > 64:
                values = _floats(_as_digits(part, form), form)
            elif form.fraction:
                values = part.view("<i8").astype(np.float32) * 2.0**-form.fraction
            else:
                values = part.view("<i8").copy()
            sizes = [math.prod(self.layout[name][1]) for name in names]
            for name, flat in zip(names, torch.from_numpy(values).split(sizes), strict=True):
                dtype, shape = self.layout[name]
                tensors[name] = flat.reshape(shape).to(getattr(torch, dtype))
        return tensors


def layout_of(tensors: Mapping[str, torch.Tensor]) -> Layout:
    return {
        name: (str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
        for name, tensor in sorted(tensors.items())
    }


def _fixed_point(dtype: str, shape: tuple[int, ...]) -> FixedPoint:
    """Vectors get more bits: they are few values, and hold variances and sums of any size."""
    if "float" not in dtype:
        return _INTEGER
    matrix, vector = (_WIDE, _EXACT) if dtype == "float64" else (_WEIGHT, _WIDE)
    return vector if len(shape) < 2 and math.prod(shape) <= _LONGEST_VECTOR else matrix


def _length(layout: Layout) -> int:
    return 1 + sum(math.prod(s) * _fixed_point(d, s).bits // 64 for d, s in layout.values())


def _sections(
    layout: Layout, words: np.ndarray
) -> Iterator[tuple[list[str], FixedPoint, np.ndarray]]:
    """Cut a message into a section for each matrix, and one for all the vectors of a type."""
    groups: dict[object, list[str]] = {}
    for name, (dtype, shape) in sorted(layout.items()):
        shared = _fixed_point(dtype, shape).bits > 64 and len(shape) < 2
        groups.setdefault(_fixed_point(dtype, shape) if shared else name, []).append(name)
    start = 0
    for names in groups.values():
        form = _fixed_point(*layout[names[0]])
        end = start + sum(math.prod(layout[name][1]) for name in names) * form.bits // 64
        yield names, form, words[start:end]
        start = end


def _checked(name: str, tensor: torch.Tensor, form: FixedPoint, sites: int) -> np.ndarray:
    """The values, if they are finite and the sum of as many from every site cannot overflow."""
    dtype = {_INTEGER: torch.int64, _WEIGHT: torch.float32}.get(form, torch.float64)
    values = tensor.detach().to("cpu", dtype).reshape(-1).numpy()
    largest = max(float(values.max(initial=0)), -float(values.min(initial=0)))
    if not math.isfinite(largest):
        raise MaskingError(f"its {name} is not finite. If training diverged, try a lower lr")
    limit = 2.0 ** min(form.bits - 1 - form.fraction, 1023) / (sites + 1)
    if largest >= limit:
        raise MaskingError(
            f"its {name} exceeds {limit:.3g}, and would overflow the masked sum. If training "
            "diverged, try a lower lr"
        )
    return values


def _digits(values: np.ndarray, form: FixedPoint) -> np.ndarray:
    """Signed digits, shaped (digits, values), the least significant first."""
    digits = np.empty((form.bits // _DIGIT, len(values)), np.int64)
    for place in reversed(range(len(digits))):
        exponent = place * _DIGIT - form.fraction
        digits[place] = digit = np.trunc(np.ldexp(values, -exponent))
        values = values - np.ldexp(digit, exponent)
    return digits


def _as_digits(words: np.ndarray, form: FixedPoint) -> np.ndarray:
    return words.view("<u4").reshape(form.bits // _DIGIT, -1).astype(np.int64)


def _carried(digits: np.ndarray) -> np.ndarray:
    """Digits from 0 to 2**32 - 1. Summed without carries, each would leak more than the total."""
    for place in range(1, len(digits)):
        digits[place] += digits[place - 1] >> _DIGIT
    return digits & (2**_DIGIT - 1)


def _floats(digits: np.ndarray, form: FixedPoint) -> np.ndarray:
    sign = np.where(digits[-1] >> (_DIGIT - 1), -1, 1)
    exponents = np.arange(len(digits))[:, None] * _DIGIT - form.fraction
    return sign * np.ldexp(_carried(digits * sign).astype(float), exponents).sum(axis=0)
