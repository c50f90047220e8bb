"""The ops that take or give int8 explicitly. Annotated graphs are in ``importer/quantized/dispatch.py``."""

import torch

from ....format.schema import Convolution2D, EltwiseInt8, OpType, Pool, QuantizedFloatParam, TfQuantizedConv2D
from ....ops.quantized import kernels
from ....ops.quantized.rounding import FloatToInt8, Int8ToFloat
from ... import probe
from ...builder import Builder
from ...quantized import casts, codes, layers
from ...registry import lowers
from ...values import Value


@lowers(OpType.FloatToInt8)
def float_to_int8(b: Builder, p: QuantizedFloatParam, x: Value) -> Value:
    return _to_int8(b, p, x, p.clamp_min, p.clamp_max)


@lowers(OpType.Int8ToFloat)
def int8_to_float(b: Builder, p: QuantizedFloatParam | None, x: Value) -> Value:
    return b.layer(Int8ToFloat(*casts.scale_and_zero(p, x)), codes.codes_of(b, x), probe=probe.unchanged)


@lowers(OpType.ConvInt8, OpType.DepthwiseConvInt8)
def convolution(b: Builder, p: Convolution2D | TfQuantizedConv2D, x: Value) -> Value:
    source, target = layers.own_grids(p)
    if x.dtype.is_floating_point and layers.form_of(p) == "float_bias" and source.scale:
        return layers.convolve(b, p, codes.snap(b, x, source), source, target)
    return layers.convolve_codes(b, p, x, source, target)


@lowers(OpType.EltwiseInt8)
def add(b: Builder, p: EltwiseInt8, x: Value, y: Value) -> Value:
    # It only ever added: the quantiser left the table's type unset.
    total = b.map(torch.add, int8_to_float(b, p.input_quan0, x), int8_to_float(b, p.input_quan1, y))
    return _to_int8(b, p.output_quan, total, -127, 127)


@lowers(OpType(-516))
def pool(b: Builder, p: Pool, x: Value) -> Value:
    return codes.from_codes(b, codes.pool(b, p, codes.codes_of(b, x)))


@lowers(OpType.DynamicQuant)
def dynamic_quant(b: Builder, p: object, x: Value) -> list[Value]:
    if not x.dtype.is_floating_point:
        raise ValueError(f"expected a floating-point input, got {x.dtype}")
    y, scale, zero = b.call_many(kernels.dynamic_quantize, x)
    return [codes.from_codes(b, y), scale, zero]


def _to_int8(b: Builder, p: QuantizedFloatParam | None, x: Value, low: int, high: int) -> Value:
    if not x.dtype.is_floating_point:
        raise ValueError(f"expected a floating-point input, got {x.dtype}")
    module = FloatToInt8(*casts.scale_and_zero(p, x), low, high)
    return codes.from_codes(b, b.layer(module, x, probe=probe.unchanged))
