"""Reductions, softmax and finding extremes."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...format.schema import ArgMax, Axis, OpType, ReductionParam, ReductionType
from ...ops import ranking, sizes
from ...ops import reduction as ops
from .. import probe
from ..builder import Builder
from ..registry import lowers
from ..values import Scalar, Sym, Value

_CAFFE_NO_AXIS = 10000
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
    if axes and not any(isinstance(axis, Sym) for axis in axes):
        # MNN passes over axes that the tensor lacks, which old converters wrote.
        axes = sorted({ops.positive_axis(axis, x.rank) for axis in axes if axis < x.rank})
        if x.scalars and _stays_in_numbers(p, x):
            return _reduce_sizes(b, p, x, axes)
    elif axes is None and x.scalars and _stays_in_numbers(p, x):
        return _reduce_sizes(b, p, x, range(x.rank))
    rank = None if axes is None else x.rank - (0 if p.keep_dims else len(axes))
    return b.call(ops.reduce, x, p.operation.name.lower(), axes, p.keep_dims, probe=_probe_reduce, rank=rank)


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
    shape = _probe_reduce(x.meta, "", axes, p.keep_dims).shape
    return b.from_ints([functools.reduce(combine, column) for column in columns], shape).tagged(x.layout)


def _probe_reduce(x: Tensor, operation: str, axes: Sequence[int] | None, keep: bool) -> Tensor:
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


@lowers(OpType.ArgMax, OpType.ArgMin)
def arg_extreme(b: Builder, p: ArgMax, x: Value) -> Value:
    largest = b.op.type == OpType.ArgMax
    if x.layout != "NC4HW4":
        return b.call(ranking.arg_extreme, x, p.axis, largest, probe=_probe_arg_extreme)
    if p.top_k < 1:
        raise ValueError(f"top_k must be at least 1, got {p.top_k}")
    axis = None if p.axis == _CAFFE_NO_AXIS else p.axis
    options = {"largest": largest, "values": bool(p.out_max_val), "threshold": bool(p.softmax_threshold)}
    return b.call(ranking.caffe_arg_max, x, p.top_k, axis, **options)


def _probe_arg_extreme(x: Tensor, axis: int, largest: bool) -> Tensor:
    return probe.meta(_probe_reduce(x, "", [axis], False).shape, torch.int32)
