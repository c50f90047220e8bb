"""What differs between the CPU, CUDA and MPS, so that an operator gives the same numbers on each."""

import contextlib
from typing import Any

import torch
from torch import Tensor


def backend(x: Tensor) -> str:
    """Whose kernels run on ``x``. Call it as ``devices.backend``: the tests replace it to emulate them."""
    return x.device.type


def divide(x: Tensor, number: Any) -> Tensor:
    """``x / number`` rounded once, for a result that is rounded or compared next.

    CUDA divides by a number on the host through its reciprocal, and can then be off in the last bit.
    """
    return x / number if x.is_cpu else x / x.new_full((), number)


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype of autocast on the device of ``x``, if it is on."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    return torch.autocast(x.device.type, enabled=False) if autocast_dtype(x) else contextlib.nullcontext()
