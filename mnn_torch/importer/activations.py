"""Making a layer of each activation, so that hooks and attribution tools reach it."""

from collections.abc import Callable, Container, Iterator
from typing import Any

from torch import fx, nn

from ..format.schema import OpType
from ..graph.activations import Call, is_activation, layer_for
from ..graph.program import Program
from . import probe
from .walk import Walk
from .writer import Parts

_OWN_OPS = (OpType.ReLU, OpType.ReLU6, OpType.ELU, OpType.Sigmoid, OpType.TanH, OpType.UnaryOp)


def add_activation_layers(walk: Walk, parts: Parts) -> None:
    """Run last: passes match functions, and every name that is a checkpoint key has been handed out.

    An op that is an activation gives the layer its name. One that is fused into ``conv`` is ``conv_relu``.
    """

    def name_in_main(node: fx.Node, kind: str) -> str:
        name = walk.names[node.meta["op"]]
        if walk.ops[node.meta["op"]].type in _OWN_OPS and name not in parts.attributes:
            return name
        return walk.b.names.mint(f"{name}_{kind}", kind)

    layers = [item for item in parts.attributes.values() if isinstance(item, nn.Module)]
    for program in [module for layer in layers for module in layer.modules() if isinstance(module, Program)]:
        _add_to_subgraph(program)
    for name, layer in _as_layers(parts.graph, name_in_main):
        parts.attributes[name] = layer


def _add_to_subgraph(program: Program) -> None:
    taken = set(dir(program))
    for name, layer in _as_layers(program.graph, lambda _, kind: _numbered(kind, taken)):
        program.add_module(name, layer)
        taken.add(name)
    program.recompile()


def _numbered(kind: str, taken: Container[str]) -> str:
    number = 0
    while f"{kind}_{number}" in taken:
        number += 1
    return f"{kind}_{number}"


def _as_layers(graph: fx.Graph, name_for: Callable[[fx.Node, str], str]) -> Iterator[tuple[str, nn.Module]]:
    """Turn each activation's node into the call of a layer, and give the layers for the caller to adopt."""
    for node in list(graph.nodes):
        if not is_activation(node.target) or node.kwargs or node.all_input_nodes != list(node.args[:1]):
            continue
        settings: Any = node.args[1:]
        if (layer := layer_for(Call(node.target, settings))) is not None:
            name = name_for(node, type(layer).__name__.lower())
            node.op, node.target = "call_module", name
            if settings:
                node.args = node.args[:1]
            node.meta["probe"] = probe.unchanged
            yield name, layer
