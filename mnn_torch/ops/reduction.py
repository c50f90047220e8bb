"""Reductions over axes."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from ..support.checks import check_choice
from ..support.sizes import minimum
from ..support.tracing import exporting_onnx, holds

Operation = Literal["sum", "asum", "sumsq", "mean", "maximum", "minimum", "prod", "any", "all"]


def reduce(x: Tensor, operation: Operation, axes: Sequence[int] | None = None, keep: bool = False) -> Tensor:
    """Reduce these axes, or all of them for ``None``. The result has the dtype of ``x``.

    An empty list reduces nothing. See ``source/backend/cpu/CPUReduction.cpp``.

    >>> reduce(torch.tensor([[1, 2], [-3, -4]]), "mean", [1]).tolist()
    [1, -3]
    """
    check_choice("operation", operation, Operation)
    dims = list(range(x.ndim)) if axes is None else sorted({positive_axis(axis, x.ndim) for axis in axes})
    if operation in ("asum", "sumsq"):
        x, operation = (x.abs() if operation == "asum" else x * x), "sum"
    elif operation in ("any", "all"):
        x = (x > 0 if operation == "any" else x != 0).to(x.dtype)
    if not dims:
        return x
    if operation == "sum":
        return x.sum(dims, keep, dtype=x.dtype)
    if any([holds(x.shape[dim] == 0) for dim in dims]):  # noqa: C419
        return x.sum(dims, keep, dtype=x.dtype) + _of_nothing(operation, x.dtype)
    if operation in ("maximum", "any"):
        return x.amax(dims, keep)
    if operation in ("minimum", "all"):
        return x.amin(dims, keep)
    if operation == "mean" and x.is_floating_point():
        return x.mean(dims, keep)
    count = 1
    for dim in dims:
        if operation == "prod":
            x = x.prod(dim, True, dtype=x.dtype)
            continue
        # An integer mean is rounded after each run of neighbouring axes.
        x, count = x.sum(dim, True, dtype=x.dtype), count * x.shape[dim]
        if dim + 1 not in dims:
            x, count = x.div(count, rounding_mode="trunc"), 1
    return x if keep else x.squeeze(dims)


def positive_axis(axis: int, rank: int) -> int:
    """``axis`` counted from the front."""
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for a tensor of rank {rank}")
    return axis + rank if axis < 0 else axis


def _of_nothing(operation: Operation, dtype: torch.dtype) -> int | float:
    if operation == "maximum":
        return -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min
    if operation == "minimum":
        return math.inf if dtype.is_floating_point else torch.iinfo(dtype).max
    return 1 if operation in ("prod", "all") else 0


def moments(x: Tensor, axes: Sequence[int] | None = None, keep: bool = True) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance."""
    spread = x - reduce(x, "mean", axes, True)
    return reduce(x, "mean", axes, keep), reduce(spread * spread, "mean", axes, keep)


def cumulative_sum(x: Tensor, axis: int, exclusive: bool = False, reverse: bool = False) -> Tensor:
    """Running totals, without each element itself if ``exclusive``, and from the far end if ``reverse``.

    >>> cumulative_sum(torch.tensor([1, 2, 3]), 0, exclusive=True, reverse=True).tolist()
    [5, 3, 0]
    """
    if reverse:
        return cumulative_sum(x.flip(axis), axis, exclusive).flip(axis)
    if exclusive:
        zero = torch.zeros_like(x.narrow(axis, 0, minimum(1, x.shape[axis])))
        x = torch.cat([zero, x], axis).narrow(axis, 0, x.shape[axis])
    return x.cumsum(axis, dtype=x.dtype)


def cumulative_product(x: Tensor, axis: int) -> Tensor:
    if exporting_onnx():  # It has no running product, so reduce a triangle of copies.
        steps = torch.arange(x.shape[axis], device=x.device)
        copies = torch.where(steps <= steps[:, None], x.movedim(axis, -1).unsqueeze(-2), 1)
        return copies.prod(-1, dtype=x.dtype).movedim(-1, axis)
    return x.cumprod(axis, dtype=x.dtype)


def segment_mean(x: Tensor, segments: Tensor, count: int) -> Tensor:
    """The mean of the rows of ``x`` in each of ``count`` segments. One without rows gives zeros."""
    wide, segments = widen(x), segments.long()
    totals = wide.new_zeros(count, *x.shape[1:]).index_add(0, segments, wide)
    rows = wide.new_zeros(count).index_add(0, segments, wide.new_ones(x.shape[0]))
    return (totals / rows.clamp(min=1).reshape(count, *[1] * (x.ndim - 1))).to(x.dtype)


def histogram(x: Tensor, like: Tensor, bins: int, low: int, high: int, channel: int = -1) -> Tensor:
    """Counts in equal bins from ``low`` to ``high``, both included, in the dtype of ``like``.

    A ``channel`` of 0 or more counts only that position of the last axis.
    See ``source/backend/cpu/CPUHistogram.cpp``.
    """
    x = widen(x if channel < 0 else x[..., channel]).reshape(-1).detach()
    scale = bins / (high - low)
    inside = (x >= low) & (x <= high)
    places = torch.where(inside, x * scale - x.new_full((), scale) * low, 0).long().clamp(0, bins - 1)
    return x.new_zeros(bins, dtype=torch.int32).scatter_add(0, places, inside.int()).to(like.dtype)


def widen(x: Tensor) -> Tensor:
    """``x`` in float32 at least, for sums that half precision would overflow."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
