"""From a layer's fields to where its windows lie, for every kind of convolution and pooling."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..format.schema import (
    AvgPoolCountType,
    Convolution2DCommon,
    Convolution3DCommon,
    PadMode,
    Pool,
    Pool3D,
    PoolPadType,
)
from ..ops import convolution as ops
from ..ops.padding import pad
from ..ops.pooling import PoolAxis, Rounding
from . import limits, probe
from .builder import Builder
from .values import Value

Ints = tuple[int, ...]


class Geometry(NamedTuple):
    """A convolution's geometry, with an entry per spatial axis."""

    kernel: Ints
    stride: Ints
    dilation: Ints
    before: Ints
    after: Ints
    mode: PadMode

    @property
    def spans(self) -> Ints:
        """The kernel's extent once dilated."""
        return tuple(map(ops.span, self.kernel, self.dilation))


def geometry_of(c: Convolution2DCommon | Convolution3DCommon) -> Geometry:
    """The checked geometry of a convolution or deconvolution."""
    if isinstance(c, Convolution2DCommon):
        if 0 < len(c.pads) < 4 and (c.pad_mode == PadMode.CAFFE or len(c.pads) < 2):
            raise ValueError(f"pads needs four amounts, got {len(c.pads)}")
        pads = (tuple(c.pads) * 2)[:4] or (c.pad_y, c.pad_x) * 2
        steps = (c.kernel_y, c.kernel_x), (c.stride_y, c.stride_x), (c.dilate_y, c.dilate_x)
        window = Geometry(*steps, pads[:2], pads[2:], c.pad_mode)
    else:
        pads = (tuple(c.pads) * 2)[:6] or (0,) * 6
        mode = PadMode.SAME if c.pad_mode == PadMode.SAME else PadMode.CAFFE
        stride, dilation = tuple(c.strides) or (1, 1, 1), tuple(c.dilates) or (1, 1, 1)
        window = Geometry(tuple(c.kernels), stride, dilation, pads[:3], pads[3:], mode)
        if any(len(field) != 3 for field in window[:5]) or len(c.pads) not in (0, 3, 6):
            raise ValueError("it needs a kernel size, stride, dilation and padding for each of three axes")
    check_positive(kernel=window.kernel, stride=window.stride, dilation=window.dilation)
    return window


def check_positive(**fields: Sequence[int]) -> None:
    for name, numbers in fields.items():
        if min(numbers) < 1:
            raise ValueError(f"{name} must be positive, got {list(numbers)}")


def pad_input(b: Builder, x: Value, window: Geometry, value: float | None = None) -> tuple[Value, Ints]:
    """Channels-first ``x`` with the padding that a torch layer cannot add, and the layer's own ``padding``.

    With a ``value``, all padding is added here and holds that value.
    """
    zeros = (0,) * len(window.kernel)
    before, after = window.before, window.after
    if window.mode == PadMode.VALID:
        after = tuple(-amount for amount in before)  # Stray pads shift the windows without adding any.
    elif window.mode == PadMode.SAME:
        spans = window.spans
        if not all(s == 1 or (s, span) == (2, 1) for s, span in zip(window.stride, spans, strict=True)):
            return b.call(ops.pad_same, x, spans, window.stride, value or 0.0, probe=_probe_same), zeros
        before, after = tuple((span - 1) // 2 for span in spans), tuple(span // 2 for span in spans)
    if before == after and min(before) >= 0 and (value is None or before == zeros):
        return x, before
    pads = [0, 0, 0, 0, *(amount for pair in zip(before, after, strict=True) for amount in pair)]
    return b.call(pad, x, pads, "constant", value or 0.0, probe=probe_pad), zeros


def activate(b: Builder, c: Convolution2DCommon | Convolution3DCommon, x: Value) -> Value:
    """Apply the activation that is fused into a convolution."""
    if c.relu6:
        return b.call(F.hardtanh, x, 0.0, 6.0, probe=probe.unchanged)
    return b.call(torch.relu, x, probe=probe.unchanged) if c.relu else x


def as_image(b: Builder, x: Value, axes: int = 2) -> Value:
    """``x`` as (N, C) and ``axes`` spatial axes. MNN takes the missing last axes to have size 1."""
    if not 2 <= x.rank <= axes + 2:
        raise ValueError(f"expected an input of rank 2 to {axes + 2}, got rank {x.rank}")
    x = b.to_layout(x, "NCHW")
    while x.rank < axes + 2:
        x = b.call(torch.unsqueeze, x, -1)
    return x


def like_input(b: Builder, y: Value, x: Value) -> Value:
    """The inverse of :func:`as_image`: ``y`` with the rank and layout of ``x``."""
    while y.rank > x.rank:
        y = b.call(torch.select, y, -1, 0)
    return b.to_layout(y.tagged("NCHW"), x.layout)


def pool_axes(p: Pool) -> tuple[PoolAxis, PoolAxis]:
    """The checked geometry of a pooling layer that is not global."""
    kernel, stride = (p.kernel_y, p.kernel_x), (p.stride_y, p.stride_x)
    check_positive(kernel=kernel, stride=stride)
    before, padding = (p.pad_y, p.pad_x), (2 * p.pad_y, 2 * p.pad_x)
    if len(p.pads) == 4:
        before, padding = (p.pads[0], p.pads[1]), (p.pads[0] + p.pads[2], p.pads[1] + p.pads[3])
    elif p.pads:
        padding = (sum(p.pads) if len(p.pads) == 2 else 0, 0)  # They add windows, but move none.
    rounding: Rounding = "ceil" if p.ceil_model else "floor"
    if p.pad_type != PoolPadType.CAFFE:
        before, rounding = (0, 0), "same" if p.pad_type == PoolPadType.SAME else "floor"
        padding = padding if p.pads else (0, 0)
    rows, columns = (PoolAxis(kernel[i], stride[i], before[i], padding[i], rounding) for i in range(2))
    return rows, columns


def pool_3d_axes(p: Pool3D) -> list[PoolAxis]:
    """The same for Pooling3D, which pads both ends alike and always rounds down."""
    stride = p.strides or (1, 1, 1)
    pads = p.pads[:3] if p.pads and p.pad_type == PoolPadType.CAFFE else (0, 0, 0)
    if not len(p.kernels) == len(stride) == len(pads) == 3:
        raise ValueError("it needs a kernel size, stride and padding for each of three axes")
    check_positive(kernel=p.kernels, stride=stride)
    rounding: Rounding = "same" if p.pad_type == PoolPadType.SAME else "floor"
    return [PoolAxis(p.kernels[i], stride[i], pads[i], 2 * pads[i], rounding) for i in range(3)]


def counts_padding(p: Pool) -> bool:
    """Whether an average's divisor includes the padding."""
    if p.count_type == AvgPoolCountType.DEFAULT:
        return p.pad_type == PoolPadType.CAFFE and not p.pads
    return p.count_type == AvgPoolCountType.INCLUDE_PADDING


def probe_convolution(window: Geometry, padding: Ints, channels: int, outputs: int) -> probe.Probe:
    """The probe of a convolution from ``channels`` to ``outputs``: far quicker than torch's meta kernel."""
    axes = list(zip(window.spans, window.stride, padding, strict=True))
    return probe_layer(
        channels, outputs, lambda i, size: (size + 2 * axes[i][2] - axes[i][0]) // axes[i][1] + 1
    )


def probe_pool(axes: Sequence[PoolAxis]) -> probe.Probe:
    """The probe of a pooling layer."""

    def run(x: Tensor) -> Tensor:
        reach = (size + sum(axis.margins(size)) for axis, size in zip(axes, x.shape[2:], strict=True))
        if math.prod(reach) > limits.MAX_ELEMENTS:
            raise ValueError(f"its padded input is past the limit of {limits.MAX_ELEMENTS:,} elements")
        return probe_layer(x.shape[1], x.shape[1], lambda i, size: axes[i].windows(size))(x)

    return run


def probe_layer(channels: int, outputs: int, resize: Callable[[int, int], int]) -> probe.Probe:
    """The probe of a layer on (N, ``channels``, ...). ``resize(i, size)`` gives spatial axis ``i``."""

    def run(x: Tensor) -> Tensor:
        shape = tuple(x.shape)
        if shape[1] != channels:
            raise ValueError(f"its weights are for {channels} input channels, got {shape[1]}")
        if not x.is_floating_point():
            raise ValueError(f"expected a floating-point input, got {x.dtype}")
        sizes = [resize(i, size) for i, size in enumerate(shape[2:])]
        if min(sizes, default=1) < 1:
            raise ValueError(f"an input of shape {list(shape)} is too small for it")
        result = (shape[0], outputs, *sizes)
        return probe.unchanged(x) if result == shape else probe.meta(result, x.dtype)

    return run


def probe_pad(x: Tensor, pads: Sequence[int], *_: Any) -> Tensor:
    """The probe of :func:`mnn_torch.ops.padding.pad`."""
    sizes = [size + pads[2 * axis] + pads[2 * axis + 1] for axis, size in enumerate(x.shape)]
    if min(sizes, default=0) < 0:
        raise ValueError(f"pads {list(pads)} crop more than all of {list(x.shape)}")
    return probe.meta(sizes, x.dtype)


def _probe_same(x: Tensor, spans: Ints, strides: Ints, *_: Any) -> Tensor:
    pairs = map(ops.same_padding, x.shape[2:], spans, strides)
    return probe_pad(x, [0, 0, 0, 0, *(amount for pair in pairs for amount in pair)])
