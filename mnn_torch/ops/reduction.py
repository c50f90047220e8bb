"""Reductions over axes."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from .checks import check_choice
from .tracing import holds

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
