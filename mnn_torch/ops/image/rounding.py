"""MNN's roundings, with gradients that pass straight through them."""

import torch
from torch import Tensor

from ...support.devices import has_float64
from ...support.gradients import straight_through
from ...support.tracing import exporting

# The float32 below 0.5. Adding 0.5 itself would round that very number up to 1.
ALMOST_HALF = 0.5 - 2**-25


def round_down(x: Tensor) -> Tensor:
    return straight_through(x.floor(), x)


def round_half_up(x: Tensor) -> Tensor:
    """C's ``roundf`` for float32 values that are not negative."""
    return straight_through((x + ALMOST_HALF).floor_(), x)


def divide(a: Tensor, b: Tensor) -> Tensor:
    """``a / b``. MNN's converter would multiply by the reciprocal of a constant, so ONNX gets none."""
    return a / (b + 0 * a) if writes_onnx() else a / b


def without_nan(x: Tensor) -> Tensor:
    """Zero for NaN, in a value that is clamped next. MNN's converter rejects ONNX's IsNaN and IsInf."""
    return torch.where(x == x, x, 0) if is_exporting() else x.nan_to_num()


def in_double(x: Tensor) -> Tensor:
    """``x`` in float64 for the few steps that MNN takes in it, where the device has that type."""
    return x.double() if has_float64(x) else x


def is_exporting() -> bool:
    return exporting() or torch.jit.is_tracing()


def writes_onnx() -> bool:
    return is_exporting() and torch.onnx.is_in_onnx_export()
