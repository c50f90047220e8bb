"""Comparisons, logic and choices. Booleans are int32 zeros and ones."""

import math
from typing import Any

import sympy
import torch

from ..builder import Builder
from ..registry import aten, emits
from ..values import Value
from .elementwise import operands


def _promoted(g: Builder, a: Value, b: Any) -> list[Value]:
    """Both operands in the type that torch compares them in."""

    def example(x: Any) -> Any:
        if isinstance(x, Value):
            return torch.empty((1,) * min(x.rank, 1), dtype=x.dtype)
        return (1 if x.is_integer else 1.0) if isinstance(x, sympy.Basic) else x

    dtype = torch.result_type(example(a), example(b))
    return [g.value(x, dtype if dtype.is_floating_point else torch.int64) for x in (a, b)]


@emits(aten.gt, aten.ge, aten.lt, aten.le)
def order(g: Builder, a: Value, b: Any) -> Value:
    """MNN's LESS compares the bits of floats, so it is never used."""
    name, pair = g.job.place.op, _promoted(g, a, b)
    return g.binary(
        "GREATER" if name[1] == "t" else "GREATER_EQUAL", *(pair if name[0] == "g" else pair[::-1])
    )


@emits(aten.eq.Tensor, aten.eq.Scalar)
def equal(g: Builder, a: Value, b: Any) -> Value:
    return g.equal(*_promoted(g, a, b))


@emits(aten.ne.Tensor, aten.ne.Scalar)
def not_equal(g: Builder, a: Value, b: Any) -> Value:
    return g.negate(equal(g, a, b))


@emits(aten.isnan.default)
def is_nan(g: Builder, x: Value) -> Value:
    return g.negate(g.binary("GREATER_EQUAL", x, x))


@emits(aten.isinf.default)
def is_inf(g: Builder, x: Value) -> Value:
    if not x.is_float:
        return g.expand(g.value(False, torch.bool), x.shape)
    return g.binary("GREATER_EQUAL", g.unary("ABS", x), math.inf)


@emits(aten.logical_and.default, aten.logical_or.default, aten.logical_xor.default)
def logical(g: Builder, a: Value, b: Value) -> Value:
    return g.binary(g.job.place.op.replace("logical", "bitwise").upper(), *operands(g, a, b))


@emits(aten.logical_not.default)
def logical_not(g: Builder, x: Value) -> Value:
    return g.negate(*operands(g, x))


@emits(aten.where.self)
def where(g: Builder, condition: Value, a: Value, b: Value) -> Value:
    return g.where(condition, *operands(g, a, b))
