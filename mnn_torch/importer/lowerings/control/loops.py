"""While, as ONNX's counted loop or TensorFlow's conditional one."""

from collections.abc import Sequence
from typing import NamedTuple

from ....format.errors import printable
from ....format.schema import LoopParam, OpType, SubGraphProto, WhileParam
from ... import subgraphs
from ...builder import Builder
from ...registry import lowers
from ...values import Value
from ..recurrent.loops import fuse_recurrent
from ..strided.loops import strided_loop
from .carried import Loop, first_element

_NO_LIMIT = 2**62


@lowers(OpType.While)
def while_(b: Builder, p: WhileParam | LoopParam, *inputs: Value) -> Sequence[Value]:
    if isinstance(p, LoopParam):
        return strided_loop(b, p, inputs)
    body = subgraphs.find(b, p.body_graph)
    if p.cond_graph:
        return _Conditional(p, subgraphs.find(b, p.cond_graph), body, len(inputs)).lower(b, inputs)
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

    return Loop(b, variables, changing, step).lower(first_element(b, limit), first_element(b, variables[0]))[
        1:
    ]


class _Variable(NamedTuple):
    """Names that start from one input of the op, and are updated from one output, are one variable."""

    start: int | None
    """The position of that input, or None for a variable that starts empty."""
    update: str | None
    """The name of that output, of the body or of the condition."""


class _Conditional:
    """TensorFlow's loop, whose table ties the op, the condition and the body together by tensor names."""

    def __init__(self, p: WhileParam, cond: SubGraphProto, body: SubGraphProto, input_count: int) -> None:
        if not cond.outputs or any(len(pair.data) != 2 for pair in p.aliases_updates):
            raise ValueError("it needs a condition, and updates that each name an output and an input")
        self.cond, self.body = cond, body
        self.produced = {body.tensors[tensor]: tensor for tensor in body.outputs}
        known = self.produced.keys() | {cond.tensors[tensor] for tensor in cond.outputs}
        self.updates = {pair.data[1]: pair.data[0] for pair in p.aliases_updates if pair.data[0] in known}
        self.named = {
            name: _Variable(position, self.updates.get(name))
            for position, aliases in enumerate(p.aliases_inputs[:input_count])
            for name in aliases.data
        }
        self.variables = dict.fromkeys(self.named.values(), 0)
        self.results = []
        for name in p.aliases_outputs:
            self.results.append(self._result(name))
            self.variables.setdefault(self.results[-1], 0)
        self.variables = {variable: i for i, variable in enumerate(self.variables)}
        """Each with its position among the loop's variables."""
        self.changing = [variable for variable in self.variables if not self._is_kept(variable)]

    def lower(self, b: Builder, inputs: Sequence[Value]) -> list[Value]:
        initial = [b.anchor if start is None else inputs[start] for start, _ in self.variables]
        changing = [self.variables[variable] for variable in self.changing]
        final = Loop(b, initial, changing, self._step, self._test).lower(_NO_LIMIT, 1)
        return [final[self.variables[variable]] for variable in self.results]

    def _result(self, name: str) -> _Variable:
        """The variable that the op's output of this name reads."""
        if name not in self.named and name not in self.produced:
            raise ValueError(f"its output '{printable(name)}' is not in its body")
        found = self.named.get(name) or next((x for x in self.variables if x.update == name), None)
        is_read = name in self.updates or name in [self.body.tensors[tensor] for tensor in self.body.inputs]
        if found is None or (name in self.produced and not is_read):
            # An output that no later step reads. With no steps it is its input, or else empty.
            return _Variable(found.start if found else None, name)
        return found

    def _is_kept(self, variable: _Variable) -> bool:
        """Whether no step changes it."""
        if variable.update not in self.produced:
            return not variable.update
        origin = subgraphs.source_of(self.body, self.produced[variable.update])
        return origin in self.body.inputs and self.named.get(self.body.tensors[origin]) == variable

    def _inputs(self, graph: SubGraphProto, values: list[Value]) -> dict[int, Value]:
        names = {tensor: graph.tensors[tensor] for tensor in graph.inputs}
        return {
            t: values[self.variables[self.named[name]]] for t, name in names.items() if name in self.named
        }

    def _test(self, scope: "subgraphs.Scope", index: Value, values: list[Value]) -> list[Value]:
        return scope.run(self.cond, self._inputs(self.cond, values), self.cond.outputs[:1])

    def _step(self, scope: "subgraphs.Scope", index: Value, values: list[Value]) -> list[Value]:
        names = [x.update for x in self.changing if x.update in self.produced]
        results = scope.run(
            self.body, self._inputs(self.body, values), [self.produced[name] for name in names]
        )
        new: dict[str | None, Value] = dict(zip(names, results, strict=True))
        # The other variables are updated from the condition.
        outcome = self._test(scope, index, values)[0] if len(names) < len(self.changing) else index
        return [scope.b.from_ints([1]), *(new.get(x.update, outcome) for x in self.changing)]
