"""The cost of secure aggregation: `python -m benchmarks.masking` (extra: `bench-masking`).

It sums six sites' updates under fedad's masks and under FLARE's homomorphic encryption, then
compares the masks with one round of ResNet-18 on synthetic scans. Times are CPU seconds on one
thread, for all the sites and the server together.
"""

import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from unittest import mock

import numpy as np
import tenseal
import timm
import torch
from nvflare.lighter.impl.he import HEBuilder

import fedad
from fedad.deploy.kit import Kit, certified_name
from fedad.deploy.masking import MaskedSum, Masker, layout_of
from fedad.deploy.provision import provision
from fedad.training.driver import Driver, State

SITES = [f"s{number}" for number in range(6)]
ROUND = (
    "data.people=700",  # about 1,030 training scans, as in the split-learning paper
    "backbone=resnet18",
    "backbone.weights=none",
    "image_size=224",
    "split=none",
    "oversample=false",
    "clients=6",
    "rounds=2",
    "device=cpu",
)

Update = dict[str, torch.Tensor]
Summed = tuple[Update, int]  # with the bytes that one site sends


def masked(kits: Path, updates: Sequence[Update]) -> Callable[[], Summed]:
    names = [certified_name(site) for site in SITES]
    maskers = [
        Masker(name, frozenset(names), Kit.open(kits / site, "site").identity(), b"benchmark")
        for site, name in zip(SITES, names, strict=True)
    ]
    keys = {name: masker.signed_key for name, masker in zip(names, maskers, strict=True)}
    for masker in maskers:
        masker.agree(keys)

    def total() -> Summed:
        running, number = MaskedSum(), time.monotonic_ns()
        for masker, update in zip(maskers, updates, strict=True):
            words = masker.mask(number, b"", update)
            running.add(layout_of(update), words)
        return running.result(), words.nbytes

    return total


def encrypted(updates: Sequence[Update]) -> Callable[[], Summed]:
    """CKKS with the parameters that FLARE's provisioner chooses."""
    builder = HEBuilder()
    builder.initialize(None, None)
    context = tenseal.context_from(builder.get_serialized_context(is_client=True), n_threads=1)

    def total() -> Summed:
        running = None
        for update in updates:
            sent = tenseal.ckks_vector(context, update["weights"].numpy()).serialize()
            received = tenseal.ckks_vector_from(context, sent)
            running = received if running is None else running.add_(received)
        return {"weights": torch.tensor(running.decrypt())}, len(sent)

    return total


def measure(total: Callable[[], Summed], updates: Sequence[Update]) -> tuple[float, int, float]:
    """The best time of three, the bytes from a site, and the largest error."""
    seconds = []
    for _ in range(3):
        started = time.process_time()
        sums, size = total()
        seconds.append(time.process_time() - started)
    errors = [(sums[n] - sum(u[n].double() for u in updates)).abs().max() for n in sums]
    return min(seconds), size, float(np.max(errors))


def second_round(folder: str) -> tuple[float, int]:
    """The CPU seconds of a simulated round after one to warm up, and its training scans."""
    seconds, advance = [], Driver.advance

    def timed(driver: Driver, state: State) -> State:
        started = time.process_time()
        state = advance(driver, state)
        seconds.append(time.process_time() - started)
        return state

    with mock.patch.object(Driver, "advance", timed):
        run = fedad.train(*ROUND, output_dir=folder)
    return seconds[-1], (run.cohort["role"] == "train").sum()


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        kits = Path(scratch) / "kits"
        provision(kits, "localhost", 8002, SITES)
        updates = [{"weights": torch.randn(1_000_000) / 20} for _ in SITES]
        ours, theirs = measure(masked(kits, updates), updates), measure(encrypted(updates), updates)
        one_round, scans = second_round(scratch)
        updates = [timm.create_model("resnet18", num_classes=3).state_dict() for _ in SITES]
        added, _, _ = measure(masked(kits, updates), updates)

    print("\nA million values from each of six sites")
    for name, (seconds, size, error) in {"Masks": ours, "TenSEAL": theirs}.items():
        print(f"  {name:8} {seconds:6.3f} s  {size / 1e6:5.1f} MB a site  error {error:.0e}")
    time_share, byte_share = ours[0] / theirs[0], ours[1] / theirs[1]
    print(f"  Masks take {time_share:.1%} of the time and {byte_share:.1%} of the bytes")
    print(f"A round of ResNet-18 on {scans} synthetic scans takes {one_round:.1f} s")
    print(f"  Masks add {added:.2f} s, or {added / one_round:.1%}")


if __name__ == "__main__":
    main()
