"""Sampling a feature map at a grid of points."""

from ...format.schema import BorderMode, GridSample, OpType, SampleMode
from ...ops import warp
from ..builder import Builder
from ..registry import lowers
from ..values import Value


@lowers(OpType.GridSample)
def grid_sample(b: Builder, p: GridSample, x: Value, grid: Value, shape: Value | None = None) -> Value:
    if p.backward != (shape is not None):
        raise ValueError("its backward form, and only that, takes a shape as its third input")
    function, extra = (warp.grid_sample_gradient, [b.ints(shape)]) if shape else (warp.grid_sample, [])
    y = b.call(
        function,
        b.to_layout(x, "NCHW"),
        grid,
        *extra,
        nearest=p.mode == SampleMode.NEAREST,
        zeros=p.padding_mode == BorderMode.ZEROS,  # MNN reflects nothing: every other mode is the border.
        align_corners=p.align_corners,
        rank=x.rank,
    )
    return b.to_layout(y, x.layout)
