"""Convolutions of one to three dimensions, plain and transposed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from ....format.errors import MNNError
from ....format.schema import Convolution2D, Convolution2DCommon, Convolution3D, Convolution3DCommon, OpType
from ..builder import Builder
from ..folding import with_factor
from ..graph import to_array
from ..registry import aten, emits
from ..sizes import floor_divide
from ..values import Shape, Unsupported, Value, is_fixed
from .padding import ZeroPadding, pad

Ints = Sequence[int]


class Window(NamedTuple):
    """The settings of a convolution, with an entry for each spatial axis."""

    stride: Ints = (1, 1)
    before: Ints = (0, 0)
    after: Ints = (0, 0)
    dilation: Ints = (1, 1)
    groups: int = 1
    extra: Ints | None = None
    """What a transposed convolution adds at the end. None for a plain one."""

    def sizes(self, x: Value, kernel: Ints) -> Shape:
        axes = list(
            zip(x.shape[2:], kernel, self.stride, self.before, self.after, self.dilation, strict=True)
        )
        if self.extra is None:
            return tuple(floor_divide(n + a + b - d * (k - 1) - 1, s) + 1 for n, k, s, a, b, d in axes)
        pairs = zip(axes, self.extra, strict=True)
        return tuple((n - 1) * s - a - b + d * (k - 1) + 1 + extra for (n, k, s, a, b, d), extra in pairs)

    def common(self, kernel: Ints, inputs: int, outputs: int) -> Convolution2DCommon:
        c = Convolution2DCommon(group=self.groups, input_count=inputs, output_count=outputs)
        (c.kernel_y, c.kernel_x), (c.stride_y, c.stride_x) = kernel, self.stride
        c.dilate_y, c.dilate_x = self.dilation
        if tuple(self.before) == tuple(self.after):
            c.pad_y, c.pad_x = self.before
        else:
            c.pads = (*self.before, *self.after)
        c.out_pads = tuple(self.extra) if self.extra and any(self.extra) else ()
        return c


@emits(aten.convolution.default)
def convolution(
    g: Builder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    extra: Ints,
    groups: int,
) -> Value:
    if not x.is_float or not is_fixed(*weight.shape, *stride, *padding, *dilation, *extra, groups):
        raise Unsupported("on integers, or with settings that depend on free sizes")
    count = x.rank - 2

    def each(values: Ints, default: int) -> Ints:
        return [*(values if len(values) == count else [values[0]] * count), default][: max(count, 2)]

    pads = each(padding, 0)
    window = Window(
        each(stride, 1), pads, pads, each(dilation, 1), groups, each(extra, 0) if transposed else None
    )
    shape = g.out.shape
    if count == 1:
        x, weight, shape = g.as_image(x), g.as_image(weight), (*shape, 1)
    return convolve(g, *with_factor(g, x, weight), bias, window, shape)


def convolve(
    g: Builder, x: Value, weight: Value, bias: Value | None, window: Window, shape: Shape | None = None
) -> Value:
    """Convolve (N, C, H, W) or (N, C, D, H, W). ``shape`` is the result's, if that is known."""
    transposed, groups, channels = window.extra is not None, window.groups, x.shape[1]
    outputs = weight.shape[1] * groups if transposed else weight.shape[0]
    shape = shape or (x.shape[0], outputs, *window.sizes(x, weight.shape[2:]))
    stored = weight.const is not None
    depthwise = x.rank == 4 and stored and groups == channels == outputs and (groups > 1 or transposed)
    if bias is not None and (bias.const is None or not stored):
        bias = g.reshape(bias, (outputs, *[1] * (x.rank - 2)))
        return g.binary("ADD", convolve(g, x, weight, None, window, shape), bias)
    if groups > 1 and not depthwise and (transposed or x.rank == 5 or not stored):
        # MNN ignores the groups of these.
        biases = [None] * groups if bias is None else g.chunks(bias, 0, groups)
        parts = zip(g.chunks(x, 1, groups), g.chunks(weight, 0, groups), biases, strict=True)
        part_shape = (shape[0], outputs // groups, *shape[2:])
        return g.concat([convolve(g, *part, window._replace(groups=1), part_shape) for part in parts], 1)
    if transposed and (any(window.extra or ()) or (depthwise and not _pads_little(window, weight.shape[2:]))):
        return _cropped(g, x, weight, bias, window, shape, depthwise)
    if weight.const is None:
        if x.rank == 5:
            raise Unsupported("in three dimensions with weights that are computed")
        table = Convolution2D(common=window.common(weight.shape[2:], channels, outputs))
        kind = OpType.Deconvolution if transposed else OpType.Convolution
        return g.image_op(kind, table, x, shape, g.plain(weight), g.stored(torch.zeros(outputs)))
    weights = to_array(weight.const).reshape(-1)
    biases = np.zeros(outputs, np.float32) if bias is None else to_array(bias.const)  # type: ignore[arg-type,assignment]
    if not (np.isfinite(weights).all() and np.isfinite(biases).all()):  # type: ignore[arg-type]
        raise MNNError(f"layer '{g.job.place.layer}': its weights hold NaN or infinity")
    if x.rank == 5:
        common = Convolution3DCommon(
            tuple(window.dilation), tuple(window.stride), weight.shape[2:], tuple(window.before) * 2,
            input_count=channels, output_count=outputs,
        )  # fmt: skip
        kind = OpType.ConvTranspose3D if transposed else OpType.Convolution3D
        return g.image_op(kind, Convolution3D(common, weights, biases), x, shape)  # type: ignore[arg-type]
    if not transposed:
        x, window = with_padding(x, window)
    kind = OpType[("Deconvolution" if transposed else "Convolution") + "Depthwise" * depthwise]
    table = Convolution2D(window.common(weight.shape[2:], channels, outputs), weights, biases)  # type: ignore[arg-type]
    return g.image_op(kind, table, x, shape)


def with_padding(x: Value, window: Window) -> tuple[Value, Window]:
    """The input of the padding that gives ``x``, if the convolution can do that itself."""
    note = x.wire.step.note if x.source and x.order is None else None
    if not isinstance(note, ZeroPadding) or x.shape != (*x.wire.shape, 1)[:4] or x.wire.grid is not None:
        return x, window
    pads = [*note.amounts, (0, 0)][:4]
    if any((*pads[0], *pads[1])):
        return x, window
    before, after = ([own + pair[side] for own, pair in zip(owns, pads[2:], strict=True)]
                     for side, owns in enumerate((window.before, window.after)))  # fmt: skip
    return note.image, window._replace(before=before, after=after)


def _pads_little(window: Window, kernel: Ints) -> bool:
    """Whether both ends lose the same, and no pixel all its taps. That would crash MNN's depthwise kernel."""
    axes = zip(window.before, window.after, kernel, window.dilation, strict=True)
    return all(after == 0 or before == after <= (k - 1) * d for before, after, k, d in axes)


def _cropped(
    g: Builder, x: Value, weight: Value, bias: Value | None, window: Window, shape: Shape, depthwise: bool
) -> Value:
    """A transposed convolution with its padding apart: MNN mishandles uneven and large amounts."""
    assert window.extra is not None
    none = [0] * len(window.extra)
    spill = [max(extra - after, 0) for extra, after in zip(window.extra, window.after, strict=True)]
    if x.rank == 4 and not depthwise and not any(spill):
        after = [after - extra for extra, after in zip(window.extra, window.after, strict=True)]
        return convolve(g, x, weight, bias, window._replace(after=after, extra=none), shape)
    y = convolve(
        g, x, weight, None if any(spill) else bias, window._replace(before=none, after=none, extra=none)
    )
    if any(spill):
        y = pad(g, y, [(0, 0), (0, 0), *((0, amount) for amount in spill)])
        y = y if bias is None else g.binary("ADD", y, g.reshape(bias, (shape[1], *[1] * len(spill))))
    for axis, start in enumerate(window.before, 2):
        y = g.slice(y, axis, start, shape[axis])
    return y
