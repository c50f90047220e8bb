"""Reductions, running totals and softmax."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...format.schema import ArgMax, Axis, CumSum, MomentsParam, OpType, ReductionParam, ReductionType
from ...ops import movement
from ...ops import reduction as ops
from ...support import sizes
from .. import probe
from ..builder import Builder
from ..registry import lowers
from ..values import Scalar, Sym, Value

_ON_SIZES: dict[ReductionType, Callable[..., Any]] = {
    ReductionType.SUM: operator.add,
    ReductionType.PROD: operator.mul,
    ReductionType.MAXIMUM: sizes.maximum,
    ReductionType.MINIMUM: sizes.minimum,
    ReductionType.ANY: sizes.maximum,
    ReductionType.ALL: sizes.minimum,
}


@lowers(OpType.Reduction)
def reduction(b: Builder, p: ReductionParam, x: Value, given: Value | None = None) -> Value:
    axes: list[Any] | None = list(p.dim) or (b.ints(given) if given else None)
    if x.has_open_rank:
        rank = 0 if axes is None and not p.keep_dims else None
        return b.call(
            ops.reduce, x, p.operation.name.lower(), axes, p.keep_dims, probe=probe_reduce, rank=rank
        )
    if axes and not any(isinstance(axis, Sym) for axis in axes):
        # MNN passes over axes that the tensor lacks, which old converters wrote.
        axes = sorted({ops.positive_axis(axis, x.rank) for axis in axes if axis < x.rank})
        if x.scalars and _stays_in_numbers(p, x):
            return _reduce_sizes(b, p, x, axes)
    elif axes is None and x.scalars and _stays_in_numbers(p, x):
        return _reduce_sizes(b, p, x, range(x.rank))
    rank = None if axes is None else x.rank - (0 if p.keep_dims else len(axes))
    return b.call(ops.reduce, x, p.operation.name.lower(), axes, p.keep_dims, probe=probe_reduce, rank=rank)


def _stays_in_numbers(p: ReductionParam, x: Value) -> bool:
    return p.operation in _ON_SIZES and x.dtype == torch.int32 and not x.learned


def _reduce_sizes(b: Builder, p: ReductionParam, x: Value, axes: Sequence[int]) -> Value:
    items: list[Scalar] = b.ints(x)
    if p.operation in (ReductionType.ANY, ReductionType.ALL):
        relation = ">" if p.operation == ReductionType.ANY else "!="
        items = [b.scalar(sizes.compare, item, 0, relation) for item in items]
    table = np.moveaxis(np.array(items, object).reshape(x.meta.shape), axes, range(len(axes)))
    columns = table.reshape(math.prod(table.shape[: len(axes)]), -1).T
    combine = functools.partial(b.scalar, _ON_SIZES[p.operation])
    shape = probe_reduce(x.meta, "", axes, p.keep_dims).shape
    return b.from_ints([functools.reduce(combine, column) for column in columns], shape).tagged(x.layout)


def probe_reduce(x: Tensor, operation: str, axes: Sequence[int] | None, keep: bool) -> Tensor:
    dims = range(x.ndim) if axes is None else {ops.positive_axis(axis, x.ndim) for axis in axes}
    if axes is not None and len(dims) != len(axes):
        raise ValueError(f"axes {list(axes)} repeat")
    return probe.meta(
        [1 if i in dims else n for i, n in enumerate(x.shape) if keep or i not in dims], x.dtype
    )


@lowers(OpType.Softmax)
def softmax(b: Builder, p: Axis, x: Value) -> Value:
    return b.call(torch.softmax, x, p.axis, probe=_probe_softmax)


def _probe_softmax(x: Tensor, axis: int) -> Tensor:
    ops.positive_axis(axis, max(x.ndim, 1))
    if not x.is_floating_point():
        raise ValueError(f"expected floats, got {x.dtype}")
    return probe.meta_like(x)


@lowers(OpType.Moments)
def moments(b: Builder, p: MomentsParam, x: Value) -> tuple[Value, ...]:
    return b.call_many(ops.moments, x, list(p.dim) or None, p.keep_dims and bool(p.dim))


@lowers(OpType.CumSum)
def cumulative_sum(b: Builder, p: CumSum, x: Value, axis: Value) -> Value:
    return b.call(ops.cumulative_sum, x, b.ints(axis)[0], p.exclusive, p.reverse, probe=probe.unchanged)


@lowers(OpType.CumProd)
def cumulative_product(b: Builder, p: Axis, x: Value) -> Value:
    return b.call(ops.cumulative_product, x, ops.positive_axis(p.axis, x.rank), probe=probe.unchanged)


@lowers(OpType.Segment)
def segment_mean(b: Builder, p: object, x: Value, segments: Value) -> Value:
    last = b.ints(b.move(movement.index, segments, [-1]))[0]
    return b.call(ops.segment_mean, x, segments, b.scalar(operator.add, last, 1), rank=x.rank)


@lowers(OpType.Histogram)
def histogram(b: Builder, p: ArgMax, x: Value) -> Value:
    bins, low, high = p.out_max_val, p.softmax_threshold, p.top_k  # It borrows ArgMax's table.
    if bins < 1 or low >= high:
        raise ValueError(f"cannot count in {bins} bins from {low} to {high}")
    return b.call(ops.histogram, x, b.anchor, bins, low, high, p.axis)
