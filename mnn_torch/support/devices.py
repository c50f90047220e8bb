"""What differs between the CPU, CUDA and MPS, so that an operator gives the same numbers on each."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from . import internals
from .tracing import is_eager


def backend(x: Tensor) -> str:
    """Whose kernels run on ``x``. Call it as ``devices.backend``: the tests replace it to emulate them."""
    return x.device.type


def has_float64(x: Tensor) -> bool:
    return backend(x) in ("cpu", "cuda")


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


def is_eager_on_cpu(x: Tensor) -> bool:
    """Whether ``x`` is a tensor or a parameter whose memory may be read directly, with nothing watching."""
    if torch.compiler.is_compiling() or not x.is_cpu:
        return False
    if not is_eager(x.data if type(x) is nn.Parameter else x) or internals.is_batched_gradient(x):
        return False
    # Autograd has zeros with no memory, as the gradient of sgn is, and views whose sign is only a flag.
    return x.layout == torch.strided and not x.is_neg() and bool(x.data_ptr() or not x.numel())
