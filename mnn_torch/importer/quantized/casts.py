"""The scales and zero points of the ops that cast to and from integers."""

import numpy as np
import torch
from torch import Tensor

from ...format.schema import Dequantize, ModeFormat, Op, OpType, QuantizedFloatParam
from ...ops.quantized.rounding import QuantizedConstant, dequantize
from .. import probe
from ..builder import Builder
from ..values import Stored, Value


def scale_and_zero(p: QuantizedFloatParam | None, x: Value) -> tuple[Tensor, Tensor]:
    """Tensors that broadcast against ``x``. Where all channels agree they fit any number of channels."""
    if p is None or not len(p.tensor_scale):
        raise ValueError("it holds no scales")
    scale = _along_channels(p.tensor_scale, x)
    zero = _along_channels(p.floatzeros if len(p.floatzeros) else np.array([p.zero_point]), x)
    # MNN's converter counts on its x86 kernels, which read a byte as the code plus 128.
    return scale, zero + 128 if x.dtype == torch.uint8 else zero


def _along_channels(values: np.ndarray, x: Value) -> Tensor:
    vector = torch.from_numpy(np.array(values, np.float32))
    if not vector.isfinite().all():
        raise ValueError("its scales and zero points must be finite")
    if (vector == vector[0]).all():
        return vector[0].clone()
    axis = x.rank - 1 if x.layout == "NHWC" or x.rank < 2 else 1
    channels = x.meta.shape[axis] if x.rank else 1
    if x.exact and not channels <= len(vector) < channels + 4:
        raise ValueError(f"it has {len(vector)} scales or zero points for {channels} channels")
    return (vector[:channels] if x.exact else vector).reshape(-1, *[1] * (x.rank - 1 - axis)).clone()


def learned_constant(b: Builder, op: Op, x: Value, position: int) -> Value | None:
    """If ``op`` dequantises ``x``, the Const at ``position``, its result as a parameter in real units."""
    p = op.main
    if op.type == OpType.Int8ToFloat and isinstance(p, QuantizedFloatParam):
        scale, zero = scale_and_zero(p, x)
    elif isinstance(p, Dequantize) and p.model_format == ModeFormat.TFLITE and p.input_quantized_param:
        given = p.input_quantized_param
        scale, zero = (_along_channels(np.array([item]), x) for item in (given.scale, given.zero_point))
    else:
        return None
    assert x.const is not None
    limits, shape = torch.iinfo(x.dtype), x.meta.shape
    module = QuantizedConstant(scale, zero, limits.min, limits.max)
    weights = {"weight": Stored("", dequantize(x.const.float(), scale, zero).numpy())}
    current, b.op_index = b.op_index, position
    y = b.layer(module, weights=weights, probe=lambda: probe.meta(shape))
    b.op_index = current
    return y.tagged(x.layout)
