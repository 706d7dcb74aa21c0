"""Local optimisation with `torch.optim`, and the learning rate of each round."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, optim

from fedad.models.tensors import Tensors
from fedad.training.settings import OptimizerSettings


class LocalOptimizer:
    """A fused `torch.optim` optimizer that is reset in place, so a CUDA graph stays valid."""

    def __init__(self, parameters: Tensors, settings: OptimizerSettings) -> None:
        device = next(iter(parameters.values())).device
        by_rate: dict[float, list[Tensor]] = {}
        for name, rate in learning_rates(settings, parameters).items():
            by_rate.setdefault(rate, []).append(parameters[name])
        self.parameters, self.peak_rates = list(parameters.values()), list(by_rate)
        groups = [{"params": p, "lr": torch.tensor(lr, device=device)} for lr, p in by_rate.items()]
        common: dict[str, Any] = {"weight_decay": settings.weight_decay, "fused": True}
        self.optimizer: Any
        if settings.optimizer == "sgd":
            self.optimizer = optim.SGD(groups, momentum=settings.momentum, **common)
            # Left to torch, the buffer stays uninitialised if fp16 skips the very first step.
            for parameter in parameters.values() if settings.momentum else ():
                self.optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        else:
            kind = optim.AdamW if settings.optimizer == "adamw" else optim.Adam
            self.optimizer = kind(groups, capturable=device.type == "cuda", **common)

    @property
    def state(self) -> list[Tensor]:
        return [tensor for own in self.optimizer.state.values() for tensor in own.values()]

    def reset(self, lr_factor: float) -> None:
        """Start afresh, at this share of the peak learning rates."""
        for group, rate in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
            group["lr"].fill_(lr_factor * rate)
        if state := self.state:
            torch._foreach_zero_(state)

    def step(self, divisor: Tensor | None, overflow: Tensor | None) -> None:
        """Step along the gradients over `divisor`, unless `overflow` is 1.

        The kernel divides as it goes, unless stacked clients each have a divisor of their own.
        """
        if divisor is not None and divisor.ndim:
            for grad in (p.grad for p in self.parameters if p.grad is not None):
                grad.div_(divisor.view(-1, *[1] * (grad.ndim - 1)))
            divisor = None
        # These two attributes are how `torch.amp.GradScaler` steers a fused optimizer.
        self.optimizer.grad_scale, self.optimizer.found_inf = divisor, overflow
        self.optimizer.step()


def learning_rates(
    settings: OptimizerSettings, names: Iterable[str], lr_factor: float = 1.0
) -> dict[str, float]:
    """The rate of each named parameter."""
    table_lr = settings.table_lr or settings.lr
    return {n: lr_factor * (table_lr if n.startswith("table.") else settings.lr) for n in names}


def lr_factor(schedule: str, number: int, rounds: int) -> float:
    """The share of the peak learning rate in round `number`, counted from 1."""
    if schedule == "cosine":  # PyTorch's CosineAnnealingLR, stepped once a round
        return _cosine((number - 1) / rounds, floor=0.0)
    if schedule == "onecycle":  # PyTorch's OneCycleLR at its defaults, in the middle of the round
        progress, peak_at = (number - 0.5) / rounds, 0.3
        if progress < peak_at:
            return _cosine(1 - progress / peak_at, floor=1 / 25)
        return _cosine((progress - peak_at) / (1 - peak_at), floor=1 / 25e4)
    return 1.0


def _cosine(distance: float, floor: float) -> float:
    return floor + (1 - floor) * (1 + math.cos(math.pi * distance)) / 2
