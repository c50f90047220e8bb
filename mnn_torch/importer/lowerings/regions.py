"""Ops that sample a feature map in boxes."""

from collections.abc import Callable
from typing import Any

from ...format.schema import (
    CropAndResize,
    CropAndResizeMethod,
    OpType,
    PoolType,
    RoiParameters,
)
from ...ops import regions
from ..builder import Builder
from ..registry import lowers
from ..values import Value

_MAX_BINS = 4096


@lowers(OpType.ROIPooling)
def roi_pool(b: Builder, p: RoiParameters, x: Value, rois: Value, gradient: Value | None = None) -> Value:
    function = regions.roi_pool_gradient if p.output_grad else regions.roi_pool
    return _pool(b, p, function, gradient, x, [rois])


@lowers(OpType.ROIAlign)
def roi_align(
    b: Builder,
    p: RoiParameters,
    x: Value,
    rois: Value,
    images: Value | None = None,
    gradient: Value | None = None,
) -> Value:
    function = regions.roi_align_gradient if p.output_grad else regions.roi_align
    options = {"samples": p.sampling_ratio, "aligned": p.aligned, "maximum": p.pool_type == PoolType.MAXPOOL}
    return _pool(b, p, function, gradient, x, [rois, images], **options)


def _pool(
    b: Builder,
    p: RoiParameters,
    function: Callable[..., Any],
    gradient: Value | None,
    x: Value,
    boxes: list[Value | None],
    **options: Any,
) -> Value:
    size = (p.pooled_height, p.pooled_width)
    if not all(0 < side <= _MAX_BINS for side in size):
        raise ValueError(f"expected 1 to {_MAX_BINS} bins a side, got {size}")
    if p.output_grad != (gradient is not None):
        raise ValueError("its backward form, and only that, takes a gradient as its last input")
    if x.rank != 4:
        raise ValueError(f"expected an image of rank 4, got rank {x.rank}")
    for item in filter(None, boxes):
        b.freeze(item)
    maps = [b.to_layout(item, "NCHW") for item in (gradient, x) if item]

    def shape(*args: Any, **settings: Any) -> Any:
        # Each row of samples is a step in Python, and their number does not change the shape.
        fewer = {"samples": 1} if 1 < settings.get("samples", 0) <= regions.MAX_SAMPLES else {}
        return function(*args, **settings | fewer)

    y = b.call(function, *maps, *boxes, size=size, scale=p.spatial_scale, rank=4, probe=shape, **options)
    return b.to_layout(y, x.layout)


@lowers(OpType.CropAndResize)
def crop_and_resize(
    b: Builder, p: CropAndResize, x: Value, boxes: Value, images: Value, size: Value
) -> Value:
    height, width = b.ints(size)
    b.freeze(boxes)
    options = {"nearest": p.method == CropAndResizeMethod.NEAREST, "fill": p.extrapolation_value}
    return b.call(regions.crop_and_resize, x, boxes, images, (height, width), rank=4, **options)
