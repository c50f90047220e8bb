"""Gradients that pass straight through a rounding."""

import torch
from torch import Tensor

from . import internals
from .tracing import exporting


def straight_through(value: Tensor, smooth: Tensor) -> Tensor:
    """``value``, differentiated as ``smooth``."""
    return value.detach() + (smooth - smooth.detach()) if is_tracked(smooth) else value


def clamp_inclusive(x: Tensor, low: float | None, high: float | None) -> Tensor:
    """``x.clamp``, with a gradient on the bounds too, as for a white pixel. From 2.14 torch has none."""
    y = x.clamp(low, high)
    return torch.where(y == x, x, y) if is_tracked(x) else y


def is_tracked(x: Tensor) -> bool:
    """Whether a derivative may be asked of ``x``, in backward or forward mode."""
    if x.requires_grad:
        return True
    if exporting() or torch.jit.is_tracing():  # Such a program may be trained, however it was traced.
        return not torch.onnx.is_in_onnx_export()
    # Under vmap and jvp a tensor's own flag says nothing about the levels around it.
    return not torch.compiler.is_compiling() and (internals.in_transform() or internals.in_forward_mode())
