"""Normalisations that torch has no layer for, and the reshaping that fits the others to torch's layers."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layout import Layout, from_nchw, to_nchw
from .reduction import widen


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
        wide = widen(x)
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


def l2_normalize(x: Tensor, weight: Tensor, eps: float, across_spatial: bool = False) -> Tensor:
    """Divide (N, C, ...) by its length over the channels, or over each whole item, and scale each channel.

    Unlike ``F.normalize``, this adds ``eps`` under the root. See ``source/geometry/GeometryLRN.cpp``.
    """
    wide = widen(x)
    squares = wide.square().sum(list(range(1, x.ndim)) if across_spatial else 1, keepdim=True)
    return (wide * torch.rsqrt(squares + eps)).to(x.dtype) * per_channel(weight, x)


class L2Normalize(nn.Module):
    """Module form of :func:`l2_normalize`, with one weight per channel or one for all."""

    def __init__(
        self,
        size: int,
        eps: float,
        *,
        across_spatial: bool = False,
        layout: Layout = "NCHW",
        device: Any = None,
    ) -> None:
        super().__init__()
        self.eps, self.across_spatial, self.layout = eps, across_spatial, layout
        self.weight = nn.Parameter(torch.ones(size, device=device))

    def forward(self, x: Tensor) -> Tensor:
        y = l2_normalize(to_nchw(x, self.layout), self.weight, self.eps, self.across_spatial)
        return from_nchw(y, self.layout)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps:g}, across_spatial={self.across_spatial}"


def local_response_norm(
    x: Tensor, size: int, alpha: float, beta: float, bias: float = 1.0, within_channel: bool = False
) -> Tensor:
    """``x / (bias + alpha * mean square) ** beta``, over ``size`` channels or a square of that side."""
    wide, ends = widen(x), (size // 2, (size - 1) // 2)
    if within_channel:
        mean = F.avg_pool2d(F.pad(wide.square(), (*ends, *ends)), size, 1)
    else:
        columns = wide.square().reshape(x.shape[0], 1, x.shape[1], math.prod(x.shape[2:]))
        mean = F.avg_pool2d(F.pad(columns, (0, 0, *ends)), (size, 1), 1).reshape(x.shape)
    return (wide * (mean * alpha + bias).pow(-beta)).to(x.dtype)


def normalize_by(
    x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor, bias: Tensor, eps: float
) -> Tensor:
    """Normalise (N, C, ...) by given statistics, which are per channel or per item and channel."""
    gain = per_channel(weight, x) * torch.rsqrt(per_channel(variance, x) + eps)
    return (x - per_channel(mean, x)) * gain + per_channel(bias, x)


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """Line (C) or (N, C, ...) values up with the (N, C, ...) tensor ``x``."""
    return values.reshape(*values.shape[:2], *[1] * (x.ndim - 2))


def cosine_similarity(x: Tensor, y: Tensor, axis: int) -> Tensor:
    """Unlike torch's, this adds 1e-8 to the product of the squared lengths."""
    a, b = widen(x), widen(y)
    return ((a * b).sum(axis) * torch.rsqrt(a.square().sum(axis) * b.square().sum(axis) + 1e-8)).to(x.dtype)


def spatial_product(x: Tensor, plane: Tensor) -> Tensor:
    """Multiply every channel of (N, C, H, W) by that item's ``plane``."""
    return x * plane.reshape(plane.shape[0], 1, *x.shape[2:])
