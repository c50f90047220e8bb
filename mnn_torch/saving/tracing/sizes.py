"""Free sizes, which torch traces as sympy expressions, as arithmetic on shapes in the file."""

import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import sympy
import torch

from ...format.schema import (
    Axis,
    BinaryOp,
    BinaryOpOperation,
    CastParam,
    DataType,
    OpType,
    UnaryOp,
    UnaryOpOperation,
)
from .internals import FloorDiv
from .values import Size, Unsupported, Value, Wire, is_fixed

if TYPE_CHECKING:
    from .graph import Graph

_INT32_MAX = 2**31 - 1
_BINARY = {
    "Add": "ADD", "Mul": "MUL", "Max": "MAXIMUM", "Min": "MINIMUM", "And": "MINIMUM", "Or": "MAXIMUM",
    "FloorDiv": "FLOORDIV", "CleanDiv": "FLOORDIV", "Mod": "MOD", "PythonMod": "MOD",
    "Pow": "POW", "PowByNatural": "POW",
    "Equality": "EQUAL", "Unequality": "NOTEQUAL",
    "StrictGreaterThan": "GREATER", "GreaterThan": "GREATER_EQUAL",
}  # fmt: skip
_ON_FLOATS = {"IntTrueDiv": "REALDIV", "FloatTrueDiv": "REALDIV", "FloatPow": "POW"}
_ROUNDINGS = {"FloorToInt": "FLOOR", "floor": "FLOOR", "CeilToInt": "CEIL", "ceiling": "CEIL"}


def as_size(x: Any) -> Size:
    """A Python number for a constant expression, and the expression of a traced number."""
    if isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool):
        x = x.node.expr
    if not isinstance(x, sympy.Basic) or x.free_symbols:
        return x
    return int(x) if x.is_Integer else float(x) if x.is_number else bool(x)


def floor_divide(a: Size, b: Size) -> Size:
    return a // b if is_fixed(a, b) else as_size(FloorDiv(sympy.sympify(a), sympy.sympify(b)))


def larger(a: Size, b: Size) -> Size:
    return max(a, b) if is_fixed(a, b) else as_size(sympy.Max(a, b))


class Sizes:
    """Knows a tensor that has each free size, and writes the ops that compute expressions of them."""

    def __init__(self, graph: "Graph", outer: "Sizes | None") -> None:
        self._graph, self._outer = graph, outer
        self._axes: dict[Size, tuple[Value, int]] = {}
        self._wires: dict[Size, Wire] = {}
        self._aliases: dict[Size, Size] = outer._aliases if outer else {}

    def of(self, x: Any) -> Size:
        """:func:`as_size`, with the sizes that depend on data replaced by what was learned of them."""
        x = as_size(x)
        return as_size(x.xreplace(self._aliases)) if self._aliases and isinstance(x, sympy.Basic) else x

    def learn(self, x: Value) -> None:
        """Note that the free sizes of ``x`` can be read from it."""
        for axis, size in enumerate(x.shape):
            if not is_fixed(size):
                self._axes.setdefault(size, (x, axis))

    def identify(self, traced: Size, ours: Size) -> None:
        """Note the value of a symbol that torch made for a size that depends on data."""
        if isinstance(traced, sympy.Symbol) and traced != ours and not self._has(traced):
            self._aliases[traced] = sympy.sympify(ours)

    def new(self, x: Value | None = None) -> Size:
        """A symbol for the number in ``x``, or one for :meth:`learn` to find in a shape."""
        if x is None:
            return sympy.Dummy(integer=True, nonnegative=True)
        symbol = sympy.Dummy(real=True) if x.is_float else sympy.Dummy(integer=True)
        self._wires[symbol] = self._graph.plain(self._graph.reshape(x, (1,)))
        return symbol

    def vector(self, sizes: Sequence[Size]) -> Wire:
        """These sizes as an int32 vector."""
        parts: list[Wire] = []
        for fixed, group in itertools.groupby(map(as_size, sizes), is_fixed):
            run = list(group)
            parts += [self._constant(*run)] if fixed else map(self.wire, run)
        if len(parts) < 2:
            return parts[0] if parts else self._constant()
        return self._graph.add(OpType.Concat, Axis(), parts, (len(sizes),), torch.int32)

    def wire(self, x: Size) -> Wire:
        """A vector of one element, int32 or float32, that holds ``x``."""
        if not isinstance(x := as_size(x), sympy.Basic):
            return self._constant(x)
        if x not in self._wires:
            self._wires[x] = self._read(*self._axes[x]) if x in self._axes else self._compute(x)
        return self._wires[x]

    def _has(self, symbol: Size) -> bool:
        known = any(symbol in size.free_symbols for size in (*self._axes, *self._wires))
        return known or (self._outer is not None and self._outer._has(symbol))

    def _constant(self, *numbers: float) -> Wire:
        if any(isinstance(number, float) for number in numbers):
            return self._graph.stored(torch.tensor(numbers, dtype=torch.float32))
        numbers = tuple(max(-_INT32_MAX, min(_INT32_MAX, number)) for number in numbers)
        return self._graph.stored(torch.tensor(numbers, dtype=torch.int32))

    def _read(self, x: Value, axis: int) -> Wire:
        g = self._graph
        shape = g.add(OpType.Shape, None, [x.wire if x.is_packed else g.exposed(x)], (x.rank,), torch.int32)
        return g.add(OpType.GatherV2, None, [shape, self._constant(axis)], (1,), torch.int32)

    def _compute(self, x: Size) -> Wire:
        kind = type(x).__name__
        if isinstance(x, sympy.Symbol):
            return self._solve(x)
        if kind in ("StrictLessThan", "LessThan"):  # MNN compares the bits of floats in LESS.
            return self.wire(x.reversed)
        if kind == "Piecewise":
            pairs = [(self.wire(condition), self.wire(value)) for value, condition in x.args]
            result = pairs[-1][1]
            for condition, value in pairs[-2::-1]:
                result = self._graph.add(OpType.Select, None, [condition, value, result], (1,), value.dtype)
            return result
        args = [self.wire(arg) for arg in x.args]
        if kind in _BINARY or kind in _ON_FLOATS:
            reciprocal = kind == "Pow" and not x.args[1].is_nonnegative
            if kind in _ON_FLOATS or reciprocal or any(arg.dtype == torch.float32 for arg in args):
                args = [self._cast(arg, torch.float32) for arg in args]
            dtype = torch.int32 if x.is_Relational else args[0].dtype
            return functools.reduce(
                functools.partial(self._binary, (_BINARY | _ON_FLOATS)[kind], dtype), args
            )
        if kind == "Not":
            return self._binary("SUB", torch.int32, self._constant(1), args[0])
        if kind in ("Identity", "ToFloat", "TruncToInt"):
            return self._cast(args[0], torch.int32 if x.is_integer else torch.float32)
        if kind in _ROUNDINGS:
            return self._cast(self._unary(_ROUNDINGS[kind], self._cast(args[0], torch.float32)), torch.int32)
        if kind == "Abs":
            return self._unary("ABS", args[0])
        if (name := kind.removeprefix("OpaqueUnaryFn_").upper()) in ("SQRT", "EXP", "LOG", "SIN", "COS"):
            return self._unary(name, self._cast(args[0], torch.float32))
        raise Unsupported(f"with the size {x}")

    def _solve(self, symbol: Size) -> Wire:
        """A symbol that no tensor here has on its own, as when a free size is twice another."""
        for size in self._axes:
            offset, term = size.as_coeff_Add()
            factor, rest = term.as_coeff_Mul()
            if rest == symbol:
                total = self._binary("SUB", torch.int32, self.wire(size), self.wire(offset))
                return self._binary("FLOORDIV", torch.int32, total, self.wire(factor))
        if self._outer is None:
            raise Unsupported(f"with the size {symbol}, which no tensor has")
        return self._outer.wire(symbol)

    def _binary(self, name: str, dtype: torch.dtype, a: Wire, b: Wire) -> Wire:
        return self._graph.add(
            OpType.BinaryOp, BinaryOp(op_type=BinaryOpOperation[name]), [a, b], (1,), dtype
        )

    def _unary(self, name: str, x: Wire) -> Wire:
        return self._graph.add(OpType.UnaryOp, UnaryOp(op_type=UnaryOpOperation[name]), [x], (1,), x.dtype)

    def _cast(self, x: Wire, dtype: torch.dtype) -> Wire:
        if x.dtype == dtype:
            return x
        table = CastParam(dst_t=DataType.DT_FLOAT if dtype.is_floating_point else DataType.DT_INT32)
        return self._graph.add(OpType.Cast, table, [x], (1,), dtype)
