"""Ops that choose which subgraph runs: If and MoE."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from ....format.schema import Extra, IfParam, OpType, SubGraphProto
from ....graph.program import Program
from ....ops.control import If
from ....ops.control.experts import MixtureOfExperts
from ... import probe, subgraphs
from ...builder import Builder
from ...registry import lowers
from ...values import Sym, Value
from ..tensor_array import Array


@lowers(OpType.If)
def if_(b: Builder, p: IfParam, condition: Value, *rest: Value) -> list[Value]:
    test: Any = b.numbers(condition)[0] if condition.is_static else condition
    from_sizes = isinstance(test, Sym) and test.exact
    fixed = not isinstance(test, Sym | Value)
    taken = int((test.probe if from_sizes else test) <= 0) if fixed or from_sizes else 0
    scopes, results = {}, {}
    for side in [taken] if fixed else [taken, 1 - taken]:
        try:
            scopes[side], results[side] = _branch(b, p, side, [condition, *rest], exact=True)
        except probe.ProbeError:
            if fixed or (from_sizes and side == taken):
                raise
            # This branch may be meant for other sizes than the probe's.
            scopes[side], results[side] = _branch(b, p, side, [condition, *rest], exact=False)

    options = list(zip(*results.values(), strict=True))
    numbers = [not isinstance(test, Value) and _are_numbers(values) for values in options]
    programs: list[Program | None] = [None, None]
    for side, scope in scopes.items():
        pairs = zip(results[side], numbers, strict=True)
        programs[side] = scope.finish([item for x, n in pairs for item in subgraphs.spread(scope.b, x, n)])

    def shapes(test: Any, *args: Any) -> Any:
        graph = programs[int(test <= 0) if from_sizes else taken].graph  # type: ignore[union-attr]
        return probe.replay(graph, args)[graph.output_node()]

    nodes = subgraphs.call(b, If(*programs), [test, *scopes[taken].captured], shapes)
    outputs = []
    for values, as_numbers in zip(options, numbers, strict=True):
        agree = not as_numbers and all(x.exact and x.meta.shape == values[0].meta.shape for x in values)
        x = subgraphs.collect(b, merge(b, values), as_numbers, nodes, fixed or from_sizes or agree)
        known = values[0].const if fixed and not values[0].learned else None
        outputs.append(x if known is None else b.constant(known, x.layout))
    return outputs


@lowers(OpType.MoE)
def mixture_of_experts(b: Builder, p: Extra, x: Value, weights: Value, chosen: Value) -> Value:
    settings = {"num_experts": 128, "layer_id": 0} | {attribute.key: attribute.i for attribute in p.attr}
    if settings["num_experts"] < 1 or chosen.rank < 2 or chosen.dtype.is_floating_point:
        raise ValueError("it needs at least one expert, and a matrix of integers that chooses among them")
    experts = []
    for number in range(settings["num_experts"]):
        graph, scope = subgraphs.find(b, f"/expert/{settings['layer_id']}_{number}"), subgraphs.Scope(b)
        if len(graph.inputs) != 1 or not graph.outputs:
            raise ValueError(f"expert {number} must have one input and an output")
        (y,) = scope.run(graph, {graph.inputs[0]: scope.argument(x, False, exact=True)}, graph.outputs[:1])
        experts.append(scope.finish([y]))

    def shape(x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        return probe.meta((chosen.shape[-2], *y.meta.shape[1:]), y.dtype)

    return b.layer(MixtureOfExperts(experts), x, weights, chosen, probe=shape).tagged(y.layout)


def merge(b: Builder, values: tuple[Value, ...]) -> Value:
    """A description of a value that may be any of ``values``, with the sizes of the first."""
    arrays = [x for x in values if isinstance(x, Array)]
    if arrays:
        if len(arrays) != len(values):
            raise ValueError("one result is a tensor array on one path and a tensor on another")
        filled = max(arrays, key=lambda x: bool(x.ranks))
        return replace(filled, ranks=frozenset().union(*(x.ranks for x in arrays)))
    unsure = any(x.guard or x.meta.ndim != values[0].meta.ndim for x in values)
    return replace(values[0], guard=b.guard_rank) if unsure else values[0]


def _are_numbers(values: tuple[Value, ...]) -> bool:
    return all(subgraphs.is_numbers(x) and x.meta.shape == values[0].meta.shape for x in values)


def _branch(
    b: Builder, p: IfParam, side: int, inputs: list[Value], exact: bool
) -> tuple["subgraphs.Scope", list[Value]]:
    """Both branches take the same arguments, whichever of them they use."""
    graph, scope = subgraphs.find(b, (p.then_graph, p.else_graph)[side]), subgraphs.Scope(b)
    tensors = {graph.tensors[tensor]: tensor for tensor in graph.inputs}
    values: dict[int, Value] = {}
    for x, aliases in zip(inputs, p.aliases_inputs, strict=False):
        if aliases.data:
            inner = scope.capture(x, exact)
            values |= {tensors[name]: inner for name in aliases.data if name in tensors}
    return scope, scope.run(graph, values, _outputs(b, p, graph, side))


def _outputs(b: Builder, p: IfParam, graph: SubGraphProto, side: int) -> list[int]:
    count = len(b.op.output_indexes)
    tensors = {graph.tensors[tensor]: tensor for tensor in graph.outputs}
    named = [
        tensors[pair.data[side]]
        for pair in p.aliases_outputs
        if len(pair.data) == 2 and pair.data[side] in tensors
    ]
    if len(named) != len(p.aliases_outputs) or len(named or graph.outputs) < count:
        raise ValueError(f"a branch lacks some of its {count} outputs")
    return (named or list(graph.outputs))[:count]
