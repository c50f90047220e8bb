"""Normalisations that torch has no layer for, and the reshaping that fits the others to torch's layers."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def merge_last(x: Tensor, count: int) -> Tensor:
    """Make one axis of the last ``count``."""
    return x.flatten(-count) if count else x.unsqueeze(-1)


def merge_groups(x: Tensor, groups: int) -> Tensor:
    """(N, ...) to (N, groups, the rest)."""
    return x.reshape(x.shape[0], groups, math.prod(x.shape[1:]) // groups)


def reshape_like(x: Tensor, other: Tensor) -> Tensor:
    return x.reshape(other.shape)


def standardize(x: Tensor, eps: float, rms: bool = False) -> Tensor:
    """Layer or RMS normalisation of the last axis, whatever its length, with no weights."""
    if rms or torch.compiler.is_compiling() or torch.jit.is_tracing():
        # torch's own functions take the length as a constant.
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        wide = wide if rms else wide - wide.mean(-1, keepdim=True)
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)
    return F.layer_norm(x, x.shape[-1:], eps=eps)


class BiasedRMSNorm(nn.RMSNorm):
    """``nn.RMSNorm`` followed by a bias."""

    def __init__(self, size: int, eps: float, *, device: Any = None) -> None:
        super().__init__(size, eps, device=device)
        self.bias = nn.Parameter(torch.zeros(size, device=device))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + self.bias
