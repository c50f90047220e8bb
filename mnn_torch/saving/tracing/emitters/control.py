"""Branches and loops, whose bodies become subgraphs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ....format.schema import IfParam, Op, OpType, StringVec, WhileParam
from ..assemble import subgraph
from ..builder import Builder
from ..graph import NCHW
from ..registry import emits_higher_order
from ..values import Size, Value, Wire, stored_type

Body = Callable[..., list[Any]]
"""Emits a subgraph's ops into the builder that it is given first."""

_NO_LIMIT = 2**31 - 1


@emits_higher_order("cond")
def cond(g: Builder, test: Any, then: Body, otherwise: Body, operands: Sequence[Any]) -> list[Any]:
    like, test = g.out, g.value(test, torch.bool)
    if test.const is not None:
        return (then if test.const else otherwise)(g, *operands)
    aliases: dict[Wire, list[str]] = {g.plain(test): []}
    graphs = []
    for kind, body in (("then", then), ("else", otherwise)):
        inner = Builder(g.job, g)
        results = [inner.local(inner.plain(_tensor(inner, y))) for y in body(inner, *operands)]
        proto = subgraph(inner, kind, list(inner.captured.values()), results)
        graphs.append(proto)
        for wire, index in zip(inner.captured, proto.inputs, strict=True):
            aliases.setdefault(wire, []).append(proto.tensors[index])
    names = [[proto.tensors[i] for i in proto.outputs] for proto in graphs]
    outputs = [StringVec(list(pair)) for pair in zip(*names, strict=True)]
    table = IfParam(graphs[0].name, graphs[1].name, [StringVec(names) for names in aliases.values()], outputs)
    return _results(g, OpType.If, table, list(aliases), like)


@emits_higher_order("while_loop")
def while_loop(g: Builder, test: Body, body: Body, carried: Sequence[Any], extra: Sequence[Any]) -> list[Any]:
    def step(inner: Builder, _: Value, *state: Any) -> tuple[Any, Sequence[Any], Sequence[Value]]:
        state = tuple(_like(inner, y, x) for y, x in zip(body(inner, *state, *extra), carried, strict=True))
        return test(inner, *state, *extra)[0], state, ()

    like = g.out
    return _loop(g, _NO_LIMIT, test(g, *carried, *extra)[0], carried, step, like)


@emits_higher_order("scan")
def scan(
    g: Builder, body: Body, carried: Sequence[Value], xs: Sequence[Value], extra: Sequence[Any]
) -> list[Any]:
    def step(inner: Builder, count: Value, *state: Any) -> tuple[Any, Sequence[Any], Sequence[Value]]:
        results = body(inner, *state, *(inner.gather(x, 0, count) for x in xs), *extra)
        return True, results[: len(state)], results[len(state) :]

    return _loop(g, xs[0].shape[0], True, carried, step, g.out)


@emits_higher_order("map_impl")
def map_(g: Builder, body: Body, xs: Sequence[Value], extra: Sequence[Any]) -> list[Any]:
    return scan(g, body, [], xs, extra)


def _loop(
    g: Builder, limit: Size, go: Any, carried: Sequence[Any], step: Any, like: Sequence[Any]
) -> list[Any]:
    """ONNX's form of a loop, in which what the body reads from outside is carried too."""
    inner, first = Builder(g.job, g), [_tensor(g, x) for x in carried]
    ports = [inner.input((), torch.int32), inner.input((), torch.int32)]
    ports += [inner.input(x.shape, stored_type(x.dtype)) for x in first]
    state = [
        _like(inner, Value(x.shape, x.dtype, wire), own)
        for x, wire, own in zip(first, ports[2:], carried, strict=True)
    ]
    goes_on, state, stacked = step(inner, Value((), torch.int64, ports[0]), *state)
    results = [inner.value(goes_on, torch.bool), *(_tensor(inner, x) for x in (*state, *stacked))]
    wires = [inner.local(inner.plain(x)) for x in results]
    outside, end = inner.captured, 1 + len(carried)
    proto = subgraph(
        inner, "body", [*ports, *outside.values()], [*wires[:end], *outside.values(), *wires[end:]]
    )
    inputs = [*map(g.plain, (g.value(limit, torch.int32), g.value(go, torch.bool), *first)), *outside]
    like = [*like[: len(carried)], *(Value(x.shape, x.dtype) for x in outside), *like[len(carried) :]]
    results = _results(g, OpType.While, WhileParam(body_graph=proto.name), inputs, like)
    return [*results[: len(carried)], *results[len(carried) + len(outside) :]]


def _results(g: Builder, kind: OpType, table: Any, inputs: list[Wire], like: Sequence[Any]) -> list[Any]:
    shapes = [x if isinstance(x, Value) else Value((), torch.int64) for x in like]
    op = Op(type=kind, main=table, default_dimention_format=NCHW)
    step = g.step(op, inputs, [(x.shape, stored_type(x.dtype), NCHW) for x in shapes])
    values = [Value(x.shape, x.dtype, wire) for x, wire in zip(shapes, step.outputs, strict=True)]
    for x in values:
        g.sizes.learn(x)
    return [_like(g, x, own) for x, own in zip(values, like, strict=True)]


def _tensor(g: Builder, x: Any) -> Value:
    return x if isinstance(x, Value) else g.value(x, torch.int64)


def _like(g: Builder, x: Any, own: Any) -> Any:
    """``x`` as a number if ``own`` is one."""
    return g.sizes.new(x) if isinstance(x, Value) and not isinstance(own, Value) else x
