"""The optimisation of one side of the cut. Client and server each have their own."""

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
from fedad.training.optimizer import Optimizer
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
        self.grads: Tensors = {}
        self.generators = {}
        for name, module in side.modules.items():
            if isinstance(module, Dropout):
                module.generator = self.generators[name] = torch.Generator(self.device)
        branches: dict[bool, Tensors] = {}
        for name, parameter in side.parameters.items():
            branches.setdefault(in_table_branch(name), {})[name] = parameter
        self.optimizers = [Optimizer(branch, config, self.device) for branch in branches.values()]

    def load(self, weights: Tensors) -> None:
        _overwrite(self.side.state, weights)

    def begin(self, task: Task) -> None:
        """Take the task's weights and start with a fresh optimizer."""
        self.load(task.weights)
        self.reseed(task)
        for optimizer in self.optimizers:
            optimizer.restart(task.rates)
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
        parameters = self.side.parameters
        self.grads = {name: grad for name, p in parameters.items() if (grad := p.grad) is not None}
        grads = list(self.grads.values())
        if not grads:
            return torch.zeros_like(loss_scale)
        if self.scaled:
            torch._foreach_div_(grads, loss_scale)
        if self.method.corrects:
            anchors = [self.anchors[name] for name in self.grads]
            hints = [self.hints[name] for name in self.grads] if self.hints else []
            self.method.correct(grads, [parameters[name] for name in self.grads], anchors, hints)
        if self.clip is None and not self.scaled:
            return torch.zeros_like(loss_scale)
        return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads)))

    def apply(self, norm: Tensor, overflow: Tensor | None) -> None:
        """Take the step, unless fp16 overflowed on either side of the cut."""
        # The optimizer divides as it goes, which saves clipping a pass over the gradients.
        divisor = None if self.clip is None else norm.add(1e-6).div_(self.clip).clamp_min_(1)
        for optimizer in self.optimizers:
            optimizer.step(self.grads, divisor, overflow)
        for name in self.grads:
            self.side.parameters[name].grad = None
        self.grads = {}

    def _blanks(self) -> Tensors:
        return {name: torch.empty_like(p) for name, p in self.side.parameters.items()}


@torch.no_grad()
def _overwrite(targets: Tensors, sources: Tensors) -> Tensors:
    # One call per type, since a mixed list is copied with a kernel per tensor.
    for floating in (True, False):
        if names := [k for k, tensor in targets.items() if tensor.is_floating_point() == floating]:
            torch._foreach_copy_([targets[k] for k in names], [sources[k] for k in names])
    return targets
