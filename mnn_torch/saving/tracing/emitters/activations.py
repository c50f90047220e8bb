"""Activations, and clamps."""

import math
from typing import Any

import torch

from ....format.schema import ELU, OpType, PRelu, Relu, Relu6
from ..builder import Builder
from ..folding import activated, times
from ..graph import to_array
from ..registry import aten, emits
from ..values import Value, is_fixed
from .elementwise import mul, operands

_LARGEST = torch.finfo(torch.float32).max
_LARGE, _USUAL_FREE_SIZE = 2**16, 16
_GELU_UNIT = 0.0660474847
_GELU_TERMS = (0.830521821, -3.03716847, -2.62526453, -5.18870961)
"""A polynomial for ``log(erfc(|x| / sqrt(2)))``, fitted to keep GELU within 1.5e-7 on the whole line."""


@emits(aten.relu.default)
def relu(g: Builder, x: Value) -> Value:
    return clamp(g, x, 0, None)


@emits(aten.clamp.default, aten.clamp.Tensor, aten.hardtanh.default)
def clamp(g: Builder, x: Value, low: Any, high: Any) -> Value:
    (x,) = operands(g, x)
    if x.is_float and all(isinstance(bound, int | float | None) for bound in (low, high)):
        bottom, top = -math.inf if low is None else low, math.inf if high is None else high
        if fused := activated(g, x, bottom, top):
            return fused
        if (bottom, top) == (0, math.inf):
            return g.in_place(OpType.ReLU, Relu(), x)
        if -_LARGEST <= bottom <= top <= _LARGEST:
            return g.in_place(OpType.ReLU6, Relu6(min_value=bottom, max_value=top), x)
    for name, bound in (("MAXIMUM", low), ("MINIMUM", high)):
        x = x if bound is None else g.binary(name, x, *operands(g, bound))
    return x


@emits(aten.leaky_relu.default)
def leaky_relu(g: Builder, x: Value, slope: float) -> Value:
    return g.in_place(OpType.ReLU, Relu(slope=slope), x)


@emits(aten.prelu.default)
def prelu(g: Builder, x: Value, slope: Value) -> Value:
    if slope.const is not None and slope.numel == 1:
        return leaky_relu(g, x, float(slope.const))
    if slope.const is not None:
        table = PRelu(slope_count=slope.numel, slope=to_array(slope.const))
        image = g.as_image(x)
        return g.image_op(OpType.PReLU, table, image, image.shape)
    slope = g.reshape(slope, (slope.numel, *[1] * (x.rank - 2)) if slope.numel != 1 else ())
    return g.where(g.binary("GREATER", x, 0), x, g.binary("MUL", x, slope))


@emits(aten.elu.default)
def elu(g: Builder, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    if input_scale == 1:
        return g.binary("MUL", g.in_place(OpType.ELU, ELU(alpha=alpha), x), scale)
    negative = g.binary("MUL", g.unary("EXPM1", g.binary("MUL", x, input_scale)), alpha)
    return g.binary("MUL", g.where(g.binary("GREATER", x, 0), x, negative), scale)


@emits(aten.gelu.default)
def gelu(g: Builder, x: Value, approximate: str) -> Value:
    """MNN's exact op calls ``erf`` for one number at a time, so a large tensor gets vector ops instead."""
    if approximate == "tanh":
        return g.unary("GELU", x)
    if math.prod(size if is_fixed(size) else _USUAL_FREE_SIZE for size in x.shape) < _LARGE:
        return g.unary("GELU_STANDARD", x)
    # It is (x + |x| erf(|x| / sqrt(2))) / 2. Layers on either side take over the first and the last factor.
    x = mul(g, x, _GELU_UNIT)
    size, (a, b, c, d) = g.unary("ABS", x), _GELU_TERMS
    y = g.binary("SquaredDifference", g.binary("SquaredDifference", size, a), b)
    y = g.binary("SquaredDifference", g.binary("MUL", y, size), c)
    minus_erf = g.unary("EXPM1", g.binary("MUL", g.binary("SUB", d, y), size))
    return times(g, g.binary("SUB", x, g.binary("MUL", size, minus_erf)), 0.5 / _GELU_UNIT)


@emits(aten.hardsigmoid.default)
def hardsigmoid(g: Builder, x: Value) -> Value:
    sixth = g.binary("ADD", g.binary("MUL", x, 1 / 6), 0.5)
    return g.in_place(OpType.ReLU6, Relu6(min_value=0.0, max_value=1.0), sixth)
