"""Cutting tensors into pieces."""

import itertools
import operator
from typing import Any

from ....format.schema import Axis, NetSource, OpType, Slice, StridedSliceParam
from ....ops import movement as ops
from ...builder import Builder
from ...registry import lowers
from ...values import Scalar, Value

_FROM_ONNX = 1
_OPEN_END = 2**30  # What the converter narrows ONNX's "to the end" to.


@lowers(OpType.Slice)
def split(b: Builder, p: Slice, x: Value, lengths: Value | None = None) -> tuple[Value, ...]:
    count, points = len(b.op.output_indexes), p.slice_points
    pieces: list[Scalar]
    if p.source_type == NetSource.CAFFE and points:
        pieces = [*(end - start for start, end in itertools.pairwise((0, *points))), -1]
    elif lengths or len(points) > 1:
        pieces = b.ints(lengths) if lengths else list(points)
    elif p.source_type == NetSource.TORCH and points:
        pieces = [points[0]] * count
    else:
        parts = points[0] if p.source_type == NetSource.TENSORFLOW and points else count
        return b.move(ops.split_evenly, x, parts, p.axis, count, many=True)
    return b.move(ops.split, x, pieces, p.axis, count, many=True)


@lowers(OpType.Unpack)
def unpack(b: Builder, p: Axis, x: Value) -> tuple[Value, ...]:
    return b.move(
        ops.unpack, x, p.axis, len(b.op.output_indexes), many=True, rank=None if x.guard else x.rank - 1
    )


@lowers(OpType.SliceTf)
def slice_tf(b: Builder, p: object, x: Value, begin: Value, size: Value) -> Value:
    starts = b.ints(begin)
    return b.move(ops.crop_box, x, starts, b.ints(size), rank=len(starts))


@lowers(OpType.StridedSlice)
def strided_slice(
    b: Builder, p: StridedSliceParam, x: Value, begin: Value, end: Value, *rest: Value
) -> Value:
    starts, stops = b.ints(begin), b.ints(end)
    ones: list[Scalar] = [1] * len(starts)
    if p.from_type == _FROM_ONNX:
        axes = b.ints(rest[0]) if rest else list(range(len(starts)))
        steps = b.ints(rest[1]) if len(rest) > 1 else ones
        slices = [_slice(*bounds) for bounds in zip(starts, stops, steps, strict=False)]
        if x.has_open_rank or not all(isinstance(axis, int) for axis in axes):
            return b.move(ops.slice_axes, x, axes[: len(slices)], slices[: len(axes)])
        key: list[Any] = [_slice(None, None, 1)] * x.rank
        for axis, item in zip(axes, slices, strict=False):
            key[operator.index(axis)] = item  # type: ignore[arg-type]
        rank: int | None = x.rank
    else:
        key = _masked_key(p, starts, stops, b.ints(rest[0]) if rest else ones)
        if len(rest) > 1:
            return b.move(ops.assign, x, key, rest[1])
        added = sum(1 if item is None else -isinstance(item, Scalar) for item in key)
        rank = None if x.guard else x.rank + added
    if all(isinstance(item.step, int) and item.step > 0 for item in key if isinstance(item, slice)):
        return b.move(operator.getitem, x, tuple(key), rank=rank)
    return b.move(ops.index, x, key, rank=rank)


def _masked_key(
    p: StridedSliceParam, starts: list[Scalar], stops: list[Scalar], steps: list[Scalar]
) -> list[Any]:
    """TensorFlow's five masks as a NumPy index."""
    key: list[Any] = []
    for position, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=False)):
        bit = 1 << position
        if p.ellipsis_mask & bit:
            key.append(...)
        elif p.new_axis_mask & bit:
            key.append(None)
        elif p.shrink_axis_mask & bit:
            key.append(0 if p.begin_mask & bit else start)
        else:
            key.append(
                _slice(None if p.begin_mask & bit else start, None if p.end_mask & bit else stop, step)
            )
    return key


def _slice(start: Scalar | None, stop: Scalar | None, step: Scalar) -> slice:
    """A slice whose open ends are None, so that they put no bound on an exported size."""
    if isinstance(step, int):
        start = None if start == 0 and step > 0 else start
        stop = None if isinstance(stop, int) and stop * step >= _OPEN_END * abs(step) else stop
    return slice(start, stop, step)
