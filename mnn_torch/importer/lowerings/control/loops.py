"""While, as ONNX's counted loop or TensorFlow's conditional one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ....format.errors import printable
from ....format.schema import LoopParam, OpType, SubGraphProto, WhileParam
from ....ops.control import While
from ... import probe, subgraphs
from ...builder import Builder
from ...registry import lowers
from ...values import Sym, Value
from ..recurrent.loops import fuse_recurrent
from ..strided.loops import strided_loop
from ..tensor_array import Array
from .branches import merge

Step = Callable[["subgraphs.Scope", Value, list[Value]], list[Value]]
"""Lowers part of a loop into a scope, given the step and every variable."""

_NO_LIMIT = 2**62
_MAX_STAND_IN = 1024


@lowers(OpType.While)
def while_(b: Builder, p: WhileParam | LoopParam, *inputs: Value) -> Sequence[Value]:
    if isinstance(p, LoopParam):
        return strided_loop(b, p, inputs)
    body = subgraphs.find(b, p.body_graph)
    if p.cond_graph:
        return _conditional(b, p, subgraphs.find(b, p.cond_graph), body, inputs)
    if not 2 <= len(inputs) == len(body.inputs) <= len(body.outputs) + 1:
        raise ValueError("its body must map (step, condition, carried) to (condition, carried, scanned)")
    return fuse_recurrent(b, body, inputs) or _counted(b, body, *inputs)


def _counted(b: Builder, body: SubGraphProto, limit: Value, *variables: Value) -> list[Value]:
    # The condition is a variable too, but the body always sees its first value.
    kept = [subgraphs.source_of(body, y) == x for x, y in zip(body.inputs[1:], body.outputs, strict=False)]
    changing = [i for i in range(1, len(variables)) if not kept[i]]
    wanted = [body.outputs[i] for i in (0, *changing)] + list(body.outputs[len(variables) :])

    def step(scope: "subgraphs.Scope", index: Value, values: list[Value]) -> list[Value]:
        go, *rest = scope.run(body, dict(zip(body.inputs, [index, *values], strict=True)), wanted)
        return [scope.b.from_ints([1]) if kept[0] else go, *rest]

    return _loop(b, _first(b, limit), _first(b, variables[0]), list(variables), changing, step, None)[1:]


def _conditional(
    b: Builder, p: WhileParam, cond: SubGraphProto, body: SubGraphProto, inputs: Sequence[Value]
) -> list[Value]:
    if not cond.outputs or any(len(pair.data) != 2 for pair in p.aliases_updates):
        raise ValueError("it needs a condition, and updates that each name an output and an input")
    produced = {body.tensors[tensor]: tensor for tensor in body.outputs}
    tested = {cond.tensors[tensor] for tensor in cond.outputs}
    updates = {
        pair.data[1]: pair.data[0] for pair in p.aliases_updates if pair.data[0] in (*produced, *tested)
    }
    # Names that start from one input and are updated from one output are one variable.
    keys: dict[tuple[int, str | None], int] = {}
    variable: dict[str, int] = {}
    for position, aliases in enumerate(p.aliases_inputs[: len(inputs)]):
        for name in aliases.data:
            variable[name] = keys.setdefault((position, updates.get(name)), len(keys))

    results = []
    for name in p.aliases_outputs:
        if name not in variable and name not in produced:
            raise ValueError(f"its output '{printable(name)}' is not in its body")
        updated = next((i for (_, source), i in keys.items() if source == name), None)
        found = variable.get(name, updated)
        if found is None or (name in produced and name not in updates and name not in _input_names(body)):
            # An output that no later step reads. With no steps it is its input, or else empty.
            start = next((key[0] for key, i in keys.items() if i == found), -1)
            found = keys.setdefault((start, name), len(keys))
        results.append(found)

    def ports(graph: SubGraphProto, values: list[Value]) -> dict[int, Value]:
        return {t: values[variable[graph.tensors[t]]] for t in graph.inputs if graph.tensors[t] in variable}

    def is_kept(i: int, source: str | None) -> bool:
        if source not in produced:
            return source is None
        origin = subgraphs.source_of(body, produced[source])
        return origin in body.inputs and variable.get(body.tensors[origin]) == i

    sources = {i: source for (_, source), i in keys.items() if source and not is_kept(i, source)}

    def test(scope: "subgraphs.Scope", index: Value, values: list[Value]) -> list[Value]:
        return scope.run(cond, ports(cond, values), cond.outputs[:1])

    def step(scope: "subgraphs.Scope", index: Value, values: list[Value]) -> list[Value]:
        names = [name for name in sources.values() if name in produced]
        new = dict(
            zip(names, scope.run(body, ports(body, values), [produced[n] for n in names]), strict=True)
        )
        outcome = test(scope, index, values)[0] if len(names) < len(sources) else index
        return [scope.b.from_ints([1]), *(new.get(name, outcome) for name in sources.values())]

    initial = [inputs[position] if position >= 0 else b.anchor for position, _ in keys]
    final = _loop(b, _NO_LIMIT, 1, initial, list(sources), step, test)
    return [final[i] for i in results]


def _loop(
    b: Builder,
    limit: Any,
    go: Any,
    variables: list[Value],
    changing: list[int],
    step: Step,
    test: Step | None,
) -> list[Value]:
    """The variables after the loop, then the stacked results. ``step`` gives (go on, changing, scanned)."""
    likes = [variables[i] for i in changing]
    numbers = [subgraphs.is_numbers(x) for x in likes]

    def lower(part: Step) -> tuple["subgraphs.Scope", list[Value]]:
        scope = subgraphs.Scope(b)
        index = scope.argument(b.from_ints([0], ()), True) if part is step else b.anchor
        own = {i: scope.argument(x, n) for i, x, n in zip(changing, likes, numbers, strict=True)}
        return scope, part(scope, index, [own.get(i) or scope.capture(x) for i, x in enumerate(variables)])

    # What one step assumes about its variables must also hold for those that it hands to the next.
    while True:
        scope, (again, *results) = lower(step)
        before = list(map(_assumptions, likes, numbers))
        pairs = list(zip(likes, results, strict=False))
        numbers = [
            n and subgraphs.is_numbers(y) and x.meta.shape == y.meta.shape
            for n, (x, y) in zip(numbers, pairs, strict=True)
        ]
        likes = [x if n else _widen(b, x, y) for n, (x, y) in zip(numbers, pairs, strict=True)]
        if before == list(map(_assumptions, likes, numbers)):
            break

    scanned = results[len(likes) :]
    if any(isinstance(x, Array) for x in scanned):
        raise ValueError("tensor arrays cannot be stacked")
    again = _first(scope.b, again)
    carried = [
        item for x, n in zip(results, numbers, strict=False) for item in subgraphs.spread(scope.b, x, n)
    ]
    program, tester = scope.finish([again, *carried, *scanned]), None
    if test:
        test_scope, (outcome,) = lower(test)
        again = _first(test_scope.b, outcome)
        tester = test_scope.finish([again])
    stops = bool(test) or isinstance(again, Sym | Value) or again <= 0
    kinds = [(x.meta.ndim, x.dtype) for x in scanned]
    module = While(program, tester, kinds, stops, reads_data=isinstance(again, Value))

    count = limit.probe if isinstance(limit, Sym) else 1 if stops or isinstance(limit, Value) else limit
    count = min(max(int(count), 1), _MAX_STAND_IN)
    stacks = [replace(x, meta=probe.meta((count, *x.meta.shape), x.dtype)) for x in scanned]
    outputs = [*zip(likes, numbers, strict=True), *((x, False) for x in stacks)]
    example = [item for x, n in outputs for item in ([1] * x.meta.numel() if n else [x.meta])]
    initial = [
        item for i, n in zip(changing, numbers, strict=True) for item in subgraphs.spread(b, variables[i], n)
    ]
    nodes = subgraphs.call(b, module, [b.anchor, limit, go, initial, scope.captured], lambda *_: example)
    values = [subgraphs.collect(b, x, n, nodes, exact=False) for x, n in outputs]
    final = dict(zip(changing, values, strict=False))
    return [final.get(i, x) for i, x in enumerate(variables)] + values[len(changing) :]


def _widen(b: Builder, old: Value, new: Value) -> Value:
    """A description that fits a variable both before and after a step."""
    grown = new.meta.ndim > old.meta.ndim or new.dtype != old.dtype or old is b.anchor
    return merge(b, (new, old) if grown else (old, new))


def _assumptions(x: Value, numbers: bool) -> tuple[Any, ...]:
    return numbers, x.dtype, x.ranks if isinstance(x, Array) else (x.meta.ndim, x.guard is None)


def _first(b: Builder, x: Value) -> Any:
    """A limit or a condition, as a Python number unless it depends on data."""
    return b.numbers(x)[0] if x.is_static else x


def _input_names(graph: SubGraphProto) -> set[str]:
    return {graph.tensors[tensor] for tensor in graph.inputs}
