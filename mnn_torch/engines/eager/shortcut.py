"""A second, quicker version of a model's code, for eager calls that nothing is watching.

It fuses attention and channel shuffles. On the CPU it also keeps images channels last, overwrites tensors
that have one reader, and passes over ``nn.Module``'s machinery. A hook or a layer of the user's could tell,
so either one sends the call through the graph itself.
"""

import operator
from collections.abc import Callable
from itertools import chain, repeat
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from ...graph.activations import with_functions
from ...graph.nodes import replace
from ...ops.convolution import pad_same
from ...ops.padding import pad
from ..allocator import keep_freed_memory
from ..fusions import fuse
from . import forms

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_hooks_of = operator.itemgetter(*_HOOKS)
_global_hooks = operator.attrgetter(*(f"_global{name}" for name in _HOOKS))
_IN_PLACE: dict[Any, Callable[..., Any]] = {
    torch.relu: torch.relu_,
    torch.sigmoid: torch.sigmoid_,
    torch.tanh: torch.tanh_,
    F.hardtanh: F.hardtanh_,
    F.leaky_relu: F.leaky_relu_,
}
# These give a tensor of their own, and their gradients do not read it.
_FRESH = (
    *(forms.convolve, forms.convolve_same, forms.add_, forms.add_to_first_channels_),
    *(torch.add, torch.sub, torch.mul, torch.cat),
)
_FRESH_LAYERS = (nn.Linear, nn.ConvTranspose2d, nn.Conv3d)


class Shortcut:
    """The quicker code for a graph module's layers as they are now."""

    def __init__(self, model: fx.GraphModule, on_cpu: bool) -> None:
        self._children = list(model._modules.values())
        modules = [module for child in self._children if child is not None for module in child.modules()]
        self._modules, self._types = modules, list(map(type, modules))
        self._fields = list(map(vars, modules))
        self._stock = all(
            isinstance(module, fx.GraphModule) or kind.__module__.startswith(("torch.nn.", "mnn_torch."))
            for module, kind in zip(modules, self._types, strict=True)
        )
        self._on_cpu = on_cpu
        keep_freed_memory()
        code = (_shortened(model) if on_cpu else fuse(with_functions(model))).python_code("self")
        scope = dict(code.globals)
        exec(code.src, scope)
        self._forward = scope["forward"]

    def run(self, model: nn.Module, *inputs: Tensor) -> Any:
        if torch.is_grad_enabled():
            return self._forward(model, *inputs)
        with torch._C._AutoDispatchBelowADInplaceOrView():  # Nothing needs views and versions tracked.
            return self._forward(model, *inputs)

    def describes(self, model: nn.Module, on_cpu: bool) -> bool:
        """Whether the model still has the layers that this was written for."""
        return (
            on_cpu == self._on_cpu
            and list(model._modules.values()) == self._children
            and list(map(type, self._modules)) == self._types
        )

    def goes_unnoticed(self) -> bool:
        patched = any(map(operator.contains, self._fields, repeat("forward")))
        hooked = any(chain(_global_hooks(nn.modules.module), *map(_hooks_of, self._fields)))
        return self._stock and not patched and not hooked


def _shortened(model: fx.GraphModule) -> fx.Graph:
    graph = fuse(with_functions(model))
    layers = {node: model.get_submodule(node.target) for node in graph.nodes if node.op == "call_module"}

    def is_spare(x: Any) -> bool:
        fresh = isinstance(x, fx.Node) and (x.target in _FRESH or type(layers.get(x)) in _FRESH_LAYERS)
        return fresh and sum(user.target != "size" for user in x.users) == 1

    for node in list(graph.nodes):
        if node.kwargs:
            continue
        if type(layers.get(node)) is nn.Conv2d:
            _shorten_convolution(node)
        elif node.target is torch.add and all(isinstance(x, fx.Node) for x in node.args):
            if spare := [pair for pair in (node.args, node.args[::-1]) if is_spare(pair[0])]:
                _shorten_sum(node, *spare[0])
        elif node.target in _IN_PLACE and is_spare(node.args[0]) and not _has_negative_slope(node):
            node.target = _IN_PLACE[node.target]
    return graph


def _has_negative_slope(node: Any) -> bool:
    """Then the gradient needs the input."""
    return node.target is F.leaky_relu and node.args[1] < 0


def _shorten_convolution(node: Any) -> None:
    with node.graph.inserting_before(node):
        layer, (x,) = node.graph.create_node("get_attr", node.target), node.args
        if x.target is pad_same and len(x.users) == 1 and x.args[3:] in ((), (0,)):
            replace(node, node.graph.call_function(forms.convolve_same, (layer, *x.args[:3])))
            node.graph.erase_node(x)
        else:
            replace(node, node.graph.call_function(forms.convolve, (layer, x)))


def _shorten_sum(node: Any, spare: Any, other: Any) -> None:
    node.target, node.args = forms.add_, (spare, other)
    if other.target is pad and len(other.users) == 1 and other.args[2:] == ("constant", 0):
        source, pads = other.args[:2]
        channels_only = len(pads) == 8 and not any(pads[:3] + pads[4:])
        if channels_only and isinstance(pads[3], int) and pads[3] > 0:
            node.target, node.args = forms.add_to_first_channels_, (spare, source, pads[3])
            node.graph.erase_node(other)
