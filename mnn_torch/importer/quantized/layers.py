"""From the record of an int8 or uint8 convolution to an :class:`Int8Conv2d`."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ...format.decode import stored_scales
from ...format.schema import (
    Convolution2D,
    Convolution2DCommon,
    DataType,
    FusedActivation,
    Op,
    QuantizedFloatParam,
    QuantizedParam,
    TfQuantizedConv2D,
)
from ...format.weights import conv_codes, has_codes
from ...graph.traits import Trait, has
from ...ops.quantized.convolution import Form, Int8Conv2d
from ...ops.quantized.rounding import Grid
from ...ops.quantized.winograd import TILE_SIZES, WinogradInt8Conv2d
from .. import windows
from ..builder import Builder
from ..values import Stored, Value
from . import codes
from .plan import check

Int8Convolution = Convolution2D | TfQuantizedConv2D


_ACTIVATIONS = {
    FusedActivation.kTfLiteActRelu: (0, math.inf),
    FusedActivation.kTfLiteActRelu1: (-1, 1),
    FusedActivation.kTfLiteActRelu6: (0, 6),
}


class Filters(NamedTuple):
    """A layer's numbers in real units, and how the file rounds them."""

    weight: np.ndarray
    """Shaped (out, in/group, kH, kW)."""
    bias: np.ndarray
    scale: np.ndarray | None
    """For each output channel, or None if the weights have offsets or several scales per filter."""
    limits: tuple[int, int]


def is_depthwise(op: Op) -> bool:
    return has(op.type, Trait.DEPTHWISE)


def form_of(p: Int8Convolution) -> Form:
    if isinstance(p, TfQuantizedConv2D):
        return "tflite"
    quan = p.quan_parameter
    old = p.symmetric_quan is not None and len(p.symmetric_quan.scale) > 0
    scaled = quan is not None and len(stored_scales(quan)) > 0
    return "float_bias" if scaled and (len(p.bias) or not old) else "integer_bias"


def gives_floats(p: Int8Convolution) -> bool:
    fixed = p.symmetric_quan if isinstance(p, Convolution2D) else None
    return fixed is not None and fixed.output_data_type == DataType.DT_FLOAT


def uint8_grid(
    p: QuantizedParam | None, activation: FusedActivation = FusedActivation.kTfLiteActNone
) -> Grid:
    """TFLite's grid of a tensor, narrowed to the range of a fused activation."""
    if p is None or not 0 < p.scale < math.inf or not 0 <= p.zero_point <= 255:
        raise ValueError("each of its tensors needs a positive scale and a zero point from 0 to 255")
    if activation != FusedActivation.kTfLiteActNone and activation not in _ACTIVATIONS:
        raise ValueError(f"it cannot have the fused activation {activation.name}")
    ends = np.array(_ACTIVATIONS.get(activation, (-math.inf, math.inf))) / p.scale
    low, high = np.clip(p.zero_point + np.trunc(ends + np.copysign(0.5, ends)), 0, 255).tolist()
    return check(Grid(p.scale, p.zero_point, low, high))


def own_grids(p: Int8Convolution) -> tuple[Grid, Grid]:
    """The grids of the input and the output that the record itself gives."""
    if isinstance(p, TfQuantizedConv2D):
        return uint8_grid(p.input_quantized_param), uint8_grid(p.output_quantized_param, p.activation_type)
    fixed, quan = p.symmetric_quan or QuantizedFloatParam(), p.quan_parameter
    if quan and form_of(p) == "float_bias":  # MNN ignores the clamps of this form.
        target = Grid(quan.scale_out, fixed.output_zero_point, -127, 127)
        return check(Grid(quan.scale_in, fixed.zero_point)), check(target)
    target = Grid(1.0, fixed.output_zero_point, fixed.clamp_min, fixed.clamp_max)
    return Grid(1.0, fixed.zero_point), check(target)


def common_of(p: Int8Convolution) -> Convolution2DCommon:
    if p.common is None:
        raise ValueError("it has no table of sizes")
    c = p.common
    windows.check_positive(output_count=[c.output_count], kernel=[c.kernel_y, c.kernel_x])
    return c


def filters_of(p: Int8Convolution) -> Filters:
    """Decode a layer. One in the "integer_bias" form has no real units: it maps codes to codes."""
    c = common_of(p)
    if isinstance(p, TfQuantizedConv2D):
        return _uint8_filters(p, c)
    if not has_codes(p):
        raise ValueError("it holds no integer weights")
    stored, quan, fixed = conv_codes(p), p.quan_parameter, p.symmetric_quan or QuantizedFloatParam()
    shape = c.output_count, -1, c.kernel_y, c.kernel_x
    top = 2 ** (min(stored.bits, fixed.nbits if fixed.nbits > 1 else 8) - 1) - 1
    limits = min(-top, int(stored.q.min())), max(top, int(stored.q.max()))
    if stored.asymmetric or c.output_count % stored.scale.size:
        return Filters(stored.dequantize().reshape(shape), _biases(p.bias, c), None, limits)
    q = stored.q.reshape(shape).astype(np.float32)
    if form_of(p) == "float_bias":
        assert quan is not None
        scale, bias = _per_channel(stored_scales(quan), c), _biases(p.bias, c)
    else:
        scale = _per_channel(fixed.scale, c)
        # The file's bias holds both zero points.
        units = _biases(fixed.bias, c) + fixed.zero_point * q.sum((1, 2, 3), np.float64)
        bias = units * scale - (0 if gives_floats(p) else fixed.output_zero_point)
    return Filters(q * scale.reshape(-1, 1, 1, 1), bias, scale, limits)


def convolve(b: Builder, p: Int8Convolution, x: Value, source: Grid, target: Grid) -> Value:
    """The layer on real values that lie on ``source``, and the rounding of its result to ``target``.

    That rounding changes nothing after an :class:`Int8Conv2d`. It is there for a layer put in its place.
    """
    c, form, filters = common_of(p), form_of(p), filters_of(p)
    if (c.relu or c.relu6) and form != "tflite":
        target = replace(target, low=min(target.zero, target.high))  # MNN leaves the 6 to the grid's end.
    window, image = windows.geometry_of(c), windows.as_image(b, x)
    channels, per_group = image.meta.shape[1], filters.weight.shape[1]
    groups = channels if is_depthwise(b.op) and c.output_count % max(channels, 1) == 0 else c.group
    if groups < 1 or c.output_count % groups:
        raise ValueError(f"{c.output_count} output channels do not split into {groups} groups")
    image, padding = windows.pad_input(b, image, window)
    sizes = per_group * groups, c.output_count, window.kernel, window.stride, padding, window.dilation, groups
    rounds = not gives_floats(p)
    if filters.scale is None or not source.scale or (rounds and not target.scale):
        module: nn.Conv2d = nn.Conv2d(*sizes, device="meta")  # type: ignore[arg-type]
    else:
        winograd = _winograd(p, window, groups)
        module = (WinogradInt8Conv2d if winograd else Int8Conv2d)(
            *sizes,
            input_grid=source,
            output_grid=target if rounds else None,
            weight_scale=_tensor(filters.scale),
            weight_range=filters.limits,
            form=form,
            depthwise=is_depthwise(b.op),
            device="meta",
            **winograd,
        )
    weights = {"weight": Stored("weight", filters.weight), "bias": Stored("bias", filters.bias)}
    shape = windows.probe_convolution(window, padding, per_group * groups, c.output_count)
    y = b.layer(module, image, weights=weights, probe=shape)
    y = codes.snap(b, y, codes.with_zero(target, 0), "even") if rounds else windows.activate(b, c, y)
    return windows.like_input(b, y, x)


def convolve_codes(b: Builder, p: Int8Convolution, x: Value, source: Grid, target: Grid) -> Value:
    """:func:`convolve` from integers to integers."""
    if not source.scale or not (target.scale or gives_floats(p)):
        raise ValueError("it gives no scale for its input and output")
    y = convolve(b, p, codes.dequantize(b, codes.codes_of(b, x), source), source, target)
    if gives_floats(p):
        return y
    y = y if (target.scale, target.zero) == (1, 0) else codes.quantize(b, y, target, "even")
    return codes.from_codes(b, y, torch.uint8 if isinstance(p, TfQuantizedConv2D) else torch.int8)


def _uint8_filters(p: TfQuantizedConv2D, c: Convolution2DCommon) -> Filters:
    grid, source = uint8_grid(p.filter_quantized_param), uint8_grid(p.input_quantized_param)
    if not len(p.weight) or len(p.weight) % (c.output_count * c.kernel_y * c.kernel_x):
        raise ValueError(f"{len(p.weight):,} weights do not fit {c.output_count} filters")
    q = np.asarray(p.weight, np.float32).reshape(c.kernel_y, c.kernel_x, -1, c.output_count)
    weight = (q.transpose(3, 2, 0, 1) - np.float32(grid.zero)) * np.float32(grid.scale)
    bias = _biases(p.bias, c) * grid.scale * source.scale
    return Filters(weight, bias, _per_channel([grid.scale], c), (-int(grid.zero), 255 - int(grid.zero)))


def _biases(values: Any, c: Convolution2DCommon) -> np.ndarray:
    if 0 < len(values) < c.output_count:
        raise ValueError(f"{c.output_count} output channels need as many biases, got {len(values)}")
    return np.asarray(values[: c.output_count], np.float64) if len(values) else np.zeros(c.output_count)


def _per_channel(scales: Any, c: Convolution2DCommon) -> np.ndarray:
    if not len(scales) or c.output_count % len(scales):
        raise ValueError(f"{c.output_count} output channels need as many scales, got {len(scales)}")
    return np.repeat(np.asarray(scales, np.float32), c.output_count // len(scales))


def _tensor(values: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.array(values, np.float32))


def _winograd(p: Int8Convolution, window: windows.Geometry, groups: int) -> dict[str, Any]:
    """The arguments of :class:`WinogradInt8Conv2d` that ``winogradAttr`` holds, if there is one."""
    if form_of(p) != "float_bias" or not isinstance(p, Convolution2D) or p.symmetric_quan is None:
        return {}
    fields, outputs = np.array(p.symmetric_quan.winograd_attr, np.int32), common_of(p).output_count
    # Its header is a version, the number of parts, the part's length, its corner, its kernel and its unit.
    if len(fields) < 9 or fields[1] != 1 or groups > 1 or (*window.stride, *window.dilation) != (1,) * 4:
        return {}
    kernel, unit = tuple(fields[5:7].tolist()), tuple(fields[7:9].tolist())
    tile, other = (k + u - 1 for k, u in zip(kernel, unit, strict=True))
    valid = fields[0] == 0 and kernel == window.kernel and min(unit) > 0 and tile == other
    if not valid or tile not in TILE_SIZES or len(fields) != 9 + tile**2 * (2 + outputs):
        raise ValueError("its Winograd settings do not fit it")
    scale, zero, filters = np.split(fields[9:], [tile**2, 2 * tile**2])
    return {
        "unit": unit,
        "tile_scale": _tensor(scale.view(np.float32)),
        "tile_zero": _tensor(zero),
        "filter_scale": _tensor(filters.view(np.float32).reshape(-1, outputs)),
    }
