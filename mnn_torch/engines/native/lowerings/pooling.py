"""Pooling. The places of maxima, which few models use, are left to torch."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.reduction import Reduce
from ..plan import bounds
from ..plan.builder import Plan, constant
from ..plan.expressions import Expr, load, result
from ..plan.views import Ints, View
from .convolution import Axis, padded, windows
from .registry import lowers, per_axis, require, require_float32

_MOST_TAPS = 9  # Larger windows that overlap are pooled one axis at a time.


def _pool(plan: Plan, x: View, axes: list[Axis], combine: str, epilogue: Expr) -> View:
    out = View.new([*x.shape[: -len(axes)], *(axis.count for axis in axes)], order=x.order)
    image = padded(plan, x, axes, 0 if combine == "add" else -math.inf)
    plan.add(Reduce(out, epilogue, load(windows(image, axes)), combine))
    return out


def _axes(n: int, y: Tensor, kernel: Ints, stride: Ints, padding: Any, dilation: Any = 1) -> list[Axis]:
    return list(
        map(Axis, y.shape[-n:], *(per_axis(v, n) for v in (kernel, stride or kernel, dilation, padding)))
    )


def _maximum(n: int, plan: Plan, y: Tensor, x: View, kernel: Ints, stride: Ints = (), *rest: Any) -> View:
    require_float32(x)
    axes, known = _axes(n, y, kernel, stride, *(rest[:2] or [0])), bounds.of_view(x)
    apart = math.prod(a.size for a in axes) > _MOST_TAPS and all(a.size > a.stride for a in axes)
    for i in range(n) if apart else [None]:
        own = [a if i in (j, None) else Axis(x.shape[j - n], 1, 1, 1, 0) for j, a in enumerate(axes)]
        x = _pool(plan, x, own, "maximum", result())
    if all(a.dilation == 1 for a in axes):  # Then each window holds a real element.
        x.buffer.bounds = known
    return x


def _average(n: int, plan: Plan, y: Tensor, x: View, kernel: Ints, stride: Ints = (), *rest: Any) -> View:
    require_float32(x)
    defaults: tuple[Any, ...] = (0, False, True, None)
    padding, ceil_mode, counts_padding, divisor = rest + defaults[len(rest) :]
    # Torch knows what it divides each window by.
    ones, pool = y.new_ones(1, *x.shape[-n:]), getattr(F, f"avg_pool{n}d")
    sums, means = (
        pool(ones, kernel, stride, padding, ceil_mode, counts_padding, by)[0] for by in (1, divisor)
    )
    divisors = (sums / means).round()
    same = bool((divisors == divisors.max()).all())
    epilogue = result() / load(constant(divisors.max() if same else divisors).expand(y.shape))
    return _pool(plan, x, _axes(n, y, kernel, stride, padding), "add", epilogue)


@lowers("_adaptive_avg_pool2d")
def adaptive_average(plan: Plan, y: Tensor, x: View, sizes: Ints) -> View:
    require(
        x.dtype == torch.float32 and not any(n % m for n, m in zip(x.shape[-2:], y.shape[-2:], strict=True))
    )
    return _average(2, plan, y, x, [n // m for n, m in zip(x.shape[-2:], y.shape[-2:], strict=True)])


for _n in 2, 3:
    lowers(f"max_pool{_n}d_with_indices")(functools.partial(_maximum, _n))
    lowers(f"avg_pool{_n}d")(functools.partial(_average, _n))
