"""Activations in their two forms: the layers that hooks reach, and the functions that passes match."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx, nn

from ..ops import elementwise


class Call(NamedTuple):
    """``function(x, *settings)``."""

    function: Callable[..., Any]
    settings: tuple[Any, ...] = ()


# Each layer's function, and the attributes that are the further arguments of both.
_LAYERS: dict[type[nn.Module], tuple[Callable[..., Any], tuple[str, ...]]] = {
    nn.ReLU: (torch.relu, ()),
    nn.Hardtanh: (F.hardtanh, ("min_val", "max_val")),
    nn.ReLU6: (F.hardtanh, ("min_val", "max_val")),
    nn.LeakyReLU: (F.leaky_relu, ("negative_slope",)),
    nn.ELU: (F.elu, ("alpha",)),
    nn.Sigmoid: (torch.sigmoid, ()),
    nn.Tanh: (torch.tanh, ()),
    nn.SiLU: (F.silu, ()),
    nn.Hardswish: (F.hardswish, ()),
    elementwise.GELU: (elementwise.gelu, ("approximate",)),
}
_BY_FUNCTION = {function: kind for kind, (function, _) in reversed(_LAYERS.items())}


def is_activation(function: object) -> bool:
    """Whether a node's target is the function of an activation."""
    return function in _BY_FUNCTION


def layer_for(call: Call) -> nn.Module | None:
    """A new layer that makes this call, if it is an activation's."""
    if call == (F.hardtanh, (0, 6)):
        return nn.ReLU6()
    if call == (elementwise.gelu, ("none",)):
        return nn.GELU()
    kind = _BY_FUNCTION.get(call.function)
    return kind(*call.settings) if kind and len(call.settings) == len(_LAYERS[kind][1]) else None


def function_of(layer: object) -> Call | None:
    """The call that ``layer`` makes, if it is a stock activation that leaves its input alone."""
    if type(layer) is nn.GELU and layer.approximate == "none":
        return Call(elementwise.gelu, ("none",))
    if type(layer) not in _LAYERS or getattr(layer, "inplace", False):
        return None
    function, names = _LAYERS[type(layer)]  # type: ignore[index]
    return Call(function, tuple(getattr(layer, name) for name in names))


def settings_of(layer: nn.Module) -> tuple[str, ...]:
    """The names of the attributes that :func:`function_of` reads."""
    kind = elementwise.GELU if type(layer) is nn.GELU else type(layer)
    return (*_LAYERS[kind][1], "inplace") if kind in _LAYERS else ()


def with_functions(model: fx.GraphModule) -> fx.Graph:
    """A copy of the model's graph that calls each stock activation as a function."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(model.graph, {}))
    for node in list(graph.nodes):
        if node.op == "call_module" and (call := function_of(model.get_submodule(node.target))):
            node.op, node.target, node.args = "call_function", call.function, (*node.args, *call.settings)
    return graph
