"""The optimisation of one side of the cut. Client and server each have their own."""

from typing import Any

import torch
from torch import Tensor

from fedad.config import Config
from fedad.models.heads import Dropout
from fedad.models.split import Side
from fedad.models.tensors import Tensors
from fedad.seeds import derive_seed
from fedad.training.aggregators import Aggregator
from fedad.training.hardware import Hardware
from fedad.training.messages import Task
from fedad.training.rates import in_table_branch


class Learner:
    """Trains a `Side` for one task after another.

    Every tensor that a step touches is allocated once and then overwritten, and no step reads a
    value back from the device. That is what lets a step be replayed as a CUDA graph.
    """

    def __init__(self, side: Side, method: Aggregator, config: Config, hardware: Hardware) -> None:
        self.side = side
        self.method = method
        self.clip = config.clip
        self.scaled = hardware.precision == "fp16"
        self.device = hardware.device
        self.anchors: Tensors = {}
        self.hints: Tensors = {}
        self.generators = {}
        for name, module in side.modules.items():
            if isinstance(module, Dropout):
                module.generator = self.generators[name] = torch.Generator(self.device)
        self.optimizer = _optimizer(side.parameters, config, self.device)

    def load(self, weights: Tensors) -> None:
        _overwrite(self.side.state, weights)

    def begin(self, task: Task) -> None:
        """Take the task's weights and start with a fresh optimizer."""
        self.load(task.weights)
        self.reseed(task)
        if self.optimizer is None:
            return
        if moments := [t for state in self.optimizer.state.values() for t in state.values()]:
            torch._foreach_zero_(moments)
        for group in self.optimizer.param_groups:
            group["lr"].fill_(task.rates[group["param_names"][0]])
        if self.method.corrects:
            self.anchors = _overwrite(self.anchors or self._blanks(), task.weights)
            if task.hints:
                self.hints = _overwrite(self.hints or self._blanks(), task.hints)

    def reseed(self, task: Task) -> None:
        for name, generator in self.generators.items():
            generator.manual_seed(derive_seed(task.seed, name))

    @torch.no_grad()
    def measure(self, loss_scale: Tensor) -> Tensor:
        """After a backward pass: unscale and correct the gradients, and return their norm."""
        reached = {k: p for k, p in self.side.parameters.items() if p.grad is not None}
        grads = [p.grad for p in reached.values() if p.grad is not None]
        if not grads:
            return torch.zeros_like(loss_scale)
        if self.scaled:
            torch._foreach_div_(grads, loss_scale)
        if self.method.corrects:
            anchors = [self.anchors[name] for name in reached]
            hints = [self.hints[name] for name in reached] if self.hints else []
            self.method.correct(grads, list(reached.values()), anchors, hints)
        if self.clip is None and not self.scaled:
            return torch.zeros_like(loss_scale)
        return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads)))

    def apply(self, norm: Tensor, overflow: Tensor | None) -> None:
        """Take the step, unless fp16 overflowed on either side of the cut."""
        if self.optimizer is None:
            return
        # A fused optimizer divides by `grad_scale` as it goes, which saves clipping a pass.
        if self.clip is not None:
            self.optimizer.grad_scale = ((norm + 1e-6) / self.clip).clamp_min(1)
        self.optimizer.found_inf = overflow
        self.optimizer.step()
        for parameter in self.side.parameters.values():
            parameter.grad = None

    def _blanks(self) -> Tensors:
        return {name: torch.empty_like(p) for name, p in self.side.parameters.items()}


def _optimizer(parameters: Tensors, config: Config, device: torch.device) -> Any:
    branches: dict[bool, list[tuple[str, Tensor]]] = {}
    for name, parameter in parameters.items():
        branches.setdefault(in_table_branch(name), []).append((name, parameter))
    groups = [{"params": named, "lr": torch.ones((), device=device)} for named in branches.values()]
    if not groups:
        return None
    if config.optimizer == "sgd":
        return torch.optim.SGD(groups, weight_decay=config.weight_decay, fused=True)
    return torch.optim.Adam(
        groups, weight_decay=config.weight_decay, fused=True, capturable=device.type == "cuda"
    )


@torch.no_grad()
def _overwrite(targets: Tensors, sources: Tensors) -> Tensors:
    # One call per type, since a mixed list is copied with a kernel per tensor.
    for floating in (True, False):
        if names := [k for k, tensor in targets.items() if tensor.is_floating_point() == floating]:
            torch._foreach_copy_([targets[k] for k in names], [sources[k] for k in names])
    return targets
