"""Arithmetic, functions of one number, and casts."""

import math
from typing import Any

import torch
from torch import Tensor

from ..builder import Builder
from ..folding import as_rms_norm, scaled, scaled_product, shifted_product
from ..registry import aten, emits, prims, rewrites
from ..values import Unsupported, Value, stored_type

_ON_FLOATS = "sqrt rsqrt reciprocal exp expm1 log log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh"
_ON_FLOATS += " atanh erf erfc erfinv sigmoid silu hardswish"
_POWERS = {2: "SQUARE", 0.5: "SQRT", -0.5: "RSQRT", -1: "RECIPROCAL"}


def operands(g: Builder, *xs: Any) -> list[Value]:
    """Tensors and numbers in the type of the result."""
    return [g.value(x, g.out.dtype) for x in xs]


def _function(name: str) -> None:
    @emits(getattr(aten, name).default)
    def function(g: Builder, x: Value) -> Value:
        return g.unary(name.upper(), *operands(g, x))


for _name in _ON_FLOATS.split():
    _function(_name)


@emits(aten.abs.default, aten.neg.default, aten.sign.default, aten.sgn.default)
def signs(g: Builder, x: Value) -> Value:
    stored_type(x.dtype)
    name = {"abs": "ABS", "neg": "NEG"}.get(g.job.place.op, "SIGN")
    return g.wrapped(g.unary(name, x))


@emits(aten.floor.default, aten.ceil.default)
def floor_or_ceil(g: Builder, x: Value) -> Value:
    return g.unary(g.job.place.op.upper(), x) if x.is_float else x


@emits(aten.trunc.default)
def trunc(g: Builder, x: Value) -> Value:
    return g.binary("MUL", g.unary("FLOOR", g.unary("ABS", x)), g.unary("SIGN", x)) if x.is_float else x


@emits(aten.round.default)
def round_half_even(g: Builder, x: Value) -> Value:
    """MNN's ROUND takes halves away from zero."""
    if not x.is_float:
        return x
    below = g.unary("FLOOR", x)
    rest, odd = g.binary("SUB", x, below), g.binary("FLOORMOD", below, 2)
    # The sign is 0 at a tie, and then an odd number goes up.
    up = g.binary("ADD", g.unary("SIGN", g.binary("SUB", rest, 0.5)), odd)
    return g.binary("ADD", below, g.cast(g.binary("GREATER", up, 0.5), x.dtype))


@rewrites(aten.round.decimals)
def round_to_decimals(x: Tensor, decimals: int) -> Tensor:
    unit = 10.0 ** abs(decimals)
    return (x * unit).round() / unit if decimals >= 0 else (x / unit).round() * unit


@emits(aten.log2.default, aten.log10.default)
def logarithm(g: Builder, x: Value) -> Value:
    return g.binary("REALDIV", g.unary("LOG", *operands(g, x)), math.log(int(g.job.place.op[3:])))


@emits(aten.exp2.default)
def exp2(g: Builder, x: Value) -> Value:
    return g.binary("POW", 2, *operands(g, x))


@emits(aten.add.Tensor, aten.add.Scalar)
def add(g: Builder, a: Any, b: Any, alpha: Any = 1) -> Value:
    a, b = operands(g, a, b)
    if a.dtype == torch.bool:
        return g.binary("MAXIMUM", a, b)
    b = b if alpha == 1 else g.binary("MUL", b, alpha)
    a, b = (b, a) if a.const is not None else (a, b)
    folded = (b.const is not None and scaled(g, a, None, b.const)) or shifted_product(g, a, b)
    return folded or g.wrapped(g.binary("ADD", a, b))


@emits(aten.sub.Tensor, aten.sub.Scalar)
def sub(g: Builder, a: Any, b: Any, alpha: Any) -> Value:
    a, b = operands(g, a, b)
    b = b if alpha == 1 else g.binary("MUL", b, alpha)
    return (b.const is not None and scaled(g, a, None, -b.const)) or g.wrapped(g.binary("SUB", a, b))


@emits(aten.mul.Tensor, aten.mul.Scalar)
def mul(g: Builder, a: Any, b: Any) -> Value:
    if normalized := as_rms_norm(g, a):
        return normalized
    a, b = operands(g, a, b)
    a, b = (b, a) if a.const is not None else (a, b)
    return (b.const is not None and scaled(g, a, b.const, None)) or g.wrapped(g.binary("MUL", a, b))


@emits(prims.div.default, aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode)
def div(g: Builder, a: Any, b: Any, rounding: str | None = None) -> Value:
    a, b = operands(g, a, b)
    if rounding == "floor" and not a.is_float:
        return g.binary("FLOORDIV", a, b)
    if rounding is None and b.const is not None and (product := scaled_product(g, a, 1 / b.const)):
        return product
    quotient = g.binary("REALDIV", a, b)  # On integers it truncates.
    return (
        quotient
        if rounding is None
        else g.unary("FLOOR", quotient)
        if rounding == "floor"
        else trunc(g, quotient)
    )


@emits(aten.floor_divide.default, aten.floor_divide.Scalar)
def floor_divide(g: Builder, a: Any, b: Any) -> Value:
    return div(g, a, b, "floor")


@emits(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def remainder(g: Builder, a: Any, b: Any) -> Value:
    return g.binary("FLOORMOD" if g.out.is_float else "MOD", *operands(g, a, b))


@emits(aten.fmod.Tensor, aten.fmod.Scalar)
def fmod(g: Builder, a: Any, b: Any) -> Value:
    return g.binary("MOD" if g.out.is_float else "FLOORMOD", *operands(g, a, b))


@emits(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar)
def power(g: Builder, base: Any, exponent: Any) -> Value:
    x, y = operands(g, base, exponent)
    if not isinstance(exponent, int | float):
        return g.wrapped(g.binary("POW", x, y))
    if exponent in (1, 3):
        return x if exponent == 1 else g.wrapped(g.binary("MUL", g.unary("SQUARE", x), x))
    return g.wrapped(g.unary(_POWERS[exponent], x) if exponent in _POWERS else g.binary("POW", x, y))


@emits(aten.maximum.default, aten.minimum.default, aten.atan2.default)
def pair(g: Builder, a: Value, b: Value) -> Value:
    return g.binary(g.job.place.op.upper(), *operands(g, a, b))


@emits(aten.bitwise_and, aten.bitwise_or, aten.bitwise_xor)
def bitwise(g: Builder, a: Any, b: Any) -> Value:
    return g.binary(g.job.place.op.upper(), *operands(g, a, b))


@emits(aten.bitwise_not.default)
def bitwise_not(g: Builder, x: Value) -> Value:
    return g.negate(x) if x.dtype == torch.bool else g.wrapped(g.binary("SUB", -1, x))


@emits(aten.bitwise_left_shift, aten.bitwise_right_shift, aten.__lshift__, aten.__rshift__)
def shift(g: Builder, a: Any, b: Any) -> Value:
    left = "left" in g.job.place.op or "lshift" in g.job.place.op
    return g.wrapped(g.binary("LEFTSHIFT" if left else "RIGHTSHIFT", *operands(g, a, b)))


@emits(aten._to_copy.default, prims.convert_element_type.default, prims.device_put.default)
def to(g: Builder, x: Value, *_: Any) -> Value:
    stored_type(x.dtype)
    return g.cast(x, g.out.dtype)


@emits(aten.view.dtype)
def reinterpret(g: Builder, x: Value, dtype: torch.dtype) -> Value:
    if dtype != x.dtype:
        raise Unsupported("as another type")
    return x
