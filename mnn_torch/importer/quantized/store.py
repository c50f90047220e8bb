"""The inverse of importing an int8 layer: its parameters back into its record."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from ...format.decode import code_bits
from ...format.encode import with_symmetric_codes
from ...format.errors import MNNError
from ...format.schema import (
    Blob,
    Convolution2D,
    Op,
    OpType,
    QuantizedFloatParam,
    QuantizedParam,
    TensorDescribe,
    TfQuantizedConv2D,
)
from ...format.weights import conv_codes, has_codes, reencode_blob
from ...ops.quantized.convolution import Int8Conv2d, Integers
from ...ops.quantized.rounding import QuantizedConstant
from ...ops.quantized.winograd import WinogradInt8Conv2d
from . import layers
from .plan import annotations


def is_int8_layer(op: Op, layer: nn.Module, described: Iterable[TensorDescribe] = ()) -> bool:
    """Whether :func:`store_int8_layer` is the way to save ``layer``. ``described`` is its graph's table."""
    if isinstance(layer, Int8Conv2d | QuantizedConstant) or isinstance(op.main, TfQuantizedConv2D):
        return True
    if op.type in (OpType.ConvInt8, OpType.DepthwiseConvInt8):
        return True
    if op.type not in (OpType.Convolution, OpType.ConvolutionDepthwise) or not has_codes(op.main):
        return False
    return not annotations(described).keys().isdisjoint((*op.input_indexes, *op.output_indexes))


def store_int8_layer(op: Op, layer: nn.Module) -> Op:
    """A copy of ``op`` that holds the weights and the bias of ``layer`` as integers.

    ``op`` is the one that the ``Origin`` of the layer's ``weight`` names: a convolution of any int8 or uint8
    kind, or the Const of a :class:`QuantizedConstant`. For the layer that was imported, MNN then computes
    exactly what the module does. ``layer`` may also be a plain ``nn.Conv2d`` or ``nn.Linear`` of any width;
    its weights are rounded to the record's bits, and the channel counts are updated. Strides, padding and
    the grids of the activations stay as they are.
    """
    p = op.main
    if isinstance(layer, QuantizedConstant) and isinstance(p, Blob):
        return replace(op, main=reencode_blob(p, _array(layer.codes())))
    if not isinstance(p, layers.Int8Convolution) or not isinstance(layer, nn.Conv2d | nn.Linear):
        raise MNNError(f"a {type(layer).__name__} cannot be stored in an op of type {op.type.name}")
    if not all(x.isfinite().all() for x in layer.parameters()):
        raise MNNError("weights that are NaN or infinite cannot be quantised")
    if not isinstance(layer, Int8Conv2d):
        if isinstance(p, Convolution2D) and _is_unchanged(p, layer):
            return replace(op, main=_with_own_bias(p, layer))
        layer = _rounded(op, p, layer)
    with torch.no_grad():
        integers = layer.integers()
    c = layers.common_of(p)
    if layer.kernel_size != (c.kernel_y, c.kernel_x):
        raise MNNError(
            f"the op has a {c.kernel_y}x{c.kernel_x} kernel, but the layer has {layer.kernel_size}"
        )
    if layers.is_depthwise(op) and layer.groups != layer.in_channels:
        raise MNNError("a depthwise op needs a layer with a group for each input channel")
    if (layer.out_channels, layer.weight.numel()) != (c.output_count, layers.filters_of(p).weight.size):
        c = replace(c, output_count=layer.out_channels, input_count=layer.in_channels, group=layer.groups)
    p = replace(p, common=c)
    stored = (
        _uint8(p, layer, integers) if isinstance(p, TfQuantizedConv2D) else _int8(p, op.main, layer, integers)
    )
    return replace(op, main=stored)


def _array(x: Tensor) -> np.ndarray:
    return x.detach().to("cpu", torch.float32).numpy()


def _is_unchanged(p: layers.Int8Convolution, layer: nn.Conv2d | nn.Linear) -> bool:
    """Whether a plain layer holds the record's own weights, in a form whose bias is stored as it is."""
    stored = layers.filters_of(p).weight
    same = stored.shape[0] == len(layer.weight) and np.array_equal(stored.flat, _array(layer.weight).flat)
    return same and layers.form_of(p) == "float_bias"


def _with_own_bias(p: Convolution2D, layer: nn.Conv2d | nn.Linear) -> Convolution2D:
    return replace(
        p, bias=np.zeros(len(layer.weight), np.float32) if layer.bias is None else _array(layer.bias)
    )


def _rounded(op: Op, p: layers.Int8Convolution, plain: nn.Conv2d | nn.Linear) -> Int8Conv2d:
    """An int8 layer with the parameters of a plain one, and the finest scales that fit them."""
    weight = plain.weight.detach().to("cpu", torch.float32)
    weight = weight if weight.ndim == 4 else weight[..., None, None]
    groups, form = getattr(plain, "groups", 1), layers.form_of(p)
    top = 127 if form == "tflite" else min(layers.filters_of(p).limits[1], 127)
    source, target = layers.own_grids(p)
    layer = Int8Conv2d(
        weight.shape[1] * groups,
        len(weight),
        tuple(weight.shape[2:]),
        groups=groups,
        bias=False,
        input_grid=source,
        output_grid=None if layers.gives_floats(p) else target,
        weight_scale=torch.zeros(len(weight), device="cpu"),
        weight_range=(-128 if form == "tflite" else -top, top),
        form=form,
        depthwise=layers.is_depthwise(op),
        device="meta",
    )
    layer.weight = nn.Parameter(weight)
    layer.bias = None if plain.bias is None else nn.Parameter(torch.from_numpy(_array(plain.bias)))
    return layer


def _int8(p: Convolution2D, old: Convolution2D, layer: Int8Conv2d, integers: Integers) -> Convolution2D:
    weight, scale, bias = map(_array, integers)
    q, before = weight.reshape(len(scale), -1).astype(np.int8), conv_codes(old).q
    fixed, quan = p.symmetric_quan, p.quan_parameter
    if quan is not None and (len(quan.buffer) or layer.form == "float_bias"):
        quan = with_symmetric_codes(quan, q, scale, code_bits(old))
    if fixed is not None and len(fixed.weight):
        fixed = replace(fixed, weight=q.reshape(-1))
    if fixed is not None and not isinstance(layer, WinogradInt8Conv2d):
        fixed = replace(fixed, winograd_attr=np.empty(0, np.int32))
    if layer.form == "float_bias":
        p = replace(p, bias=bias)
    else:
        units = bias.astype(np.int64) - int(layer.input_grid.zero) * q.sum(1, np.int64)
        fixed = replace(fixed or QuantizedFloatParam(), scale=scale, bias=units.astype(np.int32))
    # The hint for MNN's sparse kernels counts the zeros.
    sparse = p.sparse_parameter if np.array_equal(before == 0, q.reshape(-1) == 0) else None
    return replace(p, symmetric_quan=fixed, quan_parameter=quan, sparse_parameter=sparse, external=())


def _uint8(p: TfQuantizedConv2D, layer: Int8Conv2d, integers: Integers) -> TfQuantizedConv2D:
    weight, scale, bias = map(_array, integers)
    zero, step = -layer.weight_range[0], float(scale[0]) or 1.0
    codes = (weight + zero).astype(np.uint8).transpose(2, 3, 1, 0).reshape(-1)
    grid = layers.uint8_grid(p.filter_quantized_param)
    same_bias = np.array_equal(bias, p.bias.astype(np.float32)) if len(p.bias) else not bias.any()
    if same_bias and (zero, step) == (grid.zero, grid.scale) and np.array_equal(codes, p.weight):
        return p
    return replace(
        p,
        weight=codes,
        bias=bias.astype(np.int32),
        biasflag=True,
        filter_quantized_param=QuantizedParam(zero_point=zero, scale=step),
        bias_quantized_param=QuantizedParam(scale=float(np.float32(step * layer.input_grid.scale))),
    )
