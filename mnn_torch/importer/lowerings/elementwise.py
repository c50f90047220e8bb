"""Arithmetic, comparisons, activations and casts."""

import functools
import operator
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...format.errors import printable
from ...format.schema import (
    ELU,
    BinaryOp,
    CastParam,
    DataType,
    Eltwise,
    EltwiseType,
    OpType,
    PRelu,
    Relu,
    Relu6,
    Selu,
    UnaryOp,
)
from ...format.schema import BinaryOpOperation as Binary
from ...format.schema import UnaryOpOperation as Unary
from ...ops import elementwise as ops
from ...support import sizes
from .. import probe
from ..builder import Builder
from ..registry import lowers
from ..specs import dtype_of, input_specs
from ..values import Stored, Value

# An operation on tensors and, where size arithmetic uses it, on Python numbers.
Pair = tuple[Callable[..., Any], Callable[..., Any] | None]

_ON_ANY: dict[Binary, Pair] = {
    Binary.ADD: (torch.add, operator.add),
    Binary.SUB: (torch.sub, operator.sub),
    Binary.MUL: (torch.mul, operator.mul),
    Binary.POW: (torch.pow, None),
    Binary.MINIMUM: (torch.minimum, sizes.minimum),
    Binary.MAXIMUM: (torch.maximum, sizes.maximum),
    Binary.FLOORDIV: (ops.floor_divide, sizes.floor_divide),
    Binary.SquaredDifference: (ops.squared_difference, None),
    Binary.LOGICALOR: (ops.logical_or, None),
}
_ON_FLOATS = _ON_ANY | {
    Binary.REALDIV: (torch.div, operator.truediv),
    Binary.FLOORMOD: (ops.floor_mod, None),
    Binary.MOD: (torch.fmod, None),
    Binary.ATAN2: (torch.atan2, None),
    Binary.MUL_SILU: (ops.mul_silu, None),
}
_ON_INTEGERS = _ON_ANY | {
    Binary.REALDIV: (ops.divide_toward_zero, sizes.divide),
    # The two remainders really are this way round in MNN.
    Binary.FLOORMOD: (torch.fmod, sizes.remainder),
    Binary.MOD: (torch.remainder, operator.mod),
    Binary.BITWISE_AND: (torch.bitwise_and, None),
    Binary.BITWISE_OR: (torch.bitwise_or, None),
    Binary.BITWISE_XOR: (torch.bitwise_xor, None),
    Binary.LEFTSHIFT: (torch.bitwise_left_shift, None),
    Binary.RIGHTSHIFT: (torch.bitwise_right_shift, None),
}
_RELATIONS = {
    Binary.LESS: "<",
    Binary.LESS_EQUAL: "<=",
    Binary.EQUAL: "==",
    Binary.NOTEQUAL: "!=",
    Binary.LOGICALXOR: "!=",
    Binary.GREATER_EQUAL: ">=",
    Binary.GREATER: ">",
}
_SYNONYMS = {Binary.DIV: Binary.REALDIV, Binary.MAX_TEMP: Binary.MAXIMUM, Binary.MIN_TEMP: Binary.MINIMUM}
_ELTWISE = {
    EltwiseType.PROD: Binary.MUL,
    EltwiseType.SUM: Binary.ADD,
    EltwiseType.MAXIMUM: Binary.MAXIMUM,
    EltwiseType.SUB: Binary.SUB,
}

_UNARY_ON_ANY: dict[Unary, Pair] = {
    Unary.ABS: (torch.abs, operator.abs),
    Unary.NEG: (torch.neg, operator.neg),
    Unary.FLOOR: (torch.floor, sizes.floor),
    Unary.CEIL: (torch.ceil, sizes.ceil),
    Unary.SQUARE: (torch.square, None),
    Unary.SIGN: (torch.sign, None),
    Unary.ROUND: (ops.round_half_away, None),
}
_UNARY_ON_FLOATS: dict[Unary, Callable[..., Any]] = {
    Unary.EXP: ops.exp,
    Unary.BNLL: ops.softplus,
    Unary.ERFINV: ops.erfinv,
    Unary.HARDSWISH: F.hardswish,
    Unary.SILU: F.silu,
    **{
        Unary[name.upper()]: getattr(torch, name)
        for name in (
            *("sqrt", "rsqrt", "reciprocal", "log", "log1p", "expm1", "erf", "erfc", "sigmoid"),
            *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
        )
    },
}


def binary(b: Builder, operation: Binary, x: Value, y: Value) -> Value:
    """Broadcast from the right, never transposing. The result has the layout of the higher rank."""
    if x.dtype.is_floating_point != y.dtype.is_floating_point:
        raise ValueError(f"{operation.name} needs operands of one type, got {x.dtype} and {y.dtype}")
    operation = _SYNONYMS.get(operation, operation)
    table: dict[Binary, Any] = _ON_FLOATS if x.dtype.is_floating_point else _ON_INTEGERS
    if operation in _RELATIONS:
        result = b.map(ops.compare, x, y, _RELATIONS[operation], on_scalars=sizes.compare)
    elif operation in table:
        function, on_scalars = table[operation]
        result = b.map(function, x, y, on_scalars=on_scalars)
    else:
        raise ValueError(f"{operation.name} is not defined on {x.dtype}")
    return result.tagged(y.layout) if x.layout != y.layout and y.rank > x.rank else result


@lowers(OpType.BinaryOp)
def binary_op(b: Builder, p: BinaryOp, x: Value, y: Value) -> Value:
    result = binary(b, p.op_type, x, y)
    return b.map(torch.relu, result) if p.activation_type == 1 else result


@lowers(OpType.Eltwise)
def eltwise(b: Builder, p: Eltwise, first: Value, second: Value, *rest: Value) -> Value:
    inputs = [first, second, *rest]
    if p.coeff[:2] == (1, 0):
        return first
    if len(p.coeff) > 1:
        # MNN refuses every other set of coefficients; Caffe weights a sum with them.
        if p.type != EltwiseType.SUM or len(p.coeff) != len(inputs):
            raise ValueError(f"coefficients need a SUM with one for each of {len(inputs)} inputs")
        inputs = [x if k == 1 else b.map(torch.mul, x, k) for x, k in zip(inputs, p.coeff, strict=True)]
    if p.type not in _ELTWISE:
        raise ValueError(f"unknown operation {p.type.name}")
    inputs[1:] = [_as_mnn_reads(b, x, first) for x in inputs[1:]]
    return functools.reduce(functools.partial(binary, b, _ELTWISE[p.type]), inputs)


def _as_mnn_reads(b: Builder, x: Value, first: Value) -> Value:
    """An Eltwise operand. MNN checks no shapes there, and files that lost a Crop on conversion rely on it."""
    shape, wanted = x.meta.shape, first.meta.shape
    if (
        shape == wanted
        or not (x.exact and first.exact and len(shape) == len(wanted) == 4)
        or all(m == n or 1 in (m, n) for m, n in zip(shape, wanted, strict=True))
        # Past one block of channels the result depends on the CPU's pack width.
        or not (x.layout == first.layout == "NC4HW4" and shape[1] == wanted[1] <= 4)
        # With free input sizes, the fault may lie in the probe's.
        or any(-1 in spec.shape for spec in input_specs(b.context.net))
    ):
        return x
    warnings.warn(
        f"layer '{printable(b.op.name)}' combines shapes {list(wanted)} and {list(shape)}. As in MNN, their "
        "pixels are paired in memory order; where MNN reads past the end of one, the import reads zeros.",
        stacklevel=1,
    )
    return b.call(ops.reflow, x, b.sizes(first), probe=lambda x, sizes: probe.meta(sizes, x.dtype))


def unary(b: Builder, operation: Unary, x: Value) -> Value:
    if operation in _UNARY_ON_ANY:
        function, on_scalars = _UNARY_ON_ANY[operation]
        return b.map(function, x, on_scalars=on_scalars)
    if not x.dtype.is_floating_point:
        raise ValueError(f"{operation.name} is not defined on {x.dtype}")
    if operation in (Unary.GELU, Unary.GELU_STANDARD):
        return b.map(ops.gelu, x, "tanh" if operation == Unary.GELU else "none")
    if operation not in _UNARY_ON_FLOATS:
        raise ValueError(f"unknown operation {operation.name}")
    return b.map(_UNARY_ON_FLOATS[operation], x)


@lowers(OpType.UnaryOp)
def unary_op(b: Builder, p: UnaryOp, x: Value) -> Value:
    return unary(b, p.op_type, x)


@lowers(OpType.Sigmoid, OpType.TanH)
def squash(b: Builder, p: object, x: Value) -> Value:
    return unary(b, Unary.SIGMOID if b.op.type == OpType.Sigmoid else Unary.TANH, x)


@lowers(OpType.ReLU)
def relu(b: Builder, p: Relu | None, x: Value) -> Value:
    return b.map(F.leaky_relu, x, p.slope) if p and p.slope else b.map(torch.relu, x)


@lowers(OpType.ReLU6)
def clip(b: Builder, p: Relu6 | None, x: Value) -> Value:
    low, high = (p.min_value, p.max_value) if p else (0.0, 6.0)
    if not x.dtype.is_floating_point:
        limits = torch.iinfo(x.dtype)
        return b.map(torch.clamp, x, int(max(low, limits.min)), int(min(high, limits.max)))
    # An open end is stored as the largest float32, which float16 cannot hold.
    low, high = (end * torch.inf if abs(end) > 3e38 else end for end in (low, high))
    if any(torch.finfo(torch.float16).max < abs(end) < torch.inf for end in (low, high)):
        return b.map(ops.clamp, x, low, high)
    return b.map(F.hardtanh if low < high else torch.clamp, x, low, high)


@lowers(OpType.ELU)
def elu(b: Builder, p: ELU, x: Value) -> Value:
    return b.map(F.elu, x, p.alpha)


@lowers(OpType.Selu)
def selu(b: Builder, p: Selu, x: Value) -> Value:
    return b.map(ops.selu, x, p.scale, p.alpha)


@lowers(OpType.Threshold)
def threshold(b: Builder, p: ELU, x: Value) -> Value:
    return b.map(ops.step, x, p.alpha)


@lowers(OpType.Select)
def select(b: Builder, p: object, condition: Value, x: Value, y: Value) -> Value:
    return b.map(ops.select, condition, x, y, on_scalars=sizes.select).tagged(x.layout)


def cast_to(b: Builder, x: Value, dtype: torch.dtype) -> Value:
    """``x`` as ``dtype``, where float32 stands for the float type that the model runs in."""
    if x.dtype == dtype:
        return x
    if dtype.is_floating_point:
        return b.map(ops.to_float, x, like=b.anchor, on_scalars=sizes.float32)
    return b.map(ops.to_integer, x, dtype=dtype, on_scalars=sizes.trunc if dtype == torch.int32 else None)


@lowers(OpType.Cast)
def cast(b: Builder, p: CastParam, x: Value) -> Value:
    if p.dst_t == DataType.DT_BOOL:
        return b.map(ops.to_bool, x, on_scalars=sizes.is_nonzero)
    return cast_to(b, x, dtype_of(p.dst_t))


@lowers(OpType.CastLike)
def cast_like(b: Builder, p: object, x: Value, like: Value) -> Value:
    return cast_to(b, x, like.dtype)


@lowers(OpType.ZerosLike, OpType.ZeroGrad)
def zeros_like(b: Builder, p: object, x: Value) -> Value:
    if x.is_static:
        return b.constant(torch.zeros_like(x.meta, device="cpu"), x.layout)
    return b.map(torch.zeros_like, x)


@lowers(OpType.PReLU)
def prelu(b: Builder, p: PRelu, x: Value) -> Value:
    slope = p.slope if len(p.slope) else b.random_weights([max(p.slope_count, 1)], 0.1, 0.3)
    count = len(slope)
    if p.slope_count not in (0, count):
        raise ValueError(f"it declares {p.slope_count} slopes, but holds {count}")

    def shape(x: Tensor) -> Tensor:
        if not x.is_floating_point() or (count > 1 and x.shape[1:2] != (count,)):
            raise ValueError(f"its {count} slopes do not fit {x.dtype} {list(x.shape)}")
        return probe.meta_like(x)

    first = b.to_layout(x, "NCHW") if count > 1 else x
    y = b.layer(
        nn.PReLU(count, device="meta"), first, weights={"weight": Stored("slope", slope)}, probe=shape
    )
    return b.to_layout(y, x.layout)
