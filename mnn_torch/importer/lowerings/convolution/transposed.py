"""Transposed convolutions."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ....format.schema import Convolution2D, Convolution3D, OpType, PadMode
from ....ops import convolution as ops
from ....ops.padding import pad
from ... import probe, windows
from ...blanks import blank
from ...builder import Builder
from ...registry import lowers
from ...values import Scalar, Sym, Value
from ...windows import Geometry, Ints
from .direct import AnyConvolution, Common, common_of, given_bias, groups_of, stored_weights

Margins = list[tuple[Scalar, Scalar]]
"""For each spatial axis, what is cut from the start and the end of the full result."""


@lowers(OpType.Deconvolution, OpType.DeconvolutionDepthwise)
def deconvolution(b: Builder, p: Convolution2D, x: Value, *rest: Value) -> Value:
    operands, wanted = list(rest), None
    if common_of(p).has_output_shape:
        wanted = b.ints(operands.pop())[1:3] if operands else []
        if len(wanted) != 2:
            raise ValueError("its last input must be the output's shape, as (N, H, W, C)")
        if not all(isinstance(size, Sym) or size > 0 for size in wanted):
            wanted = None
    if len(operands) > 2:
        raise ValueError(f"this op type does not take {len(rest) + 1} inputs")
    return deconvolve(b, p, x, *operands, wanted=wanted)


@lowers(OpType.ConvTranspose3D)
def deconvolution_3d(b: Builder, p: Convolution3D, x: Value, unused_shape: Value | None = None) -> Value:
    return deconvolve(b, p, x)


def deconvolve(
    b: Builder,
    p: AnyConvolution,
    x: Value,
    weight: Value | None = None,
    bias: Value | None = None,
    *,
    wanted: Sequence[Scalar] | None = None,
) -> Value:
    """A transposed convolution and its fused activation. ``wanted`` overrides the result's spatial sizes."""
    c = common_of(p)
    window = windows.geometry_of(c)
    windows.check_positive(output_count=[c.output_count])
    image = windows.as_image(b, x, len(window.kernel))
    groups = groups_of(b, c, image)
    margins = _margins(c, window) if wanted is None else _margins_to(b, window, image, wanted)
    padding, extra, margins = _split(margins, window.stride)
    # Zeros around the input, rather than around the result, give the bias to the positions they add.
    image = _pad(b, image, ops.extension, margins, window.stride)
    shape = _probe(window, padding, extra, c.output_count)
    if weight is None:
        weights = stored_weights(b, p, window, groups, image, transposed=True)
        channels = len(weights["weight"].values)
        kind = nn.ConvTranspose2d if len(padding) == 2 else nn.ConvTranspose3d
        settings = window.kernel, window.stride, padding, extra, groups, "bias" in weights, window.dilation
        module = blank(kind, channels, c.output_count, *settings)
        y = b.layer(module, image, weights=weights, probe=lambda x: shape(x, channels))
    else:
        weight = b.call(torch.reshape, b.as_weight(weight), [-1, c.output_count // groups, *window.kernel])
        args = image, weight, given_bias(b, bias), window.stride, padding, extra, groups, window.dilation
        y = b.call(torch.conv_transpose2d, *args, probe=lambda x, w, *_: shape(x, len(w)))
    y = _pad(b, y, ops.trim, margins, window.stride)
    return windows.like_input(b, windows.activate(b, c, y), x)


def _margins(c: Common, window: Geometry) -> Margins:
    if window.mode == PadMode.SAME:
        before = [ops.centring_margin(1, k, s, s) for k, s in zip(window.kernel, window.stride, strict=True)]
        axes = zip(window.spans, window.stride, before, strict=True)
        return [(first, span - stride - first) for span, stride, first in axes]
    extra = c.out_pads or (0,) * len(window.kernel)
    if len(extra) < len(window.kernel):
        raise ValueError(f"out_pads needs {len(window.kernel)} amounts, got {len(extra)}")
    return [
        (first, last - more) for first, last, more in zip(window.before, window.after, extra, strict=False)
    ]


def _margins_to(b: Builder, window: Geometry, image: Value, wanted: Sequence[Scalar]) -> Margins:
    margins: Margins = []
    for axis, size in enumerate(b.sizes(image)[2:]):
        stride = window.stride[axis]
        before: Scalar = window.before[axis]
        if window.mode == PadMode.SAME:
            before = b.scalar(ops.centring_margin, size, window.kernel[axis], stride, wanted[axis])
        margins.append(
            (before, b.scalar(ops.trailing_margin, size, window.spans[axis], stride, before, wanted[axis]))
        )
    return margins


def _split(margins: Margins, strides: Ints) -> tuple[Ints, Ints, Margins]:
    """Torch's ``padding`` and ``output_padding``, and the margins that those two leave."""
    padding, extra, left = [], [], []
    for (before, after), stride in zip(margins, strides, strict=True):
        amount = more = 0
        if isinstance(before, int) and isinstance(after, int):
            if before >= 0 and 0 <= before - after < stride:
                amount, more = before, before - after
            before, after = before - amount, after - amount + more
        padding.append(amount)
        extra.append(more)
        left.append((before, after))
    return tuple(padding), tuple(extra), left


def _pad(b: Builder, x: Value, amount: Callable[[int, int], int], margins: Margins, strides: Ints) -> Value:
    pads = [b.scalar(amount, margin, s) for pair, s in zip(margins, strides, strict=True) for margin in pair]
    return b.call(pad, x, [0, 0, 0, 0, *pads], "constant", 0.0, probe=windows.probe_pad) if any(pads) else x


def _probe(window: Geometry, padding: Ints, extra: Ints, outputs: int) -> probe.Probe:
    def resize(i: int, size: int) -> int:
        return (size - 1) * window.stride[i] + window.spans[i] - 2 * padding[i] + extra[i]

    def run(x: Tensor, channels: int) -> Tensor:
        return windows.probe_layer(channels, outputs, resize)(x)

    return run
