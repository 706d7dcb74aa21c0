"""Choosing the device and the precision, and setting the process up for speed."""

import ctypes
import os
import platform
from dataclasses import dataclass
from typing import Protocol

import torch

from fedad.config.backbone import Backbone
from fedad.errors import ConfigError

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


class HardwareSettings(Protocol):
    @property
    def device(self) -> str: ...
    @property
    def precision(self) -> str: ...
    @property
    def backbone(self) -> Backbone: ...


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str

    @classmethod
    def choose(cls, settings: HardwareSettings) -> "Hardware":
        device = _device(settings.device)
        if settings.precision != "auto":
            return cls(device, settings.precision)
        return cls(device, _best_precision(device) if settings.backbone.networks else "fp32")

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.precision]

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "cpu"

    def tune(self) -> None:
        """Change the process-wide settings that training relies on."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            torch.backends.cudnn.deterministic = True
            torch.backends.cudnn.benchmark = False  # its choice of kernels varies between runs
            return
        # oneDNN keeps 1,024 compiled kernels, and a DenseNet needs about that many per batch size.
        for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(cache, "16384")
        if platform.libc_ver()[0] == "glibc":
            # Keep freed memory: mapping fresh pages for each activation slows every step.
            libc = ctypes.CDLL(None)
            libc.mallopt(_M_MMAP_MAX, 0)
            libc.mallopt(_M_TRIM_THRESHOLD, -1)


def _device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    found = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if index >= found:
        raise ConfigError(f"device={name}: PyTorch sees {found} CUDA devices. Try device=cpu.")
    return torch.device("cuda", index)


def _best_precision(device: torch.device) -> str:
    """16 bits only where the hardware computes in them: emulation is slower than fp32."""
    if device.type == "cuda":
        generation = torch.cuda.get_device_capability(device)[0]
        return "bf16" if generation >= 8 else "fp16" if generation == 7 else "fp32"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"
