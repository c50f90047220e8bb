"""Finding the largest and smallest elements."""

import torch
from torch import Tensor

from ...format.schema import ArgMax, OpType, TopKV2
from ...ops import ranking
from .. import probe
from ..builder import Builder
from ..registry import lowers
from ..values import Value
from .indexing import first_int
from .reduction import probe_reduce

_CAFFE_NO_AXIS = 10000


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
    return probe.meta(probe_reduce(x, "", [axis], False).shape, torch.int32)


@lowers(OpType.TopKV2)
def top_k(b: Builder, p: object, x: Value, k: Value, axis: Value | None = None) -> tuple[Value, Value]:
    largest = p.largest if isinstance(p, TopKV2) else True
    args = x, b.ints(k)[0], first_int(b, axis, -1), largest
    values, positions = b.call_many(ranking.top_k, *args, probe=_probe_top_k if x.exact else _probe_any_k)
    return values, positions.tagged(k.layout)


def _probe_top_k(x: Tensor, k: int, axis: int, largest: bool) -> tuple[Tensor, Tensor]:
    if x.ndim and k > x.shape[min(axis, x.ndim - 1)] and k > 1:
        raise ValueError(f"cannot take the best {k} on axis {axis} of shape {list(x.shape)}")
    return _probe_any_k(x, k, axis, largest)


def _probe_any_k(x: Tensor, k: int, axis: int, largest: bool) -> tuple[Tensor, Tensor]:
    shape = list(x.shape)
    shape[min(axis, x.ndim - 1)] = k  # An axis that is not known yet stands in as 1, which a vector lacks.
    return probe.meta(shape, x.dtype), probe.meta(shape, torch.int32)
