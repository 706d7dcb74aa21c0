"""Adam and SGD, as one call each to PyTorch's fused kernels.

`torch.optim` takes the same steps, but its bookkeeping is a quarter of a small model's step.
"""

import torch
from torch import Tensor

from fedad.config import Config
from fedad.models.tensors import Tensors


class Optimizer:
    """For parameters that share a learning rate. Its state is allocated once."""

    def __init__(self, parameters: Tensors, config: Config, device: torch.device) -> None:
        self.parameters = parameters
        self.weight_decay = config.weight_decay
        self.rate, self.steps = torch.zeros((), device=device), torch.zeros((), device=device)
        adaptive = parameters if config.optimizer == "adam" else {}
        self.means = {name: torch.zeros_like(p) for name, p in adaptive.items()}
        self.squares = {name: torch.zeros_like(p) for name, p in adaptive.items()}

    def restart(self, rates: dict[str, float]) -> None:
        self.rate.fill_(rates[next(iter(self.parameters))])
        torch._foreach_zero_([self.steps, *self.means.values(), *self.squares.values()])

    @torch.no_grad()
    def step(self, grads: Tensors, divisor: Tensor | None, overflow: Tensor | None) -> None:
        """Step along `grads` / `divisor`, unless `overflow` is 1."""
        names = [name for name in self.parameters if name in grads]
        if not names:
            return
        lists = [self.parameters[name] for name in names], [grads[name] for name in names]
        if not self.means:
            torch._fused_sgd_(
                *lists, [], lr=self.rate, weight_decay=self.weight_decay,
                momentum=0.0, dampening=0.0, nesterov=False, is_first_step=False,
                maximize=False, grad_scale=divisor, found_inf=overflow,
            )  # fmt: skip
            return
        self.steps.add_(1 if overflow is None else 1 - overflow)
        moments = [self.means[name] for name in names], [self.squares[name] for name in names]
        torch._fused_adam_(
            *lists, *moments, [], [self.steps] * len(names), lr=self.rate,
            weight_decay=self.weight_decay, beta1=0.9, beta2=0.999, eps=1e-8, amsgrad=False,
            maximize=False, grad_scale=divisor, found_inf=overflow,
        )  # fmt: skip
