"""Arithmetic on sizes, which are Python numbers when eager and symbolic under compile and export."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .tracing import exporting_onnx, is_static, specialised

Number = Any
"""An ``int``, a ``float`` or torch's symbolic form of either."""

_HALF_ULP = 2.0**-24


def float32(x: Number) -> Number:
    """Round to float32. A symbol cannot be rounded, which :func:`floor` and :func:`ceil` allow for."""
    return fixed_float32(x) if is_static(x) else torch.sym_float(x)


def fixed_float32(x: float) -> float:
    """A setting rounded to 24 bits, in arithmetic that ``torch.compile`` folds. A trace fixes its value."""
    mantissa, exponent = math.frexp(specialised(x if isinstance(x, (int, float)) else float(x)))
    return math.ldexp(round(mantissa * 2**24), exponent - 24) if math.isfinite(mantissa) else mantissa


def floor(x: Number) -> Number:
    """Round down, taking a symbolic product that float32 would round up to an integer as that integer."""
    return math.floor(x * (1 + _HALF_ULP) if torch.compiler.is_compiling() and x >= 0 else x)


def ceil(x: Number) -> Number:
    return math.ceil(x * (1 - _HALF_ULP) if torch.compiler.is_compiling() and x >= 0 else x)


def trunc(x: Number) -> Number:
    if isinstance(x, int | torch.SymInt):
        return x
    return floor(x) if x >= 0 else -floor(-x)


def floor_divide(a: Number, b: Number) -> Number:
    """``a // b``. The ONNX exporter rounds that toward zero, so there the division is made exact first."""
    return (a - a % b) // b if exporting_onnx() else a // b


def divide(a: Number, b: Number) -> Number:
    """C's integer division, which rounds toward zero."""
    return a // b if (a >= 0 if b > 0 else a < 0) else -(-a // b)


def remainder(a: Number, b: Number) -> Number:
    """C's remainder, which has the sign of ``a``."""
    return a - divide(a, b) * b


def compare(a: Number, b: Number, relation: str) -> int:
    """1 if ``a`` and ``b`` stand in ``relation`` (one of ``< <= == != >= >``), else 0."""
    if relation in ("==", "!="):
        holds = a == b if relation == "==" else a != b
    elif relation in ("<", ">="):
        holds = a < b if relation == "<" else a >= b
    else:
        holds = a > b if relation == ">" else a <= b
    return 1 if holds else 0


def is_nonzero(x: Number) -> int:
    return compare(x, 0, "!=")


def select(condition: Number, a: Number, b: Number) -> Number:
    return a if condition != 0 else b


def minimum(a: Number, b: Number) -> Number:
    """``min`` that keeps symbols free. Dynamo does that itself, and in 2.11 refuses ``sym_min`` of ints."""
    if isinstance(a, Tensor) or isinstance(b, Tensor):  # torch.jit.trace hands out sizes as tensors.
        return a + b - maximum(a, b)
    return min(a, b) if torch.compiler.is_dynamo_compiling() else torch.sym_min(a, b)


def maximum(a: Number, b: Number) -> Number:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return b + (a > b) * (a - b)
    return max(a, b) if torch.compiler.is_dynamo_compiling() else torch.sym_max(a, b)


def to_tensor(like: Tensor, numbers: Sequence[Number], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A tensor of these numbers, made on the device of ``like`` with no copy from the host."""
    dtype = like.dtype if dtype.is_floating_point else dtype
    return torch.stack([like.new_full((), number, dtype=dtype) for number in numbers]).reshape(shape)


def to_numbers(x: Tensor, count: int) -> list[Number]:
    """Read sizes or settings that depend on data. This waits for the device."""
    if x.numel() != count:
        raise ValueError(f"the graph was imported for a list of {count} sizes here, got {x.numel()}")
    return x.reshape(-1).tolist()


def expect_rank(x: Tensor, rank: int) -> None:
    """Check a rank that the importer could only guess."""
    if x.ndim != rank:
        raise ValueError(
            f"the graph was imported for a tensor of rank {rank} here, got shape {list(x.shape)}"
        )


def contiguous(x: Tensor) -> Tensor:
    return x.contiguous()


def own_copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)
