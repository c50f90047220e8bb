"""Reading shapes, changing them, and making tensors from them."""

import functools
import operator
from collections.abc import Callable

import torch

from ....format.schema import (
    Axis,
    DataFormat,
    ExpandDims,
    Flatten,
    OpType,
    PackParam,
    Permute,
    QuantizedReshape,
    Reshape,
    ShapeParam,
    SqueezeParam,
)
from ....ops import movement as ops
from ... import probe
from ...builder import Builder
from ...registry import lowers
from ...specs import layout_of
from ...values import Scalar, Sym, Value


@lowers(OpType.Identity)
def identity(b: Builder, p: object, first: Value, *rest: Value) -> tuple[Value, ...]:
    return first, *rest


@lowers(OpType.Shape)
def shape(b: Builder, p: object, x: Value) -> Value:
    layout = layout_of(b.op.default_dimention_format)
    start, end = (
        (p.start if p.has_start else None, p.end if p.has_end else None)
        if isinstance(p, ShapeParam)
        else (None, None)
    )
    channels_last = x.layout == "NC4HW4" and layout == "NHWC"
    if x.has_open_rank and not channels_last:
        # The result stays marked as a guess, since its length is one.
        return b.call(ops.shape_of, x, start, end).tagged(layout)
    dims = b.sizes(x)
    if channels_last:
        batch, channels, height, width, *_ = *dims, 1, 1, 1, 1
        dims = [batch, height, width, channels]
    return b.from_ints(dims[start:end]).tagged(layout)


@lowers(OpType.Rank, OpType.Size)
def count(b: Builder, p: object, x: Value) -> Value:
    layout, axes = layout_of(b.op.default_dimention_format), b.op.type == OpType.Rank
    if x.has_open_rank:
        return b.call(ops.count_of, x, axes, rank=0).tagged(layout)
    return b.from_ints([x.rank if axes else product(b, b.sizes(x))], ()).tagged(layout)


def _with_open_shape(b: Builder, function: Callable[..., torch.Tensor], x: Value, target: Value) -> Value:
    """``function(x, shape)`` for a shape whose length is only known when the model runs."""
    ones = [1] * target.meta.numel()
    dims = b.emit("call_method", "tolist", (b.call(torch.flatten, target),), {}, lambda _: ones, ones)
    return b.with_guessed_rank(b.call(function, x, Sym(dims, ones, exact=False), rank=len(ones)))  # type: ignore[arg-type]


def product(b: Builder, factors: list[Scalar]) -> Scalar:
    return functools.reduce(functools.partial(b.scalar, operator.mul), factors) if factors else 1


@lowers(OpType.Reshape, OpType.QuantizedReshape)
def reshape(b: Builder, p: Reshape | QuantizedReshape | None, x: Value, target: Value | None = None) -> Value:
    if target is None and p is None:
        raise ValueError("it has no shape, neither stored nor as an input")
    through_nhwc = x.layout == "NC4HW4" and (p is None or getattr(p, "dim_type", None) == DataFormat.NHWC)
    if target and target.has_open_rank and not through_nhwc:
        function = torch.reshape if target.layout == "NHWC" else ops.reshape_keeping_zeros
        return _with_open_shape(b, function, x, target)
    dims = b.ints(target) if target else list(p.dims if p else ())
    if through_nhwc and target and len(dims) > 2:
        dims = [dims[0], dims[-1], *dims[1:-1]]
    # A shape that is tagged NHWC comes from TensorFlow, where 0 means 0.
    if target is None or target.layout != "NHWC":
        from_data = any(isinstance(size, Sym) and not size.exact for size in dims)
        if (from_data or (x.has_open_rank and 0 in dims)) and not through_nhwc:
            return b.call(ops.reshape_keeping_zeros, x, dims, rank=len(dims))
        dims = [b.sizes(x)[axis] if size == 0 and axis < x.rank else size for axis, size in enumerate(dims)]
    if not through_nhwc:
        return b.move(torch.reshape, x, dims, rank=len(dims))
    dims = [dims[0], *dims[2:], dims[1]] if len(dims) > 2 else dims
    return b.to_layout(b.move(torch.reshape, b.to_layout(x, "NHWC"), dims, rank=len(dims)), "NC4HW4")


@lowers(OpType.Flatten)
def flatten(b: Builder, p: Flatten, x: Value) -> Value:
    if p.end_axis == 0:
        return b.move(ops.flatten_to_matrix, x, p.axis, rank=2)
    return b.move(torch.flatten, x, p.axis, p.end_axis)


@lowers(OpType.Squeeze)
def squeeze(b: Builder, p: SqueezeParam | None, x: Value, axes: Value | None = None) -> Value:
    if dims := _axes(b, p, axes):
        return b.move(ops.squeeze, x, dims, rank=None if x.guard else x.rank - len(dims))
    # Which axes go depends on the sizes of each call.
    return b.with_guessed_rank(b.move(torch.squeeze, x))


@lowers(OpType.Unsqueeze)
def unsqueeze(b: Builder, p: SqueezeParam | None, x: Value, axes: Value | None = None) -> Value:
    return _unsqueeze(b, x, _axes(b, p, axes))


@lowers(OpType.ExpandDims)
def expand_dims(b: Builder, p: ExpandDims | None, x: Value, axis: Value | None = None) -> Value:
    return _unsqueeze(b, x, b.ints(axis)[:1] if axis else [p.axis if p else 0])


def _axes(b: Builder, p: SqueezeParam | None, axes: Value | None) -> list[Scalar]:
    return list(p.squeeze_dims) if p and p.squeeze_dims else b.ints(axes) if axes else []


def _unsqueeze(b: Builder, x: Value, axes: list[Scalar]) -> Value:
    return b.move(ops.unsqueeze, x, axes, rank=None if x.guard else x.rank + len(axes))


@lowers(OpType.Permute)
def permute(b: Builder, p: Permute, x: Value) -> Value:
    return b.move(torch.permute, x, p.dims) if p.dims else b.move(ops.reverse_axes, x)


@lowers(OpType.Transpose)
def transpose(b: Builder, p: object, x: Value, order: Value) -> Value:
    axes = b.ints(order)
    return b.move(torch.permute, x, axes, rank=len(axes))


@lowers(OpType.Concat)
def concat(b: Builder, p: Axis | None, first: Value, *rest: Value) -> Value:
    inputs = [first, *(_at_rank_of(b, x, first) for x in rest)]
    return b.move(torch.cat, inputs, p.axis if p else 0, probe=probe.concatenation) if rest else first


def _at_rank_of(b: Builder, x: Value, first: Value) -> Value:
    """MNN compares only the axes that an input has, so trailing axes of size 1 may be missing."""
    if x.guard or first.guard or x.rank >= first.rank or x.meta.shape == (0,):
        return x
    return _unsqueeze(b, x, list(range(x.rank, first.rank)))


@lowers(OpType.Pack)
def pack(b: Builder, p: PackParam, first: Value, *rest: Value) -> Value:
    inputs = [first, *rest]
    if all(x.is_static and x.meta.numel() == 1 for x in inputs):
        # TensorFlow graphs mix scalars with vectors of one size here, which MNN lets pass.
        inputs = [b.move(torch.reshape, x, first.meta.shape) if x.rank != first.rank else x for x in inputs]
    return b.move(torch.stack, inputs, p.axis)


@lowers(OpType.Tile)
def tile(b: Builder, p: object, x: Value, multiples: Value) -> Value:
    return b.move(torch.tile, x, b.ints(multiples))


@lowers(OpType.BroadcastTo)
def broadcast_to(b: Builder, p: object, x: Value, target: Value) -> Value:
    from_the_front = isinstance(p, Axis) and p.axis
    if target.has_open_rank and not from_the_front:
        return _with_open_shape(b, ops.expand, x, target)
    dims = b.ints(target)
    if from_the_front:
        # TensorFlow's Select lines a vector up with the first axis instead of the last.
        x = _unsqueeze(b, x, list(range(x.rank, len(dims))))
    return b.move(ops.expand, x, dims, rank=None if x.guard else max(x.rank, len(dims)))


@lowers(OpType.Fill)
def fill(b: Builder, p: object, target: Value, value: Value) -> Value:
    if target.has_open_rank:
        return _with_open_shape(b, ops.fill, value, target)
    dims = b.ints(target)
    return b.move(ops.fill, value, dims, rank=len(dims))


@lowers(OpType.Range)
def range_(b: Builder, p: object, start: Value, limit: Value, delta: Value) -> Value:
    bounds = [b.numbers(x)[0] for x in (start, limit, delta)]
    return b.call(ops.arange, b.anchor, *bounds, start.dtype.is_floating_point).tagged(start.layout)
