"""Deriving the shortcut's graph from a model's.

Attention and channel shuffles are fused on every device. On the CPU, images also stay channels last and
tensors that have one reader are overwritten.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from ...graph.activations import is_activation, with_functions
from ...ops.convolution import pad_same
from ...ops.padding import pad
from ...ops.quantized.convolution import Int8Conv2d
from ...ops.quantized.rounding import fake_quantize
from ...support import sizes
from ..fusions import fuse
from . import forms

_IN_PLACE: dict[Any, Callable[..., Any]] = {
    torch.relu: torch.relu_,
    torch.sigmoid: torch.sigmoid_,
    torch.tanh: torch.tanh_,
    F.hardtanh: F.hardtanh_,
    F.leaky_relu: F.leaky_relu_,
}
# These give a tensor of their own, and their gradients do not read it.
_OVERWRITABLE = (
    *(forms.convolve, forms.convolve_same, forms.add_, forms.add_to_first_channels_),
    *(torch.add, torch.sub, torch.mul, torch.cat, nn.Linear, nn.ConvTranspose2d, nn.Conv3d),
)
_NEVER_VIEWS = (*_OVERWRITABLE, *_IN_PLACE.values(), torch.softmax, torch.div, sizes.own_copy, nn.Conv2d)


class Rewritten:
    """A copy of a model's graph that takes ``layers`` as its first argument, and calls them directly."""

    def __init__(self, model: fx.GraphModule, on_cpu: bool) -> None:
        self.graph = fuse(with_functions(model))
        calls = [node for node in self.graph.nodes if node.op == "call_module"]
        self.layers = tuple(model.get_submodule(node.target) for node in calls)
        self._kinds = {node: type(layer) for node, layer in zip(calls, self.layers, strict=True)}
        self._call_directly(calls)
        for node in list(self.graph.nodes) if on_cpu else ():
            if not node.kwargs:
                self._tune(node)

    def outputs_may_alias(self) -> bool:
        """Whether an output may share memory with an input, a weight or another output."""
        bases: dict[fx.Node, set[fx.Node]] = {}
        for node in self.graph.nodes:
            callee = self._callee(node)
            if node.op in ("placeholder", "get_attr") or callee in _NEVER_VIEWS or is_activation(callee):
                bases[node] = {node}
            else:
                # A view is of a call's first tensor. A layer may hand back any, as a branch does.
                read = node.all_input_nodes[1:] if node in self._kinds else node.all_input_nodes[:1]
                bases[node] = set().union(*(bases[x] for x in read if x.target != "size")) or {node}
        found = [base for output in self.graph.output_node().all_input_nodes for base in bases[output]]
        given = any(base.op in ("placeholder", "get_attr") for base in found)
        return given or len(found) > len(set(found))

    def _callee(self, node: fx.Node) -> Any:
        """The function that a node calls, or the class of its layer."""
        return self._kinds.get(node, node.target)

    def _call_directly(self, calls: list[fx.Node]) -> None:
        """``self.name(x)`` becomes ``layers[i].forward(x)``, which skips two slow steps of ``nn.Module``."""
        with self.graph.inserting_before():
            layers = self.graph.placeholder("layers")
        for position, node in enumerate(calls):
            with self.graph.inserting_before(node):
                layer = self.graph.call_function(operator.getitem, (layers, position))
            node.op, node.target, node.args = "call_method", "forward", (layer, *node.args)

    def _tune(self, node: Any) -> None:
        callee = self._callee(node)
        if callee is nn.Conv2d:
            del self._kinds[node]
            _tune_convolution(node)
        elif (
            callee is fake_quantize and self._kinds.get(x := node.args[0]) is Int8Conv2d and len(x.users) == 1
        ):
            node.target, node.args = forms.convolve_int8, (*x.args, *node.args[1:])
            self.graph.erase_node(x)
        elif callee is torch.add and all(isinstance(x, fx.Node) for x in node.args):
            if orders := [pair for pair in (node.args, node.args[::-1]) if self._may_overwrite(pair[0])]:
                _add_in_place(node, *orders[0])
        elif callee in _IN_PLACE and self._may_overwrite(node.args[0]) and not _gradient_needs_input(node):
            node.target = _IN_PLACE[callee]

    def _may_overwrite(self, x: Any) -> bool:
        if not isinstance(x, fx.Node) or self._callee(x) not in _OVERWRITABLE:
            return False
        return sum(user.target != "size" for user in x.users) == 1


def _gradient_needs_input(node: Any) -> bool:
    return node.target is F.leaky_relu and node.args[1] < 0


def _tune_convolution(node: Any) -> None:
    layer, x = node.args
    node.op, node.target = "call_function", forms.convolve
    if x.target is pad_same and len(x.users) == 1 and x.args[3:] in ((), (0,)):
        node.target, node.args = forms.convolve_same, (layer, *x.args[:3])
        node.graph.erase_node(x)


def _add_in_place(node: Any, total: Any, other: Any) -> None:
    node.target, node.args = forms.add_, (total, other)
    if other.target is pad and len(other.users) == 1 and other.args[2:] == ("constant", 0):
        source, pads = other.args[:2]
        channels_only = len(pads) == 8 and not any(pads[:3] + pads[4:])
        if channels_only and isinstance(pads[3], int) and pads[3] > 0:
            node.target, node.args = forms.add_to_first_channels_, (total, source, pads[3])
            node.graph.erase_node(other)
