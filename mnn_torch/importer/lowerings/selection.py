"""Picking, numbering and reordering elements."""

import torch
from torch import Tensor

from ...format.schema import OneHotParam, OpType, ReverseSequenceParam
from ...ops import selection as ops
from ...ops.reduction import positive_axis
from .. import probe
from ..builder import Builder
from ..registry import lowers
from ..values import Value


@lowers(OpType.Where)
def where(b: Builder, p: object, x: Value) -> Value:
    return b.call_dynamic(ops.where, x, like=probe.meta([1, x.rank], torch.int32))


@lowers(OpType.Unique)
def unique(b: Builder, p: object, x: Value) -> tuple[Value, ...]:
    like = probe.meta([1], x.dtype), *(probe.meta([n], torch.int32) for n in (1, x.meta.numel(), 1))
    values, first, inverse, counts = b.call_dynamic(ops.unique, x, like=like)
    return (values, inverse) if len(b.op.output_indexes) <= 2 else (values, first, inverse, counts)


@lowers(OpType.SetDiff1D)
def set_difference(b: Builder, p: object, x: Value, unwanted: Value) -> Value:
    return b.call_dynamic(ops.set_difference, x, unwanted, like=probe.meta([1], x.dtype))


@lowers(OpType.OneHot)
def one_hot(b: Builder, p: OneHotParam, indices: Value, depth: Value, on: Value, off: Value) -> Value:
    return b.call(ops.one_hot, indices, b.ints(depth)[0], on, off, p.axis, probe=_probe_one_hot)


def _probe_one_hot(indices: Tensor, depth: int, on: Tensor, off: Tensor, axis: int) -> Tensor:
    axis = positive_axis(axis, indices.ndim + 1)
    return probe.meta([*indices.shape[:axis], depth, *indices.shape[axis:]], on.dtype)


@lowers(OpType.UnravelIndex)
def unravel_index(b: Builder, p: object, indices: Value, shape: Value) -> Value:
    dims = b.ints(shape)
    if not dims or 0 in dims:
        raise ValueError("a shape without elements has no positions")
    return b.call(ops.unravel_index, indices, dims)


@lowers(OpType.Reverse)
def reverse(b: Builder, p: object, x: Value, axes: Value) -> Value:
    # MNN reads only the first axis of the list.
    return b.move(torch.flip, x, b.ints(axes)[:1], rank=x.rank)


@lowers(OpType.ReverseSequence)
def reverse_sequence(b: Builder, p: ReverseSequenceParam, x: Value, lengths: Value) -> Value:
    return b.call(ops.reverse_sequence, x, lengths, p.batch_dim, p.seq_dim, rank=x.rank)
