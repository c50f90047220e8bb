"""Ops on sliding patches: Im2Col, Col2Im, Dilation2D and the filters' gradient that MNN's trainer writes."""

import math

from ....format.schema import Convolution2D, OpType
from ....format.weights import conv_weight
from ....ops.convolution import patches as ops
from ... import windows
from ...builder import Builder
from ...registry import lowers
from ...values import Stored, Value
from .direct import common_of

_LOWEST_HALF = -65504.0


@lowers(OpType.Im2Col)
def im2col(b: Builder, p: Convolution2D, x: Value) -> Value:
    window = windows.geometry_of(common_of(p))
    image, padding = windows.pad_input(b, windows.as_image(b, x), window)
    return b.call(ops.im2col, image, *window[:3], padding, rank=2).tagged("NCHW")


@lowers(OpType.Col2Im)
def col2im(b: Builder, p: Convolution2D, x: Value, size: Value) -> Value:
    window, sizes = windows.geometry_of(common_of(p)), b.ints(size)
    if len(sizes) != 2 or x.rank not in (2, 3):
        raise ValueError(f"expected two sizes and columns of rank 2 or 3, got {len(sizes)} and rank {x.rank}")
    return b.call(ops.col2im, x, sizes, *window[:5], rank=4)


@lowers(OpType.Dilation2D)
def dilation2d(b: Builder, p: Convolution2D, x: Value) -> Value:
    c = common_of(p)
    window = windows.geometry_of(c)
    windows.check_positive(output_count=[c.output_count])
    shape = c.output_count, *window.kernel
    weight = conv_weight(p, math.prod(shape))
    weight = weight.reshape(shape) if weight.size else b.random_weights(shape, -0.1, 0.1)
    image, padding = windows.pad_input(b, windows.as_image(b, x), window, _LOWEST_HALF)
    sizes = windows.probe_convolution(window, padding, c.output_count, c.output_count)
    args = image, b.parameter(Stored("weight", weight)), window.stride, window.dilation
    return windows.like_input(b, b.call(ops.dilation2d, *args, probe=lambda x, *_: sizes(x)), x)


@lowers(OpType.Conv2DBackPropFilter)
def filter_gradient(b: Builder, p: Convolution2D, x: Value, gradient: Value) -> Value:
    c = common_of(p)
    window = windows.geometry_of(c)
    windows.check_positive(group=[c.group])
    image, padding = windows.pad_input(b, windows.as_image(b, x), window)
    args = image, windows.as_image(b, gradient), *window[:3], padding, c.group
    return b.call(ops.filter_gradient, *args, rank=4)
