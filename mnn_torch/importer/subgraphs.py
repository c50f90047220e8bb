"""Importing a subgraph as a nested program, and passing values in and out of it.

A value crosses as a tensor, as a tensor array or, if it is a short list of integers that needs no tensor,
as one Python number per element. A constant does not cross: the subgraph sees it at import.
"""

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from ..format.errors import printable
from ..format.schema import OpType, SubGraphProto
from ..graph.program import Program
from . import limits, passes, walk
from .builder import Builder
from .probe import ProbeError
from .values import Sym, Value, substitute


def find(b: Builder, name: str) -> SubGraphProto:
    if name not in b.context.subgraphs:
        raise ValueError(f"the file has no subgraph named '{printable(name)}'")
    return b.context.subgraphs[name]


def is_numbers(x: Value) -> bool:
    """Whether ``x`` can cross as Python numbers."""
    return x.is_static and x.dtype == torch.int32 and 0 < x.meta.numel() <= limits.SHORT_ELEMENTS


def spread(b: Builder, x: Value, numbers: bool) -> list[Any]:
    """The arguments or results that stand for ``x``."""
    return list(b.ints(x)) if numbers else [x]


def collect(b: Builder, like: Value, numbers: bool, nodes: Iterator[fx.Node], exact: bool) -> Value:
    """The inverse of :func:`spread`: a value like ``like``, made of the next of ``nodes``."""
    if numbers:
        symbols = [
            Sym(next(nodes), x.probe, exact and x.exact) if isinstance(x, Sym) else Sym(next(nodes), x, exact)
            for x in like.elements
        ]
        for symbol in symbols:
            symbol.node.meta["example"] = symbol.probe
        return b.from_ints(symbols, like.meta.shape).tagged(like.layout)
    node = next(nodes)
    node.meta["example"] = like.meta
    guard = b.guard_rank if like.guard else None
    exact = exact and like.exact
    return replace(like, node=node, const=None, scalars=None, learned=frozenset(), exact=exact, guard=guard)


def call(b: Builder, module: torch.nn.Module, args: Sequence[Any], probe: Any) -> Iterator[fx.Node]:
    """Call a control-flow module now, and give a node for each of its results on demand."""
    example = probe(*substitute(args, lambda x: x.meta if isinstance(x, Value) else x.probe))
    node = b.emit("call_module", b.add_layer(module, {}), args, {}, probe, example)
    return iter(
        [
            b.emit("call_function", operator.getitem, (node, i), {}, operator.getitem, item)
            for i, item in enumerate(example)
        ]
    )


def source_of(graph: SubGraphProto, tensor: int) -> int:
    """The tensor that ``tensor`` is a plain copy of, or itself."""
    for op in reversed(graph.nodes):
        if tensor in op.output_indexes:
            if op.type != OpType.Identity or len(op.input_indexes) != len(op.output_indexes):
                break
            tensor = op.input_indexes[op.output_indexes.index(tensor)]
    return tensor


class Scope:
    """A nested program under construction. Declare its arguments, run subgraphs in it, then finish it."""

    def __init__(self, outer: Builder) -> None:
        self.outer, self.b = outer, Builder(outer.context)
        self.captured: list[Any] = []
        """What the caller must pass for the captured values."""
        self._placeholders = (self.b.graph.placeholder(f"x{i}") for i in range(2**31))

    def argument(self, like: Value, numbers: bool, exact: bool = False) -> Value:
        """An argument that differs from call to call."""
        return collect(self.b, like, numbers, self._placeholders, exact)

    def capture(self, x: Value, exact: bool = True) -> Value:
        """A value of the outer graph."""
        if x.const is not None and not x.learned:
            return self.b.constant(x.const, x.layout)
        if not is_numbers(x):
            self.captured.append(x)
            return self.argument(x, False, exact)
        scalars = self.outer.ints(x)
        self.captured += [item for item in scalars if isinstance(item, Sym)]
        for i, item in enumerate(scalars):
            if isinstance(item, Sym):
                scalars[i] = Sym(next(self._placeholders), item.probe, item.exact and exact)
                scalars[i].node.meta["example"] = item.probe  # type: ignore[union-attr]
        return self.b.from_ints(scalars, x.meta.shape).tagged(x.layout)

    def run(self, graph: SubGraphProto, inputs: Mapping[int, Value], outputs: Sequence[int]) -> list[Value]:
        """Lower the ops of ``graph`` that compute ``outputs``."""
        context, name = self.b.context, printable(graph.name)
        context.imports[graph.name] += 1
        if graph.name in context.nesting:
            raise ValueError(f"subgraph '{name}' calls itself")
        if len(context.nesting) >= limits.MAX_NESTING:
            raise ValueError(f"subgraphs are nested past the limit of {limits.MAX_NESTING}")
        if context.imports[graph.name] > limits.MAX_SUBGRAPH_IMPORTS:
            raise ValueError(
                f"subgraph '{name}' is expanded past the limit of {limits.MAX_SUBGRAPH_IMPORTS} times"
            )
        self.b.graph_name = graph.name
        context.nesting.append(graph.name)
        try:
            return walk.Walk(self.b, graph.nodes, graph.tensors, inputs).run(outputs)
        except walk.LoweringError as error:
            if isinstance(error.__cause__, ProbeError):
                raise ProbeError(str(error)) from error
            raise
        finally:
            context.nesting.pop()

    def finish(self, results: Sequence[Any]) -> Program:
        self.b.name = "output"
        parts = self.b.finish(tuple(results), *passes.PASSES)
        return Program(parts.graph, parts.attributes, parts.origins)
