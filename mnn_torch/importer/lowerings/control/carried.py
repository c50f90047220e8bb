"""Lowering a loop, whichever way the file spells it: finding what its variables can be assumed to be."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ....ops.control import While
from ... import probe, subgraphs
from ...builder import Builder
from ...values import Sym, Value
from ..tensor_array import Array
from .branches import merge

Part = Callable[["subgraphs.Scope", Value, list[Value]], list[Value]]
"""Lowers a loop's step or its test into a scope, given the step's number and every variable."""

_MAX_STAND_IN = 1024


class Carried(NamedTuple):
    """What a step assumes about a variable that changes."""

    like: Value
    as_numbers: bool
    """Whether it travels as Python integers, and not as a tensor."""

    def after(self, b: Builder, new: Value) -> "Carried":
        """A description that also fits ``new``, the variable after a step."""
        old = self.like
        if self.as_numbers and subgraphs.is_numbers(new) and old.meta.shape == new.meta.shape:
            return self
        grown = new.meta.ndim > old.meta.ndim or new.dtype != old.dtype or old is b.anchor
        return Carried(merge(b, (new, old) if grown else (old, new)), False)

    @property
    def assumptions(self) -> tuple[Any, ...]:
        x = self.like
        return self.as_numbers, x.dtype, x.ranks if isinstance(x, Array) else (x.meta.ndim, x.guard is None)

    @property
    def examples(self) -> list[Any]:
        return [1] * self.like.meta.numel() if self.as_numbers else [self.like.meta]


class Loop:
    """A loop over ``variables``, of which those at the positions ``changing`` are carried from step to step.

    ``step`` gives whether to go on, the changing variables, and results to stack. ``test``, if there is one,
    gives whether to go on in its place, and is asked before each step.
    """

    def __init__(
        self,
        b: Builder,
        variables: Sequence[Value],
        changing: list[int],
        step: Part,
        test: Part | None = None,
    ) -> None:
        self.b, self.variables, self.changing, self.step, self.test = b, variables, changing, step, test
        self.carried = [Carried(variables[i], subgraphs.is_numbers(variables[i])) for i in changing]

    def lower(self, limit: Any, go: Any) -> list[Value]:
        """The variables after the loop, then the stacked results."""
        scope, again, updated, scanned = self._settled_step()
        module = self._module(scope, again, updated, scanned)
        rows = _stand_in_count(limit, module.stops)
        stacks = [replace(x, meta=probe.meta((rows, *x.meta.shape), x.dtype)) for x in scanned]
        outputs = [*self.carried, *(Carried(x, False) for x in stacks)]

        b, examples = self.b, [item for output in outputs for item in output.examples]
        initial = self._spread(b, [self.variables[i] for i in self.changing])
        nodes = subgraphs.call(b, module, [b.anchor, limit, go, initial, scope.captured], lambda *_: examples)
        values = [subgraphs.collect(b, *output, nodes, exact=False) for output in outputs]
        final = dict(zip(self.changing, values, strict=False))
        return [final.get(i, x) for i, x in enumerate(self.variables)] + values[len(self.changing) :]

    def _settled_step(self) -> tuple["subgraphs.Scope", Value, list[Value], list[Value]]:
        """Lower the step until what it assumes of its variables also holds for those that it hands on."""
        while True:
            scope = subgraphs.Scope(self.b)
            index = scope.argument(self.b.from_ints([0], ()), True)
            again, *results = self.step(scope, index, self._variables_in(scope))
            updated, scanned = results[: len(self.carried)], results[len(self.carried) :]
            before = [x.assumptions for x in self.carried]
            self.carried = [x.after(self.b, y) for x, y in zip(self.carried, updated, strict=True)]
            if before == [x.assumptions for x in self.carried]:
                return scope, again, updated, scanned

    def _module(
        self, scope: "subgraphs.Scope", go: Value, updated: list[Value], scanned: list[Value]
    ) -> While:
        if any(isinstance(x, Array) for x in scanned):
            raise ValueError("tensor arrays cannot be stacked")
        again = first_element(scope.b, go)
        body, test = scope.finish([again, *self._spread(scope.b, updated), *scanned]), None
        if self.test:
            scope = subgraphs.Scope(self.b)
            (outcome,) = self.test(scope, self.b.anchor, self._variables_in(scope))
            again = first_element(scope.b, outcome)
            test = scope.finish([again])
        stops = bool(self.test) or isinstance(again, Sym | Value) or again <= 0
        kinds = [(x.meta.ndim, x.dtype) for x in scanned]
        return While(body, test, kinds, stops, reads_data=isinstance(again, Value))

    def _variables_in(self, scope: "subgraphs.Scope") -> list[Value]:
        """Every variable as a scope sees it: those that change are arguments, and the rest are captured."""
        own = {i: scope.argument(*x) for i, x in zip(self.changing, self.carried, strict=True)}
        return [own.get(i) or scope.capture(x) for i, x in enumerate(self.variables)]

    def _spread(self, b: Builder, values: list[Value]) -> list[Any]:
        pairs = zip(values, self.carried, strict=True)
        return [item for x, carried in pairs for item in subgraphs.spread(b, x, carried.as_numbers)]


def first_element(b: Builder, x: Value) -> Any:
    """A limit or a condition, as a Python number unless it depends on data."""
    return b.numbers(x)[0] if x.is_static else x


def _stand_in_count(limit: Any, stops: bool) -> int:
    """How many steps the probe takes the loop to make."""
    count = limit.probe if isinstance(limit, Sym) else 1 if stops or isinstance(limit, Value) else limit
    return min(max(int(count), 1), _MAX_STAND_IN)
