"""The machine's name, and the fastest that it multiplies matrices."""

import os
import re
import time
from collections.abc import Iterable
from pathlib import Path

import torch

from benchmarks.records import Machine
from fedad.training.hardware import Hardware

_SIDES = {"cpu": 2048, "cuda": 8192}
_SECONDS = 1.0


def measure(device: torch.device, precisions: Iterable[str]) -> Machine:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    words = [f"{len(os.sched_getaffinity(0))} cores of {found[1] if found else 'an unnamed CPU'}"]
    if device.type == "cuda":
        words.insert(0, torch.cuda.get_device_name(device))
        # By default cuDNN runs fp32 convolutions in TF32, so that is their ceiling.
        torch.set_float32_matmul_precision("high")
    words += [f"{torch.get_num_threads()} threads", f"torch {torch.__version__}"]
    rates = {name: _matrix_rate(Hardware(device, name)) for name in sorted(precisions)}
    return Machine(", ".join(words), rates)


def _matrix_rate(hardware: Hardware) -> float:
    side = _SIDES[hardware.device.type]
    left, right, product = torch.randn(3, side, side, device=hardware.device, dtype=hardware.dtype)
    # A product gets oneDNN's kernels, which convolutions use, only as a convolution.
    maps = left.view(1, side // 32, 32, side).permute(0, 3, 1, 2)
    ways = (
        lambda: torch.mm(left, right, out=product),
        lambda: torch.conv2d(maps, right[:, :, None, None]),
    )
    times: list[float] = []
    deadline = time.perf_counter() + _SECONDS
    while len(times) < 3 * len(ways) or time.perf_counter() < deadline:
        for multiply in ways:
            started = time.perf_counter()
            multiply()[..., -1].flatten()[0].item()  # waits for a GPU
            times.append(time.perf_counter() - started)
    return 2 * side**3 / min(times)
