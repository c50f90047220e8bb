"""TensorFlow's and TFLite's quantised ops. MNN has dropped most of them, so TFLite says what they mean."""

import math

import torch

from ....format import schema
from ....format.schema import DataType, ModeFormat, OpType, Pool, PoolType, QuantizedParam
from ....ops.quantized import kernels
from ....ops.quantized.rounding import Grid
from ... import probe
from ...builder import Builder
from ...quantized import codes, layers
from ...quantized.layers import uint8_grid
from ...registry import lowers
from ...values import Value

_RANGES = {
    DataType.DT_QUINT8: (0, 2**8 - 1),
    DataType.DT_QUINT16: (0, 2**16 - 1),
    DataType.DT_QINT8: (-(2**7), 2**7 - 1),
    DataType.DT_QINT16: (-(2**15), 2**15 - 1),
    DataType.DT_QINT32: (-(2**31), 2**31 - 1),
}


@lowers(OpType.Dequantize)
def dequantize(
    b: Builder, p: schema.Dequantize, x: Value, low: Value | None = None, high: Value | None = None
) -> Value:
    given = p.input_quantized_param
    if p.model_format == ModeFormat.TFLITE:
        if given is None or not math.isfinite(given.scale):
            raise ValueError("it needs a finite scale and a zero point")
        return codes.dequantize(b, codes.codes_of(b, x), Grid(given.scale, given.zero_point))
    if low is None or high is None or p.type not in _RANGES:
        raise ValueError("it needs a quantised type, and the ends of its range as inputs")
    return b.call(kernels.dequantize_range, codes.codes_of(b, x), low, high, p.mode.name, *_RANGES[p.type])


@lowers(OpType.TfQuantizedConv2D, OpType.QuantizedDepthwiseConv2D)
def convolution(b: Builder, p: schema.TfQuantizedConv2D, x: Value) -> Value:
    return layers.convolve_codes(b, p, x, *layers.own_grids(p))


@lowers(OpType.QuantizedAdd)
def add(b: Builder, p: schema.QuantizedAdd, x: Value, y: Value) -> Value:
    if x.rank == y.rank:
        # The converter moves only the first operand's channels.
        y = codes.from_codes(b, b.to_layout(codes.codes_of(b, y), x.layout), y.dtype)
    total = b.map(torch.add, _real(b, x, p.input1_quantized_param), _real(b, y, p.input2_quantized_param))
    return _to_uint8(b, total, uint8_grid(p.output_quantized_param, p.activation_type))


@lowers(OpType.QuantizedLogistic)
def logistic(b: Builder, p: schema.QuantizedLogistic, x: Value) -> Value:
    return _to_uint8(b, b.map(torch.sigmoid, _real(b, x, p.input_quantized_param)), Grid(1 / 256, 0, 0, 255))


@lowers(OpType.QuantizedSoftmax)
def softmax(b: Builder, p: schema.QuantizedSoftmax, x: Value) -> Value:
    axis = 1 if x.layout == "NC4HW4" else -1
    y = b.call(kernels.softmax, codes.codes_of(b, x), p.beta * p.input_scale, axis)
    return codes.from_codes(b, y, torch.uint8)


@lowers(OpType.QuantizedAvgPool, OpType.QuantizedMaxPool)
def pool(b: Builder, p: schema.QuantizedAvgPool | schema.QuantizedMaxPool, x: Value) -> Value:
    fields = "kernel_x", "kernel_y", "stride_x", "stride_y", "pad_x", "pad_y", "pad_type"
    kind = PoolType.AVEPOOL if b.op.type == OpType.QuantizedAvgPool else PoolType.MAXPOOL
    table = Pool(type=kind, ceil_model=False, **{name: getattr(p, name) for name in fields})
    y = codes.pool(b, table, codes.codes_of(b, x), nearest=True)
    if p.output_activation_max:
        y = codes.quantize(b, y, Grid(1, 0, p.output_activation_min, p.output_activation_max), "even")
    return codes.from_codes(b, y, torch.uint8)


@lowers(OpType.QuantizedConcat)
def concat(b: Builder, p: schema.QuantizedConcat, first: Value, *rest: Value) -> Value:
    inputs, wanted = [first, *rest], p.output_quantized_param
    if first.dtype not in codes.BYTES:
        return b.move(torch.cat, inputs, p.axis, probe=probe.concatenation)
    described = len(p.input_scale) == len(p.input_zero_point) == len(inputs)
    if first.dtype == torch.uint8 and described and wanted is not None and wanted.scale:
        # MNN copies the bytes, which is only right for inputs on the output's grid.
        for i, (scale, zero) in enumerate(zip(p.input_scale, p.input_zero_point, strict=True)):
            if (scale, zero) != (wanted.scale, wanted.zero_point):
                real = _real(b, inputs[i], QuantizedParam(zero_point=zero, scale=scale))
                inputs[i] = _to_uint8(b, real, uint8_grid(wanted))
    y = b.call(torch.cat, [codes.codes_of(b, x) for x in inputs], p.axis, probe=probe.concatenation)
    return codes.from_codes(b, y, first.dtype)


def _real(b: Builder, x: Value, p: QuantizedParam | None) -> Value:
    return codes.dequantize(b, codes.codes_of(b, x), uint8_grid(p))


def _to_uint8(b: Builder, x: Value, grid: Grid) -> Value:
    return codes.from_codes(b, codes.quantize(b, x, grid), torch.uint8)
