"""Pairwise masks: the sum is right, a single message is noise, and misuse is refused."""

import math
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
import torch
from msgspec.structs import replace

pytest.importorskip("cryptography")

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.hashes import SHA256

from fedad.deploy.masking import Identity, MaskedSum, Masker, MaskingError, layout_of

SITES = frozenset("abc")


def certify(name, key, signer, days=1):
    def named(text):
        return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])

    now = datetime.now(UTC)
    dates = now - timedelta(days=9), now + timedelta(days=days)
    builder = x509.CertificateBuilder(named("root"), named(name), key.public_key(), 1, *dates)
    return builder.sign(signer, SHA256())


@pytest.fixture(scope="module")
def kits():
    keys = {name: rsa.generate_private_key(65537, 1024) for name in [*SITES, "root", "other"]}
    root = certify("root", keys["root"], keys["root"])
    made = {n: Identity(keys[n], certify(n, keys[n], keys["root"]), root) for n in SITES}
    return made | {
        "foreign b": Identity(keys["b"], certify("b", keys["b"], keys["other"]), root),
        "expired b": Identity(keys["b"], certify("b", keys["b"], keys["root"], days=-1), root),
    }


def agreed(kits):
    maskers = [Masker(name, SITES, kits[name], b"job") for name in sorted(SITES)]
    for masker in maskers:
        masker.agree(keys_of(maskers))
    return maskers


def keys_of(maskers):
    return {name: masker.signed_key for name, masker in zip("abc", maskers, strict=True)}


def total(maskers, parts, questions=(b"", b"", b"")):
    running = MaskedSum()
    for masker, question, part in zip(maskers, questions, parts, strict=False):
        running.add(layout_of(part), masker.mask(0, question, part))
    return running.result()


def test_the_sum_of_every_type_and_shape(kits):
    def part():
        return {
            "weights": torch.randn(40, 30, 8, 8).to(memory_format=torch.channels_last),
            "half": torch.randint(-9, 9, (3,)).bfloat16(),
            "counts": torch.randint(-(2**60), 2**60, (2, 2)),
            "gram": torch.randn(300, 300, dtype=torch.float64) * 1e6,
            "loss": torch.randn((), dtype=torch.float64),
            "nothing": torch.zeros(0, 3),
        }

    parts = [part() for _ in SITES]
    found = total(agreed(kits), parts)
    assert layout_of(found) == layout_of(parts[0])
    exact = {name: sum(p[name].double() for p in parts) for name in found}
    torch.testing.assert_close(found["weights"].double(), exact["weights"], rtol=6e-8, atol=1e-14)
    assert found["counts"].equal(sum(p["counts"] for p in parts))
    for name in ("half", "gram", "loss"):
        torch.testing.assert_close(found[name].double(), exact[name], rtol=1e-15, atol=1e-9)


def test_small_summaries_are_exact_over_the_whole_range_of_float64(kits):
    random = np.random.default_rng(0)
    values = random.normal(size=(3, 500)) * 10.0 ** random.integers(-320, 300, (3, 500))
    values[:, :3] = [[1e200, 5e-324, -0.1], [1e-200, 0, 0.1], [-1e200, -0.0, 0]]
    found = total(agreed(kits), [{"sums": torch.from_numpy(row)} for row in values])["sums"]
    assert found[:3].tolist() == [1e-200, 5e-324, 0]
    np.testing.assert_array_max_ulp(found.numpy(), [math.fsum(c) for c in values.T], 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_every_bit_of_a_message_is_random_and_no_mask_comes_twice(kits, dtype):
    zeros = {name: torch.zeros(40_000 // dtype.itemsize, dtype=dtype) for name in "xy"}
    (a, b, _), (again, _, _) = agreed(kits), agreed(kits)
    asked = [(a, 0), (a, 1), (b, 0), (again, 0)]
    words = np.concatenate([masker.mask(number, b"", zeros) for masker, number in asked])
    assert len(np.unique(words)) == len(words)
    bits = np.unpackbits(words.view(np.uint8)).reshape(-1, 64).mean(axis=0)
    assert np.abs(bits - 0.5).max() < 7 * 0.5 / math.sqrt(len(words))


@pytest.mark.parametrize("number", [4, 5])
def test_a_repeated_message_is_refused(kits, number):
    masker = agreed(kits)[0]
    masker.mask(5, b"", {"x": torch.ones(1)})
    with pytest.raises(MaskingError, match="no mask is used twice"):
        masker.mask(number, b"another", {"x": torch.ones(1)})


def test_a_swapped_key_is_refused(kits):
    maskers = agreed(kits)
    keys = keys_of(maskers)
    for swapped in (
        replace(keys["b"], key=keys["c"].key),
        replace(keys["b"], certificate=b"none"),
        keys["c"],
        Masker("b", SITES, kits["foreign b"], b"job").signed_key,
        Masker("b", SITES, kits["expired b"], b"job").signed_key,
        Masker("b", SITES, kits["b"], b"another job").signed_key,
        Masker("b", SITES - {"c"}, kits["b"], b"job").signed_key,
    ):
        with pytest.raises(MaskingError, match="key given for b was not signed by that kit"):
            maskers[0].agree(keys | {"b": swapped})


def test_a_site_is_summed_with_its_own_set_or_not_at_all(kits):
    keys, masker = keys_of(agreed(kits)), Masker("a", SITES, kits["a"], b"job")
    with pytest.raises(MaskingError, match=r"exactly a, b, c, and was given keys of a, b$"):
        masker.agree({name: keys[name] for name in "ab"})
    with pytest.raises(MaskingError, match="before the keys were agreed"):
        masker.mask(0, b"", {"x": torch.ones(1)})
    with pytest.raises(MaskingError, match="at least one other"):
        Masker("a", frozenset("a"), kits["a"], b"job")


def test_there_is_no_sum_without_a_site_or_over_different_requests(kits):
    parts = [{"x": torch.ones(1)}] * 3
    with pytest.raises(MaskingError, match="do not cancel"):
        total(agreed(kits)[:2], parts)
    with pytest.raises(MaskingError, match="do not cancel"):
        total(agreed(kits), parts, [b"one model", b"one model", b"another"])
    with pytest.raises(MaskingError, match="other tensors"):
        total(agreed(kits), [*parts[:2], {"x": torch.ones(2)}])


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        (torch.tensor([1, torch.nan]), "is not finite"),
        (torch.tensor([-torch.inf]).double(), "is not finite"),
        (torch.tensor([[-8192.0]]), "would overflow"),
        (torch.tensor([-(2**63)]), "would overflow"),
        (torch.tensor([1e308], dtype=torch.float64), "would overflow"),
        (torch.full((70_000,), 3e18, dtype=torch.float64), "would overflow"),
    ],
)
def test_a_site_checks_its_own_values(kits, values, reason):
    with pytest.raises(MaskingError, match=f"its x .*{reason}"):
        agreed(kits)[0].mask(0, b"", {"x": values})


def test_the_largest_accepted_values_do_not_overflow(kits):
    parts = [{"x": torch.tensor([[8191.0, -8191.0]]), "variance": torch.tensor([2.0**60])}] * 3
    found = total(agreed(kits), parts)
    assert (found["x"].tolist(), found["variance"].item()) == ([[24573, -24573]], 3 * 2.0**60)
