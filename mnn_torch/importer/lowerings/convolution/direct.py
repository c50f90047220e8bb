"""Convolutions, including the 1x1 ones that the converter makes of fully connected layers."""

import math

import numpy as np
import torch
from torch import Tensor, fx, nn

from ....format.schema import (
    Convolution2D,
    Convolution2DCommon,
    Convolution3D,
    Convolution3DCommon,
    OpType,
    PadMode,
)
from ....format.weights import conv_weight
from ....graph.traits import Trait, has
from ....ops import convolution as ops
from ....ops.layout import convert_tensor
from ... import probe, windows
from ...blanks import blank
from ...builder import Builder
from ...registry import lowers
from ...values import Stored, Sym, Value
from ...windows import Geometry, Ints
from ..matrices import linear

AnyConvolution = Convolution2D | Convolution3D
Common = Convolution2DCommon | Convolution3DCommon


@lowers(OpType.Convolution, OpType.ConvolutionDepthwise)
def convolution(
    b: Builder, p: Convolution2D, x: Value, weight: Value | None = None, bias: Value | None = None
) -> Value:
    return convolve(b, p, x, weight, bias)


@lowers(OpType.Convolution3D)
def convolution_3d(b: Builder, p: Convolution3D, x: Value) -> Value:
    return convolve(b, p, x)


def convolve(
    b: Builder,
    p: AnyConvolution,
    x: Value,
    weight: Value | None = None,
    bias: Value | None = None,
    *,
    allow_linear: bool = True,
) -> Value:
    """A convolution and its fused activation. ``allow_linear`` makes a fully connected one ``nn.Linear``."""
    c = common_of(p)
    window = windows.geometry_of(c)
    image = windows.as_image(b, x, len(window.kernel))
    groups = groups_of(b, c, image)
    if weight is not None:
        y = _convolve_with(b, c, window, groups, image, weight, bias)
        return windows.like_input(b, windows.activate(b, c, y), x)

    weights = stored_weights(b, p, window, groups, image)
    rows = _as_rows(b, image) if allow_linear and groups == 1 and _is_pointwise(window) else None
    if rows is not None:
        weights["weight"] = Stored("weight", weights["weight"].values[:, :, 0, 0])
        y = windows.activate(b, c, linear(b, scale_input(b, p, rows), weights))
        return windows.like_input(b, b.call(ops.as_pixels, y), x)

    image, padding = windows.pad_input(b, scale_input(b, p, image), window)
    channels = weights["weight"].values.shape[1] * groups
    kind = nn.Conv2d if len(padding) == 2 else nn.Conv3d
    settings = window.kernel, window.stride, padding, window.dilation, groups, "bias" in weights
    module = blank(kind, channels, c.output_count, *settings)
    shape = windows.probe_convolution(window, padding, channels, c.output_count)
    y = b.layer(module, image, weights=weights, probe=shape)
    return windows.like_input(b, windows.activate(b, c, y), x)


def common_of(p: AnyConvolution) -> Common:
    if p.common is None:
        raise ValueError("it has no table of sizes")
    return p.common


def groups_of(b: Builder, c: Common, image: Value) -> int:
    """The number of groups. ``input_count`` plays no part: files hold the total, one group's or 0."""
    if has(b.op.type, Trait.DEPTHWISE):
        channels = image.meta.shape[1]
        multiplies = channels == c.group > 0 and c.output_count % channels == 0
        return channels if multiplies or not c.output_count else c.output_count
    if c.group < 1 or c.output_count % c.group:
        raise ValueError(f"{c.output_count} output channels do not split into {c.group} groups")
    return c.group


def stored_weights(
    b: Builder, p: AnyConvolution, window: Geometry, groups: int, image: Value, transposed: bool = False
) -> dict[str, Stored]:
    """The layer's ``weight`` and ``bias``, shaped for torch, or random ones if the file has none."""
    outputs = common_of(p).output_count
    windows.check_positive(output_count=[outputs])
    weight, bias = conv_weight(p) if isinstance(p, Convolution2D) else np.asarray(p.weight), p.bias
    taps = math.prod(window.kernel)
    if not weight.size:
        fan_in = max(image.meta.shape[1] // groups, 1) * taps
        bound = math.sqrt(3 / fan_in)
        weight = b.random_weights([outputs * fan_in], -bound, bound)
        bias = bias if len(bias) else b.random_weights([outputs], -0.1, 0.1)
    if weight.size % (outputs * taps):
        raise ValueError(f"{weight.size:,} weights do not fit {outputs} filters of {list(window.kernel)}")
    if len(bias) not in (0, outputs):
        raise ValueError(f"{outputs} output channels need as many biases, got {len(bias)}")
    leading = (-1, outputs // groups) if transposed else (outputs, -1)
    weights = {"weight": Stored("weight", weight.reshape(*leading, *window.kernel))}
    return weights | {"bias": Stored("bias", bias)} if len(bias) else weights


def scale_input(b: Builder, p: AnyConvolution, x: Value) -> Value:
    """The input as a layer with ``has_scale_int`` sees it. Only plain convolutions read that field."""
    quan = p.quan_parameter if isinstance(p, Convolution2D) else None
    if quan is None or not quan.has_scale_int or b.op.type != OpType.Convolution:
        return x
    settings = quan.quant_scale, quan.a_min, quan.a_max_or_bits
    return b.call(ops.quantize_input, x, *settings, probe=probe.unchanged)


def given_bias(b: Builder, bias: Value | None) -> Value | None:
    """A bias that is an input of the op, as a vector."""
    if bias is None:
        return None
    return b.as_weight(bias) if bias.rank == 1 else b.call(torch.flatten, b.as_weight(bias))


def _convolve_with(
    b: Builder, c: Common, window: Geometry, groups: int, image: Value, weight: Value, bias: Value | None
) -> Value:
    weight = b.as_weight(weight)
    if c.output_count:
        dims = [c.output_count, -1, *window.kernel]
        fits = weight.rank == 4 and [len(weight.meta), -1, *weight.meta.shape[2:]] == dims
        weight = weight if fits else b.call(torch.reshape, weight, dims)
    elif window.mode == PadMode.SAME:  # The fields hold no sizes: the weight alone gives the kernel's.
        spans = [b.scalar(ops.span, k, d) for k, d in zip(b.sizes(weight)[2:], window.dilation, strict=True)]
        image = b.call(ops.pad_same, image, spans, window.stride)
        window = window._replace(before=(0, 0), after=(0, 0), mode=PadMode.CAFFE)
    image, padding = windows.pad_input(b, image, window)

    def shape(x: Tensor, w: Tensor, bias: Tensor | None, *_: Ints | int) -> Tensor:
        if bias is not None and bias.shape != w.shape[:1]:
            raise ValueError(f"{w.shape[0]} output channels need as many biases, got {bias.numel()}")
        actual = window._replace(kernel=tuple(w.shape[2:]))
        return windows.probe_convolution(actual, padding, w.shape[1] * groups, w.shape[0])(x)

    settings = window.stride, padding, window.dilation, groups
    return b.call(torch.conv2d, image, weight, given_bias(b, bias), *settings, probe=shape)


def _is_pointwise(window: Geometry) -> bool:
    return window.kernel == (1, 1) and (window.mode == PadMode.SAME or not any(window.before + window.after))


def _as_rows(b: Builder, image: Value) -> Value | None:
    """``image`` as a matrix, if it was reshaped to one pixel whatever the model's input sizes."""
    node, channels_last = image.node, False
    while node is not None and node.target is convert_tensor:
        node, channels_last = node.all_input_nodes[0], not channels_last
    if node is None or node.target is not torch.reshape:
        return None
    source, dims = node.args
    assert isinstance(source, fx.Node)
    assert isinstance(dims, list | tuple)
    if list(dims[1:3] if channels_last else dims[2:]) != [1, 1]:
        return None
    kept = dims[0], dims[3 if channels_last else 1]
    sizes = [
        Sym(size, size.meta["example"], image.exact) if isinstance(size, fx.Node) else size for size in kept
    ]
    flat = Value(source.meta["example"], "NCHW", source, exact=image.exact)
    return b.call(torch.reshape, flat, sizes, rank=2)
