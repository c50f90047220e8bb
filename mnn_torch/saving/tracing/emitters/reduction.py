"""Reductions, softmax and running totals."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ....format.schema import Axis, CumSum, OpType, Pool, PoolType
from ..builder import Builder
from ..registry import aten, emits, prims, rewrites
from ..sizes import larger
from ..values import Value
from .elementwise import operands

_OPERATIONS = {
    "sum": "SUM", "mean": "MEAN", "prod": "PROD",
    "amax": "MAXIMUM", "max": "MAXIMUM", "any": "MAXIMUM",
    "amin": "MINIMUM", "min": "MINIMUM", "all": "MINIMUM",
}  # fmt: skip


def axes_of(x: Value, dims: Any) -> list[int]:
    """The axes that torch's ``dim`` argument names. None and an empty list name all."""
    dims = [dims] if isinstance(dims, int) else dims if isinstance(dims, list | tuple) else None
    return sorted(map(x.axis, dims)) if dims and x.rank else list(range(x.rank))


@emits(
    aten.sum.dim_IntList, aten.mean.default, aten.mean.dim, aten.prod.default, aten.prod.dim_int,
    aten.amax.default, aten.amin.default, aten.max.default, aten.min.default, aten.any, aten.all,
    prims.sum.default, prims.prod.default,
)  # fmt: skip
def reduce(g: Builder, x: Value, dims: Any = None, *_: Any) -> Value:
    op = g.job.place.op
    x = g.cast(x, torch.bool) if op in ("any", "all") else g.cast(x, g.out.dtype)
    axes = [] if op in ("any", "all") and dims == [] else axes_of(x, dims)
    return mean(g, x, axes) if op == "mean" else g.wrapped(g.reduce(_OPERATIONS[op], x, axes))


def mean(g: Builder, x: Value, axes: Sequence[int]) -> Value:
    inner = g.unpermuted(x)
    if x.rank == 4 and inner.is_packed and sorted(x.order[a] if x.order else a for a in axes) == [2, 3]:
        table = Pool(is_global=True, type=PoolType.AVEPOOL)
        pooled = g.image_op(OpType.Pooling, table, inner, (*inner.shape[:2], 1, 1))
        return g.reshape(pooled, [1 if axis in axes else size for axis, size in enumerate(x.shape)])
    return g.reduce("MEAN", x, axes)


@emits(aten.var.correction, prims.var.default)
def variance(g: Builder, x: Value, dims: Any, correction: Any, *_: Any) -> Value:
    axes = axes_of(x, dims)
    squares = g.reduce("SUM", g.unary("SQUARE", g.binary("SUB", x, g.reduce("MEAN", x, axes))), axes)
    count = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    return g.binary("REALDIV", squares, max(count, 0) if isinstance(count, float) else larger(count, 0))


@emits(aten._softmax.default)
def softmax(g: Builder, x: Value, dim: int, *_: Any) -> Value:
    if x.order:
        return g.permute(softmax(g, g.unpermuted(x), x.order[dim]), x.order)
    x = g.with_rank(x, max(x.rank, 1))
    return g.op(OpType.Softmax, Axis(axis=x.axis(dim)), x, like=x)


@emits(aten._log_softmax.default)
def log_softmax(g: Builder, x: Value, dim: int, _: bool) -> Value:
    axes = axes_of(x, dim)
    x = g.binary("SUB", x, g.reduce("MAXIMUM", x, axes))
    return g.binary("SUB", x, g.unary("LOG", g.reduce("SUM", g.unary("EXP", x), axes)))


@emits(aten.cumsum.default)
def cumsum(g: Builder, x: Value, dim: int, *_: Any) -> Value:
    (x,) = operands(g, x)
    return g.op(OpType.CumSum, CumSum(), x, g.sizes.vector([x.axis(dim)])) if x.rank else x


@emits(aten.cumprod.default)
def cumprod(g: Builder, x: Value, dim: int, *_: Any) -> Value:
    (x,) = operands(g, x)
    return g.op(OpType.CumProd, Axis(axis=x.axis(dim)), x) if x.rank else x


@rewrites(aten.histc.default)
def histogram(x: Tensor, bins: int, low: float, high: float) -> Any:
    if low == high:  # Then the range is that of the data.
        return NotImplemented
    x = x.reshape(-1, 1)
    places = ((x - low) * bins / (high - low)).floor().clamp(max=bins - 1)
    return ((places == torch.arange(bins)) & (x <= high)).sum(0).to(x.dtype)


@rewrites(aten._cdist_forward.default)
def distances(a: Tensor, b: Tensor, p: float, _: Any) -> Tensor:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


@rewrites(aten._pdist_forward.default)
def pair_distances(x: Tensor, p: float) -> Tensor:
    first, second = torch.triu_indices(x.shape[0], x.shape[0], 1)
    return torch.linalg.vector_norm(x[first] - x[second], p, -1)
