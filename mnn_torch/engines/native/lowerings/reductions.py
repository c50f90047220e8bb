"""Reductions over axes, and the softmaxes and norms that are made of them."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..kernels.reduction import Reduce
from ..plan import bounds
from ..plan.builder import Plan, constant, leading
from ..plan.expressions import Expr, load, result
from ..plan.views import Ints, View, merged
from .registry import lowers, require, require_float32

Then = Callable[[Expr], Expr]


def reduce(plan: Plan, term: Expr, axes: Ints, combine: str, then: Then = lambda x: x) -> View:
    """``then`` of the term's totals over some axes, which keep one element."""
    require(term.views)
    first = leading(term.views)
    axis = first.innermost
    if axis in axes and axis is not None and first.shape[axis] < plan.target.lanes:
        outer = [i for i in axes if i != axis]
        runs, _ = merged(first.shape, [first.strides], [i for i in first.order if i in axes])
        if len(runs) > 1:  # Runs too short for a vector come last, when little is left of the tensor.
            return reduce(plan, load(reduce(plan, term, outer, combine)), [axis], combine, then)
    kept = [i for i in range(first.ndim) if i not in axes]
    epilogue = then(result(term.dtype))
    out = View.new([1 if i in axes else n for i, n in enumerate(first.shape)], epilogue.dtype, first.order)
    if combine in ("maximum", "minimum"):
        out.buffer.bounds = bounds.of_expression(epilogue, bounds.of_expression(term))
    plan.add(
        Reduce(
            out.axes(kept),
            epilogue,
            term.with_views({x: x.axes([*kept, *axes]) for x in term.views}),
            combine,
        )
    )
    return out


def _axes(x: View, axes: int | Iterable[int] | None) -> list[int]:
    listed = [axes] if isinstance(axes, int) else list(axes or range(x.ndim))
    return sorted({axis % x.ndim for axis in listed}) if x.ndim else []


def _plain(
    combine: str, plan: Plan, y: Tensor, x: View, axes: Any = None, keep: Any = False, dtype: Any = None
) -> View:
    require(y.dtype != torch.bool or combine != "add")
    return plan.reshape(reduce(plan, load(x).to(y.dtype), _axes(x, axes), combine), y.shape)


def _truth(combine: str, plan: Plan, y: Tensor, x: View, axes: Any = None, keep: bool = False) -> View:
    require(y.dtype == torch.bool and axes != [])
    return _plain(combine, plan, y, x, axes)


def _mean(plan: Plan, term: Expr, axes: Ints, then: Then = lambda x: x, correction: float = 0) -> Expr:
    """``then`` of the mean, spread over the term's shape."""
    require(term.views)
    shape = term.views[0].shape
    count = max(math.prod(shape[axis] for axis in axes) - correction, 0)
    return load(reduce(plan, term, axes, "add", lambda total: then(total / count)).expand(shape))


def _shrunk(plan: Plan, spread: Expr, axes: Ints, y: Tensor) -> View:
    assert spread.view
    return plan.reshape(spread.view.axes(i for i in range(spread.view.ndim) if i not in axes), y.shape)


@lowers("mean.dim", "mean.default")
def mean(plan: Plan, y: Tensor, x: View, axes: Any = None, keep: bool = False, dtype: Any = None) -> View:
    return _shrunk(plan, _mean(plan, load(x).to(y.dtype), _axes(x, axes)), _axes(x, axes), y)


def _spread(
    then: Then, plan: Plan, y: Tensor, x: View, axes: Any = None, correction: Any = None, keepdim: Any = 0
) -> View:
    axes = _axes(x, axes)
    centred = load(x) - _mean(plan, load(x), axes)
    return _shrunk(
        plan, _mean(plan, centred * centred, axes, then, 1 if correction is None else correction), axes, y
    )


@lowers("linalg_vector_norm")
def norm(
    plan: Plan, y: Tensor, x: View, power: float = 2, axes: Any = None, keep: Any = 0, dtype: Any = None
) -> View:
    require(power == 2)
    value = load(x).to(y.dtype)
    return plan.reshape(
        reduce(plan, value * value, _axes(x, axes), "add", lambda s: s.apply("sqrt")), y.shape
    )


def _extreme(combine: str, plan: Plan, y: Tensor, x: View, axis: int, keep: bool = False) -> list[View]:
    """The extreme along an axis, and the first place that has it or a NaN."""
    require(x.ndim)
    axis %= x.ndim
    values, value = reduce(plan, load(x), [axis], combine), load(x)
    places = along(constant(range(x.shape[axis]), torch.int32), axis, x.shape)
    found = value.compare("eq", load(values.expand(x.shape))) | value.compare("ne", value)
    first = reduce(plan, found.select(places, x.shape[axis]), [axis], "minimum", lambda i: i.to(torch.int64))
    return [plan.reshape(values, y.shape), plan.reshape(first, y.shape)]


def _place(combine: str, plan: Plan, y: Tensor, x: View, axis: int | None = None, keep: bool = False) -> View:
    return _extreme(combine, plan, y, *((plan.reshape(x, [x.size]), 0) if axis is None else (x, axis)))[1]


def softmax(plan: Plan, x: View, axis: int, safe: bool = False) -> tuple[View, View]:
    """The exponentials, and what they are to be multiplied by. If ``safe``, a row of -inf gives zeros."""
    require_float32(x)
    require(x.ndim)
    axes = [axis % x.ndim]
    top = reduce(
        plan,
        load(x),
        axes,
        "maximum",
        lambda m: m.compare("eq", -math.inf).select(m.like(0), m) if safe else m,
    )
    powers = plan.map((load(x) - load(top.expand(x.shape))).apply("exp"), x.shape)
    return powers, reduce(plan, load(powers), axes, "add", lambda s: 1 / (s.clamp(1) if safe else s))


def _softmax(safe: bool, plan: Plan, y: Tensor, x: View, axis: int, _: Any = None) -> View:
    require(y.dtype == x.dtype)
    powers, factors = softmax(plan, x, axis, safe)
    return plan.map(load(powers) * load(factors.expand(x.shape)), y.shape)


@lowers("_log_softmax")
def log_softmax(plan: Plan, y: Tensor, x: View, axis: int, _: bool) -> View:
    require_float32(x)
    shifted = load(x) - load(reduce(plan, load(x), _axes(x, axis), "maximum").expand(x.shape))
    total = reduce(plan, shifted.apply("exp"), _axes(x, axis), "add", lambda s: s.apply("log"))
    return plan.map(shifted - load(total.expand(x.shape)), y.shape)


def along(vector: View, axis: int, shape: Ints) -> Expr:
    """A vector's elements along one axis of a shape."""
    return load(vector.axes(0 if i == axis else None for i in range(len(shape))).expand(shape))


def _standardize(plan: Plan, x: View, axes: Ints, eps: float, weight: View | None, bias: View | None) -> View:
    require_float32(x, weight, bias)
    centred = load(x) - _mean(plan, load(x), axes)
    value = centred * _mean(plan, centred * centred, axes, lambda v: 1 / (v + eps).apply("sqrt"))
    value = value * load(weight.expand(x.shape)) if weight else value
    return plan.map(value + load(bias.expand(x.shape)) if bias else value, x.shape)


@lowers("native_layer_norm")
def layer_norm(plan: Plan, y: Tensor, x: View, shape: Ints, weight: Any, bias: Any, eps: float) -> View:
    return _standardize(plan, x, range(x.ndim - len(shape), x.ndim), eps, weight, bias)


@lowers("native_group_norm")
def group_norm(plan: Plan, y: Tensor, x: View, weight: Any, bias: Any, *settings: Any) -> View:
    groups, eps = settings[-2:]
    weight, bias = (v and v.split(0, groups).axes([0, 1, *[None] * (x.ndim - 2)]) for v in (weight, bias))
    return plan.reshape(
        _standardize(plan, x.split(1, groups), range(2, x.ndim + 1), eps, weight, bias), y.shape
    )


@lowers("native_batch_norm")
def batch_norm(plan: Plan, y: Tensor, x: View, weight: Any, bias: Any, *statistics: Any) -> View:
    mean, variance, training, _, eps = statistics
    require_float32(x, weight, bias, mean, variance)
    if training:  # An instance norm.
        require(mean is None)
        weight, bias = (v and v.axes([0, *[None] * (x.ndim - 2)]) for v in (weight, bias))
        return _standardize(plan, x, [0, *range(2, x.ndim)], eps, weight, bias)
    require(all(v is None or v.is_constant for v in (weight, bias, mean, variance)))
    scale = (variance.tensor() + eps).rsqrt() * (weight.tensor() if weight else 1)
    shift = (bias.tensor() if bias else 0) - mean.tensor() * scale
    return plan.map(load(x).apply("fma", *(along(constant(v), 1, x.shape) for v in (scale, shift))), y.shape)


_FAMILIES: list[tuple[str, Callable[..., Any], Any]] = [
    ("sum.default sum.dim_IntList", _plain, "add"),
    ("prod.default prod.dim_int", _plain, "mul"),
    ("amax max.default", _plain, "maximum"),
    ("amin min.default", _plain, "minimum"),
    ("any", _truth, "maximum"),
    ("all", _truth, "minimum"),
    ("max.dim", _extreme, "maximum"),
    ("min.dim", _extreme, "minimum"),
    ("argmax", _place, "maximum"),
    ("argmin", _place, "minimum"),
    ("var.correction", _spread, lambda v: v),
    ("std.correction", _spread, lambda v: v.apply("sqrt")),
    ("_softmax", _softmax, False),
    ("_safe_softmax", _softmax, True),
]
for _names, _function, _setting in _FAMILIES:
    lowers(*_names.split())(functools.partial(_function, _setting))
