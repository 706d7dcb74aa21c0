"""Watching one forward pass of a network, to learn where it can be cut."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from graphlib import TopologicalSorter
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fedad.models.stages import Placeholder

_BATCH = 2  # BatchNorm needs two


@dataclass
class LayerCall:
    """One call of a module. `start` and `end` order it among all calls."""

    path: str
    parent: "LayerCall | None"
    start: int
    end: int = 0
    output: Any = None  # with a `Placeholder` for each tensor
    nodes: list[Any] = field(default_factory=list)  # of those tensors, in the autograd graph

    @property
    def is_spatial(self) -> bool:
        """Whether its one output has several positions, as it has before any pooling."""
        _, *sides = self.output.shape
        return max(sides[1:]) > 1 and (len(sides) > 2 or sides[0] > 1)

    @property
    def depth(self) -> int:
        return 0 if self.parent is None else self.parent.depth + 1


class Trace:
    """A training-mode pass over random images, which leaves the network as it was.

    `bottlenecks` are the calls at which the network can be cut, in order: every path from the
    image to the output goes through their feature maps, and no parameter is used on both sides.
    """

    def __init__(self, network: nn.Module, image_shape: tuple[int, ...]) -> None:
        self.calls: dict[str, list[LayerCall]] = defaultdict(list)
        self.changed_buffers: list[str] = []
        self.rebound_buffers: list[str] = []  # assigned anew, rather than changed in place
        self.position: dict[Any, int] = {}  # of each operation that depends on the image
        self.uses: dict[str, list[int]] = defaultdict(list)  # positions, by parameter
        self._blocked: set[int] = set()

        images = torch.rand(_BATCH, *image_shape, requires_grad=True)
        if any(map(nn.parameter.is_lazy, network.parameters())):
            network.eval()(images.detach())
        trainable = {parameter: parameter.requires_grad for parameter in network.parameters()}
        for parameter in trainable:
            parameter.requires_grad_(parameter.is_floating_point())
        self.output = self._record(network, images)
        if isinstance(self.output, Tensor) and self.output.grad_fn:
            self._read_graph(network, images)
        for parameter, trains in trainable.items():
            parameter.requires_grad_(trains)
        once = [calls[0] for calls in self.calls.values() if len(calls) == 1]
        self.bottlenecks = sorted(filter(self._is_bottleneck, once), key=lambda call: call.end)

    def finished_by(self, boundary: LayerCall) -> dict[str, list[Any]]:
        """The outputs of the outermost modules that read the image and end before `boundary`."""

        def skipped(call: LayerCall | None) -> bool:
            return call is not None and all(
                other.end <= boundary.end and any(node in self.position for node in other.nodes)
                for other in self.calls[call.path]
            )

        return {
            path: [call.output for call in calls]
            for path, calls in self.calls.items()
            if skipped(calls[0]) and not all(skipped(call.parent) for call in calls)
        }

    def _record(self, network: nn.Module, images: Tensor) -> Any:
        clock, stack = count(), list[LayerCall]()

        def enter(path: str, *_: Any) -> None:
            stack.append(LayerCall(path, stack[-1] if stack else None, next(clock)))
            self.calls[path].append(stack[-1])

        def leave(_module: nn.Module, _inputs: Any, output: Any) -> None:
            call = stack.pop()
            call.end, call.output = next(clock), tree_map_only(Tensor, _placeholder, output)
            call.nodes = [leaf.grad_fn for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]

        hooks = []
        for path, module in network.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):  # these take no hooks
                hooks.append(module.register_forward_pre_hook(partial(enter, path)))
                hooks.append(module.register_forward_hook(leave))
        before = {name: (buffer, buffer.clone()) for name, buffer in network.named_buffers()}
        # Only the graph's shape is wanted, so nothing is saved for a backward pass.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(_drop, _drop):
            output = network.train()(images.clone())
        for hook in hooks:
            hook.remove()
        for name, (buffer, values) in before.items():
            now = network.get_buffer(name)
            if now is not buffer:
                self.rebound_buffers.append(name)
                path, _, attribute = name.rpartition(".")
                setattr(network.get_submodule(path), attribute, buffer)
            if not torch.equal(now, values):
                self.changed_buffers.append(name)
                buffer.detach_().copy_(values)
        return output

    def _read_graph(self, network: nn.Module, images: Tensor) -> None:
        names = {parameter: name for name, parameter in network.named_parameters()}
        inputs_of: dict[Any, list[Any]] = {}
        pending = [self.output.grad_fn]
        while pending:
            if (node := pending.pop()) not in inputs_of:
                inputs_of[node] = [before for before, _ in node.next_functions if before]
                pending += inputs_of[node]

        made_of: dict[Any, set[str]] = {}  # the parameters behind each other operation
        for node in TopologicalSorter(inputs_of).static_order():
            leaf = getattr(node, "variable", None)
            sources = [self.position[n] for n in inputs_of[node] if n in self.position]
            parameters = {name for n in inputs_of[node] for name in made_of.get(n, ())}
            if leaf is images or sources:
                here = self.position[node] = len(self.position)
                self._blocked.update(range(min(sources, default=here) + 1, here))
                for name in parameters:
                    self.uses[name].append(here)
            else:
                made_of[node] = {names[leaf]} if leaf in names else parameters
        for positions in self.uses.values():
            self._blocked.update(range(positions[0], positions[-1]))

    def _is_bottleneck(self, call: LayerCall) -> bool:
        if not isinstance(call.output, Placeholder) or call.nodes[0] not in self.position:
            return False
        batch, *sides = call.output.shape
        # A module that is running at the cut would update its buffers on both sides of it.
        stateful = (self.calls.get(name.rpartition(".")[0]) for name in self.changed_buffers)
        return (
            batch == 1
            and len(sides) > 1
            and self.position[call.nodes[0]] not in self._blocked
            and all(c and not c[0].start < call.start < call.end < c[-1].end for c in stateful)
        )


def _placeholder(tensor: Tensor) -> Placeholder:
    first, *rest = tensor.shape or (_BATCH,)
    return Placeholder((first // _BATCH, *rest), tensor.dtype)


def _drop(_: Any) -> Any:
    return None
