"""The float ops that MNN runs in int8 when their tensors have grids, and what each then computes.

The conditions are those of ``_supportQuant`` in ``source/backend/cpu/CPUBackend.cpp``. A kernel gets real
values that lie on the source grid, and gives real values on the target grid.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from ...format import schema
from ...format.schema import OpType, PoolType
from ...format.schema import UnaryOpOperation as Unary
from ...format.weights import has_codes
from ...ops.quantized import kernels
from ...ops.quantized.rounding import Grid, Rounding
from .. import probe
from ..lowerings.resizing import coordinates_of
from ..values import Stored, Value
from . import codes, layers
from .calls import Call
from .plan import alike, has_own_views

Compute = Callable[[Call[Grid]], Value]

_SIGN_OPS: dict[Unary, Rounding] = {Unary.ABS: "floor", Unary.NEG: "trunc", Unary.SIGN: "trunc"}


class Kernel(NamedTuple):
    compute: Compute
    applies: Callable[[Call[Grid]], bool]
    quantised_inputs: int | None
    """How many of the inputs need a grid, or None for all."""


KERNELS: dict[OpType, Kernel] = {}


def in_int8(
    *kinds: OpType, when: Callable[[Call[Grid]], bool] = lambda _: True, quantised_inputs: int | None = None
) -> Callable[[Compute], Compute]:
    """Register the int8 kernel of op types. Unless ``when`` holds, the op runs in float."""

    def register(compute: Compute) -> Compute:
        KERNELS.update(dict.fromkeys(kinds, Kernel(compute, when, quantised_inputs)))
        return compute

    return register


def _holds_codes(c: Call[Grid]) -> bool:
    return len(c.inputs) == 1 and isinstance(c.op.main, schema.Convolution2D) and has_codes(c.op.main)


@in_int8(
    OpType.Convolution,
    OpType.ConvolutionDepthwise,
    OpType.ConvInt8,
    OpType.DepthwiseConvInt8,
    when=_holds_codes,
)
def convolve(c: Call[Grid]) -> Value:
    b, p, (x,) = c.b, c.op.main, c.inputs
    if layers.form_of(p) == "float_bias":
        return layers.convolve(b, p, x, c.source, c.target)
    # This form maps codes to codes, whatever they stand for.
    given = codes.from_codes(b, codes.quantize(b, x, c.source, "even"))
    y = layers.convolve_codes(b, p, given, *layers.own_grids(p))
    return y if y.dtype.is_floating_point else codes.dequantize(b, codes.codes_of(b, y), c.target)


def _pools_an_image(c: Call[Grid]) -> bool:
    is_plain = c.op.type == OpType.Pooling or (c.inputs[0].rank < 5 and not has_own_views(c.op))
    return is_plain and alike(c.source, c.target)


@in_int8(OpType.Pooling, OpType.Pooling3D, when=_pools_an_image)
def pool(c: Call[Grid]) -> Value:
    b, p = c.b, c.op.main
    if getattr(p, "type", None) != PoolType.AVEPOOL:
        return c.run(*c.inputs)[0]
    p = p if c.op.type == OpType.Pooling else schema.Pool(type=p.type, is_global=True)
    return codes.dequantize(b, codes.pool(b, p, codes.quantize(b, c.inputs[0], c.source, "even")), c.target)


@in_int8(OpType.ReLU, when=lambda c: c.source is c.target and not getattr(c.op.main, "slope", 0))
def relu(c: Call[Grid]) -> Value:
    return c.run(*c.inputs)[0]


@in_int8(OpType.Interp, OpType.Resize, quantised_inputs=1)
def resize(c: Call[Grid]) -> Value:
    """MNN resizes the codes and never rescales them, even when the two grids differ."""
    b, p, (x, *rest), source, target = c.b, c.op.main, c.inputs, c.source, c.target
    steps = codes.quantize(b, x, codes.with_zero(source, 0), "even")
    y = c.run(steps, *rest)[0]
    kind = p.resize_type if isinstance(p, schema.Interp) else 2
    by_scales = bool(rest) and rest[0].dtype.is_floating_point and rest[0].meta.numel() == x.rank
    plain = x.rank == 4 and x.layout != "NHWC" and x.meta.shape[:2] == y.meta.shape[:2]
    if kind == 2 and plain and (not by_scales or rest[0].const is not None):
        scales = b.numbers(rest[0])[2:] if by_scales else [None, None]
        mode = coordinates_of(p, by_scales) if isinstance(p, schema.Interp) else "asymmetric"
        y = b.call(kernels.bilinear, steps, b.sizes(y)[2:], scales, mode, probe=_probe_resize)
    if kind in (2, 3):
        limits = Grid(zero=target.zero) if kind == 2 else replace(target, scale=1.0)
        y = codes.quantize(b, y, codes.with_zero(limits, 0))
    return codes.dequantize(b, y, Grid(target.scale, 0 if kind in (2, 3) else target.zero - source.zero))


def _probe_resize(x: torch.Tensor, sizes: Sequence[int], *_: object) -> torch.Tensor:
    return probe.meta([*x.shape[:2], *sizes])


def _rounded(c: Call[Grid], zero: float) -> Value:
    """The float result on the target grid. Kernels differ in the ``zero`` that they add before rounding."""
    y = c.run(*c.inputs)[0]
    return codes.snap(c.b, y, codes.with_zero(c.target, zero)) if y.dtype.is_floating_point else y


@in_int8(OpType.Softmax, OpType.LayerNorm)
def normalize(c: Call[Grid]) -> Value:
    return _rounded(c, c.target.zero)


@in_int8(OpType.PReLU)
def prelu(c: Call[Grid]) -> Value:
    return _rounded(c, c.target.zero + 128)


def becomes_a_loop(p: schema.BinaryOp, x: Value, y: Value) -> bool:
    """Whether MNN broadcasts with a loop, which has no int8 kernel. See ``geometry/GeometryBinary.cpp``."""
    if p.activation_type or x.layout != y.layout or x.layout == "NC4HW4" or not (x.exact and y.exact):
        return False
    small, large = sorted((x.meta.numel(), y.meta.numel()))
    return 1 < small < large == np.prod(np.broadcast_shapes(x.meta.shape, y.meta.shape))


def _needs_no_loop(c: Call[Grid]) -> bool:
    p = c.op.main
    return isinstance(p, schema.BinaryOp) and len(c.inputs) == 2 and not becomes_a_loop(p, *c.inputs)


@in_int8(OpType.BinaryOp, when=_needs_no_loop)
def binary(c: Call[Grid]) -> Value:
    return _rounded(c, 0)


@in_int8(OpType.Scale)
def scale(c: Call[Grid]) -> Value:
    p, (x, *rest) = c.op.main, c.inputs
    if not isinstance(p, schema.Scale) or not len(p.scale_data) or rest:
        return _rounded(c, c.target.zero)
    weights = {"weight": Stored("scale_data", p.scale_data)}
    weights |= {"bias": Stored("bias_data", p.bias_data)} if len(p.bias_data) else {}
    grids = {"input_grid": c.source, "output_grid": c.target}
    module = kernels.Int8Scale(len(p.scale_data), "bias" in weights, layout=x.layout, device="meta", **grids)
    return codes.snap(c.b, c.b.layer(module, x, weights=weights), codes.with_zero(c.target, 0), "even")


def _has_a_table_or_a_kernel(c: Call[Grid]) -> bool:
    p = c.op.main
    return isinstance(p, schema.UnaryOp) and (len(p.table_int8) > 0 or p.op_type in _SIGN_OPS)


@in_int8(OpType.UnaryOp, when=_has_a_table_or_a_kernel)
def unary(c: Call[Grid]) -> Value:
    """See ``source/backend/cpu/CPUUnary.cpp``."""
    b, p, target, y = c.b, c.op.main, c.target, c.run(*c.inputs)[0]
    if not len(p.table_int8):
        zero = target.zero + (128 if p.op_type == Unary.ABS else 0)
        return codes.snap(b, y, codes.with_zero(target, zero), _SIGN_OPS[p.op_type])
    if len(p.table_int8) < 255:
        raise ValueError(f"its table needs 255 entries, got {len(p.table_int8)}")
    given, table = codes.quantize(b, c.inputs[0], c.source, "even"), b.constant(p.table_int8)
    return b.call(kernels.look_up, given, table, y, target.scale, target.zero, probe=probe.unchanged)
