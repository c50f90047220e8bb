"""Resize, and Interp in all the forms that converters give it."""

import operator
from typing import Any

from ... import ops
from ...format.schema import CoordinateTransformationMode as Ctm
from ...format.schema import Interp, OpType, Resize, Usage
from ...ops.resizing.coordinates import Coordinates, Mode
from ...ops.resizing.kernels import resample_any_axes, scaled_shape
from ...support import sizes
from ..builder import Builder
from ..registry import lowers
from ..values import Sym, Value

MODES: dict[int, Mode] = {1: "nearest", 2: "bilinear", 3: "bicubic", 4: "nearest_round"}
COORDINATES: dict[Ctm, Coordinates] = {
    Ctm.AlignCorners: "align_corners",
    Ctm.HalfPixels: "half_pixel",
    Ctm.PytorchHalfPixels: "pytorch_half_pixel",
    Ctm.Asymmetric: "asymmetric",
    Ctm.TensorflowHalfPixels: "tf_half_pixel",
}


@lowers(OpType.Resize)
def resize(b: Builder, p: Resize, x: Value) -> Value:
    return b.layer(ops.Resize(p.x_scale, p.y_scale, layout=x.layout), x, rank=4)


@lowers(OpType.Interp, OpType.Interp3D)
def interp(b: Builder, p: Interp, x: Value, target: Value | None = None) -> Value:
    if p.resize_type not in MODES:
        raise ValueError(f"resizeType must be 1, 2, 3 or 4, got {p.resize_type}")
    if target is None and b.context.net.usage == Usage.INFERENCE_STATIC:
        return _explicit_steps(b, p, x, _described_shape(b))
    per_axis = target is not None and target.meta.numel() == x.rank
    by_scales = per_axis and target is not None and target.dtype.is_floating_point
    options = {"mode": MODES[p.resize_type], "coordinates": coordinates_of(p, by_scales), "layout": x.layout}
    if target is None:
        return _from_fields(b, p, x, options)
    if by_scales:
        return _from_scales(b, x, target, options)
    wanted = [b.scalar(sizes.trunc, n) if target.dtype.is_floating_point else n for n in b.numbers(target)]
    if per_axis:
        return _from_shape(b, x, wanted, options)
    if len(wanted) != 2 or x.rank != 4:
        raise ValueError(
            f"its second input needs one entry per axis, or a height and width for 4 axes; "
            f"got {len(wanted)} for {x.rank} axes"
        )
    return _to_size(b, x, wanted, options)


def coordinates_of(p: Interp, by_scales: bool) -> Coordinates:
    if p.ctm == Ctm.NotSet:
        if p.half_pixel_centers and p.resize_type != 1:
            return "half_pixel"
        return "align_corners" if p.align_corners and not by_scales else "asymmetric"
    if p.ctm not in COORDINATES:
        raise ValueError(f"MNN does not implement the coordinate mode {p.ctm.name}")
    return COORDINATES[p.ctm]


def _spatial(x: Value, depth: Any, height: Any, width: Any) -> tuple[Any, ...]:
    """The fields that apply to the spatial axes of ``x``."""
    if x.rank not in (3, 4, 5):
        raise ValueError(f"its size fields need an input with 3 to 5 axes, got {x.rank}")
    return {3: (height,), 4: (height, width), 5: (depth, height, width)}[x.rank]


def _from_fields(b: Builder, p: Interp, x: Value, options: dict[str, Any]) -> Value:
    size = _spatial(x, p.output_depth, p.output_height, p.output_width)
    scale = _spatial(x, p.depth_scale, p.height_scale, p.width_scale)
    if not all(size):
        return b.layer(ops.Interp(scale=scale, **options), x, rank=x.rank)
    if b.op.type == OpType.Interp3D and all(scale):
        return _explicit_steps(b, p, x, _per_axis(x, size))
    return _to_size(b, x, list(size), options)


def _to_size(b: Builder, x: Value, size: list[Any], options: dict[str, Any]) -> Value:
    if any(isinstance(item, Sym) for item in size):
        return b.call(ops.interp, x, size, rank=x.rank, **options)
    return b.layer(ops.Interp(tuple(size), **options), x, rank=x.rank)


def _from_shape(b: Builder, x: Value, shape: list[Any], options: dict[str, Any]) -> Value:
    if not isinstance(shape[0], Sym) and x.exact and shape[0] == x.meta.shape[0]:
        shape[0] = None  # The batch size at export. Resizing another batch to it would mix samples.
    return b.call(resample_any_axes, x, shape, [None] * x.rank, rank=x.rank, **options)


def _from_scales(b: Builder, x: Value, target: Value, options: dict[str, Any]) -> Value:
    if not target.is_static:
        shape: list[Any] = b.ints(b.call(scaled_shape, x, target))
        return b.call(resample_any_axes, x, shape, target, rank=x.rank, **options)
    scales: list[Any] = b.numbers(target)
    if any(isinstance(k, Sym) for k in scales):
        products = [b.scalar(operator.mul, n, k) for n, k in zip(b.sizes(x), scales, strict=True)]
        shape = [b.scalar(sizes.trunc, b.scalar(sizes.float32, product)) for product in products]
        return b.call(resample_any_axes, x, shape, target, rank=x.rank, **options)
    if not all(0 < k < 2**31 for k in scales):
        raise ValueError(f"its scales must be positive and finite, got {scales}")
    spatial = scales[1:-1] if x.layout == "NHWC" else scales[2:]
    if spatial and scales == [1 if k is None else k for k in _per_axis(x, spatial)]:
        return b.layer(ops.Interp(scale=tuple(spatial), keep_scale=True, **options), x, rank=x.rank)
    return b.call(resample_any_axes, x, [None] * x.rank, scales, rank=x.rank, **options)


def _per_axis(x: Value, spatial: Any) -> list[Any]:
    return [None, *spatial, None] if x.layout == "NHWC" else [None, None, *spatial]


def _explicit_steps(b: Builder, p: Interp, x: Value, shape: list[Any]) -> Value:
    """The form that MNN's kernels take, in which the scale fields are steps in the input."""
    axes = (p.depth_scale, p.depth_offset), (p.height_scale, p.height_offset), (p.width_scale, p.width_offset)
    steps = _per_axis(x, _spatial(x, *axes))
    shape = [None if step is None else size for size, step in zip(shape, steps, strict=True)]
    return b.call(resample_any_axes, x, shape, steps, MODES[p.resize_type], "asymmetric", x.layout)


def _described_shape(b: Builder) -> list[int]:
    for described in b.context.net.extra_tensor_describe:
        if described.index in b.op.output_indexes and described.blob is not None:
            return list(described.blob.dims)
    raise ValueError("the static model does not describe its output's shape")
