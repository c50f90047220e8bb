"""Elementwise ops, as formulas of the primitives."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..plan.builder import Plan
from ..plan.expressions import Expr, load, number
from ..plan.views import View
from .registry import lowers, require

Formula = Callable[..., Expr]


def _scaled(x: Expr, by: Any) -> Expr:
    return x if getattr(by, "value", by) == 1 else x * by


def _add(a: Expr, b: Expr, alpha: Any = 1) -> Expr:
    fused = a.dtype.is_floating_point and getattr(alpha, "value", alpha) != 1
    return b.apply("fma", alpha, a) if fused else a + _scaled(b, alpha)


def _rounding(name: str) -> Formula:
    return lambda x: x.apply(name) if x.dtype.is_floating_point else x


def _remainder(a: Expr, b: Expr) -> Expr:
    require(not a.dtype.is_floating_point)
    rest = a.apply("remainder", b)
    return (rest.compare("ne", 0) & (rest ^ b).compare("lt", 0)).select(rest + b, rest)


def _divide(a: Expr, b: Expr, rounding_mode: str | None = None) -> Expr:
    if a.dtype.is_floating_point:
        require(rounding_mode != "floor")
        return (a / b).apply("trunc") if rounding_mode else a / b
    quotient, rest = a.apply("quotient", b), a.apply("remainder", b)
    lower = rest.compare("ne", 0) & (rest ^ b).compare("lt", 0)
    return quotient if rounding_mode == "trunc" else quotient - lower


def _power(x: Expr, exponent: Expr) -> Expr:
    require(exponent.op == "number")
    if (n := exponent.value) in (1, 2, 3, 4):
        return functools.reduce(operator.mul, [x] * int(n))
    require(x.dtype.is_floating_point and n in (0.5, -0.5, -1, -2))
    return x.apply("sqrt") if n == 0.5 else 1 / _power(x, x.like(-n))


def _nan_to_num(x: Expr, nan: Any = None, high: Any = None, low: Any = None) -> Expr:
    require(x.dtype.is_floating_point)
    largest = torch.finfo(x.dtype).max
    for end, given in (math.inf, high or largest), (-math.inf, low or -largest):
        x = x.compare("eq", end).select(x.like(given), x)
    return x.compare("ne", x).select(x.like(nan or 0), x)


def _lerp(a: Expr, b: Expr, weight: Expr) -> Expr:
    near = weight.apply("fabs").compare("lt", 0.5)
    return near.select(weight, weight - 1).apply("fma", b - a, near.select(a, b))


def _sigmoid(x: Expr) -> Expr:
    return 1 / (1 + (-x).apply("exp"))


def _log1p(x: Expr) -> Expr:
    whole = 1 + x  # What that sum loses is put back by the quotient.
    exact = whole.compare("eq", 1) | x.compare("eq", math.inf)
    return exact.select(x, whole.apply("log") * (x / (whole - 1)))


def _softplus(x: Expr, beta: Any = 1, threshold: Any = 20) -> Expr:
    scaled = _scaled(x, beta)
    return scaled.compare("gt", threshold).select(x, _log1p(scaled.apply("exp")) / beta)


def _gelu(x: Expr, approximate: str = "none") -> Expr:
    if approximate == "none":
        return x * 0.5 * (1 + (x * math.sqrt(0.5)).apply("erf"))
    return x * _sigmoid((x * x).apply("fma", 0.044715, 1) * x * math.sqrt(8 / math.pi))


def _elu(x: Expr, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Expr:
    return _scaled(
        x.compare("gt", 0).select(x, _scaled(_scaled(x, input_scale).apply("expm1"), alpha)), scale
    )


def _leaky(x: Expr, slope: Any = 0.01) -> Expr:
    return x.compare("gt", 0).select(x, x * slope)


_ANY_TYPE: dict[str, Formula] = {
    "mul": operator.mul,
    "bitwise_and logical_and": operator.and_,
    "bitwise_or logical_or": operator.or_,
    "bitwise_xor logical_xor": operator.xor,
    "bitwise_not logical_not": lambda x: x ^ (255 if x.dtype == torch.uint8 else -1),
    "maximum max.other clamp_min": lambda x, low: x.clamp(low),
    "minimum min.other clamp_max": lambda x, high: x.clamp(None, high),
    "where.self": lambda condition, a, b: condition.select(a, b),
    "masked_fill": lambda x, mask, value: mask.select(value, x),
}
_NUMBERS: dict[str, Formula] = {
    "add": _add,
    "sub": lambda a, b, alpha=1: a - _scaled(b, alpha),
    "rsub": lambda a, b, alpha=1: b - _scaled(a, alpha),
    "div": _divide,
    "floor_divide": functools.partial(_divide, rounding_mode="floor"),
    "remainder": _remainder,
    "addcmul": lambda x, a, b, value=1: x + _scaled(a, value) * b,
    "lerp": _lerp,
    "pow": _power,
    "neg": operator.neg,
    "abs": lambda x: x.apply("fabs") if x.dtype.is_floating_point else x.compare("lt", 0).select(-x, x),
    "sign sgn": lambda x: x.apply("sign"),
    "copysign": lambda a, b: a.apply("copysign", b),
    "round.default": _rounding("roundeven"),
    **{name: _rounding(name) for name in ("floor", "ceil", "trunc")},
    "clamp": lambda x, low=None, high=None: x.clamp(low, high),
    "hardtanh": lambda x, low=-1, high=1: x.clamp(low, high),
    "relu": lambda x: x.clamp(0),
    "threshold": lambda x, bound, value: x.compare("le", bound).select(value, x),
    "leaky_relu _prelu_kernel": _leaky,
    "hardsigmoid": lambda x: (x + 3).clamp(0, 6) * (1 / 6),
    "hardswish": lambda x: x * (x + 3).clamp(0, 6) * (1 / 6),
    "nan_to_num": _nan_to_num,
    "reciprocal": lambda x: 1 / x,
    "sqrt": lambda x: x.apply("sqrt"),
    "rsqrt": lambda x: 1 / x.apply("sqrt"),
}
_FLOAT32: dict[str, Formula] = {
    **{name: operator.methodcaller("apply", name) for name in ("exp", "expm1", "log", "tanh", "erf")},
    "log1p": _log1p,
    "log2": lambda x: x.apply("log") / math.log(2),
    "log10": lambda x: x.apply("log") / math.log(10),
    "sigmoid": _sigmoid,
    "silu": lambda x: x / (1 + (-x).apply("exp")),
    "softplus": _softplus,
    "mish": lambda x: x * _log1p(x.apply("exp")).apply("tanh"),
    "gelu": _gelu,
    "elu": _elu,
}
_TESTS: dict[str, Formula] = {
    **{name: lambda a, b, name=name: a.compare(name, b) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    "isnan": lambda x: x.compare("ne", x),
}


def _lower(
    formula: Formula, takes: Callable[[torch.dtype], bool], plan: Plan, y: Tensor, *args: Any, **settings: Any
) -> View:
    """The formula gets expressions of the type that torch computes in."""
    dtype = _promoted(args) if formula in _TESTS.values() else y.dtype
    exact = all(_holds(dtype, x.dtype) for x in args if isinstance(x, View) and x.ndim)
    require(takes(dtype) and (exact or dtype == torch.bool or y.dtype == torch.bool))

    def operand(x: Any) -> Expr | None:
        if not isinstance(x, View):
            return None if x is None else number(x, dtype)
        return load(x.expand(y.shape)).to(dtype)

    return plan.map(formula(*map(operand, args), **settings).to(y.dtype), y.shape)


def _holds(dtype: torch.dtype, other: torch.dtype) -> bool:
    """An in-place op may compute in a wider type than it writes."""
    return torch.promote_types(dtype, other) == dtype


def _promoted(args: Any) -> torch.dtype:
    like = [
        torch.empty([1][: x.ndim], dtype=x.dtype, device="cpu") if isinstance(x, View) else x for x in args
    ]
    return torch.result_type(like[0], like[-1])


for _table, _takes in (
    (_ANY_TYPE, lambda dtype: True),
    (_TESTS, lambda dtype: True),
    (_NUMBERS, lambda dtype: dtype != torch.bool),
    (_FLOAT32, lambda dtype: dtype == torch.float32),
):
    for _names, _formula in _table.items():
        lowers(*_names.split())(functools.partial(_lower, _formula, _takes))
