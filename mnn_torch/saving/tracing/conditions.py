"""What a trace assumes of the free sizes, as when the module branches on one being odd.

A file that is only right under such a condition tests it, so that other sizes fail instead of giving wrong
numbers.
"""

import contextlib
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
from torch.export import ExportedProgram

from ...format.schema import Op, OpType, Reshape
from .builder import Builder
from .internals import FloorDiv, shape_env
from .sizes import as_size
from .values import Size, Value

Condition = Any
"""A sympy expression that is true or false."""

_DECISIONS = {
    torch.SymBool: ("__bool__",),
    torch.SymInt: ("__bool__", "__int__", "__index__"),
    torch.SymFloat: ("__bool__", "__int__", "__float__"),
}


@contextlib.contextmanager
def watching(decisions: list[Condition]) -> Iterator[None]:
    """In the block, note each time that code outside torch turns a free size into a plain value."""

    def watched(method: Any) -> Any:
        def convert(number: Any) -> Any:
            before, result = number.node.expr, method(number)
            if sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] != "torch":
                if not isinstance(result, bool):
                    decisions.append(sympy.Eq(before, result))
                else:
                    truth = before if isinstance(number, torch.SymBool) else sympy.Ne(before, 0)
                    decisions.append(truth if result else sympy.Not(truth))
            return result

        return convert

    with contextlib.ExitStack() as stack:
        for kind, names in _DECISIONS.items():
            for name in names:
                stack.enter_context(mock.patch.object(kind, name, watched(getattr(kind, name))))
        yield


def input_sizes(program: ExportedProgram, count: int) -> dict[tuple[int, int], Size]:
    """The free sizes of the inputs, by position and axis."""
    traced = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")][-count:]
    sizes = {(i, axis): as_size(n) for i, x in enumerate(traced) for axis, n in enumerate(x.shape)}
    return {key: size for key, size in sizes.items() if isinstance(size, sympy.Basic)}


def assumptions(
    program: ExportedProgram, count: int, decisions: Sequence[Condition]
) -> dict[Condition, bool]:
    """Everything that the trace assumes, and whether the file should test it from the start.

    Most of torch's own conditions only choose between equal ways to compute, and so do the module's that
    merely tell a size of 1 from the others. Those are tested if a check shows that they matter.
    """
    symbols = {symbol for size in input_sizes(program, count).values() for symbol in size.free_symbols}
    if not symbols:
        return {}
    shapes = shape_env(program)
    found = {sympy.Ge(symbol, 2, evaluate=False): False for symbol in symbols}  # As every trace does.
    for own, condition in [
        *((False, guard.expr) for guard in shapes.guards),
        *((True, x) for x in decisions),
    ]:
        condition = shapes.replace(condition)
        if condition.free_symbols and condition.free_symbols <= symbols and not _always_divides(condition):
            found[condition] = (own or isinstance(condition, sympy.Eq)) and not _only_excludes_one(condition)
    return found


def _always_divides(condition: Condition) -> bool:
    """Whether it says that a polynomial divides a multiple of itself, which torch does not see."""
    if not isinstance(condition, sympy.Eq) or condition.rhs != 0 or "Mod" not in type(condition.lhs).__name__:
        return False
    dividend, divisor = condition.lhs.args
    names = {part: sympy.Dummy(integer=True) for part in condition.lhs.atoms(FloorDiv)}
    return bool(sympy.cancel(dividend.xreplace(names) / divisor.xreplace(names)).is_integer)


def _only_excludes_one(condition: Condition) -> bool:
    if isinstance(condition, sympy.Ne):
        return condition.rhs in (0, 1) and "Mod" not in str(condition)
    if condition.is_Relational and not isinstance(condition, sympy.Eq):
        return bool(condition.gts.is_Symbol and condition.lts.is_number and condition.subs(condition.gts, 2))
    return False


def is_met(condition: Condition, values: Mapping[Size, int]) -> bool:
    try:
        return bool(condition.xreplace({symbol: sympy.Integer(n) for symbol, n in values.items()}))
    except (ZeroDivisionError, AssertionError):
        return False


def tested(g: Builder, x: Value, conditions: Sequence[Condition]) -> Value:
    """``x``, through a Reshape that fails unless the conditions hold."""
    if not conditions or all(isinstance(size, int) for size in x.shape):
        return x
    met = Value((1,), torch.int32, g.sizes.wire(sympy.And(*conditions, evaluate=False)))
    sizes = Value((x.rank,), torch.int32, g.sizes.vector(x.shape))
    shape = g.binary("SUB", g.binary("ADD", sizes, 1), met)
    op = Op(type=OpType.Reshape, main=Reshape(), name="unsupported_input_size")
    step = g.step(op, [x.wire, g.plain(shape)], [(x.shape, x.wire.dtype, x.wire.layout)])
    return Value(x.shape, x.dtype, step.outputs[0])


def described(condition: Condition, sizes: Mapping[tuple[int, int], Size], names: Sequence[str]) -> str:
    labels = {}
    for (i, axis), size in sizes.items():
        offset, term = size.as_coeff_Add()
        factor, symbol = term.as_coeff_Mul()
        own = (sympy.Symbol(f"{names[i]}.shape[{axis}]") - offset) / factor
        labels[str(symbol)] = str(own) if size == symbol else f"({own})"
    text = (
        f"{condition.lhs} {condition.rel_op} {condition.rhs}" if condition.is_Relational else str(condition)
    )
    return re.sub(r"\bs\d+", lambda match: labels.get(match[0], match[0]), text.replace("PythonMod", "Mod"))
